"""Define the objectives' options, and say which task and which loss reads each."""

from collections.abc import Collection, Iterator
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field, NonNegativeFloat, PlainSerializer, PlainValidator, PositiveFloat, PositiveInt

from megatron_ext.options.base import Options, Text, Unused
from megatron_ext.options.code import as_code
from megatron_ext.util.user_code import UserCode

LossName = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "robust",
    "exo_pair",
    "discopop",
    "udpo",
    "apo_zero",
    "apo_down",
    "bco_pair",
    "nca_pair",
    "sppo_hard",
    "simpo",
    "orpo",
    "sft",
    "dft",
]
_COUPLED_LOSSES = ("aot", "aot_unpaired")
REFERENCE_FREE_LOSSES = ("simpo", "orpo", "sft")
LOSSES_WITH_SFT_TERM = ("orpo", "sft")
_LOSSES_THAT_READ = {
    "label_smoothing": ("sigmoid", "simpo", "robust", "exo_pair", "udpo"),
    "simpo_margin": ("simpo",),
    "discopop_tau": ("discopop",),
}


def _as_loss(value: object) -> str | UserCode:
    if not isinstance(value, str) or ".py" in value:
        return as_code(value)
    if value in _COUPLED_LOSSES:
        raise ValueError("it sorts the pairs of a batch, which is not implemented; choose another")
    if value not in get_args(LossName):
        raise ValueError(f"use one of {', '.join(get_args(LossName))}, or FILE.py:FUNCTION")
    return value


Loss = Annotated[LossName | UserCode, PlainValidator(_as_loss), PlainSerializer(str)]


class LossOptions(Options):
    title = "Objective"

    loss: Loss = Field("sigmoid", title="|".join([*get_args(LossName), "FILE.py:FUNCTION"]))
    """For DPO, the loss of a pair, by name or as a function of your own; simpo, orpo and sft need no reference.
    KTO takes sigmoid, or apo_zero for no baseline. SFT and pretraining take dft, which multiplies each token's loss by
    its probability."""
    beta: PositiveFloat | None = None
    """The objective's beta, or ORPO's lambda (default: 0.1; 2 for simpo)."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """For sigmoid, simpo, robust, exo_pair and udpo: the chance that a pair's labels are swapped."""
    simpo_margin: NonNegativeFloat = 0.5
    """SimPO's gamma."""
    discopop_tau: PositiveFloat = 0.05
    """DiscoPOP's temperature."""
    sft_weight: NonNegativeFloat = 0.0
    """Adds this much of the SFT loss, on chosen answers or to distillation."""
    reference_model: Text | None = None
    """For DPO and KTO: a model, adapter or checkpoint with the same vocabulary (default: the starting model)."""
    desirable_weight: PositiveFloat = 1.0
    """KTO's weight of a row whose answer is good."""
    undesirable_weight: PositiveFloat = 1.0
    """KTO's weight of a row whose answer is bad."""
    reward_margin: NonNegativeFloat = 0.0
    """By how much a reward model should put the chosen answer above the rejected one."""
    center_rewards: NonNegativeFloat = 0.0
    """Adds this much of the squared sum of a pair's rewards, which keeps them near 0. TRL suggests 0.01."""
    teacher: Text | None = None
    """The model to distil from: a model, adapter or checkpoint with the same tokenizer."""
    top_k: PositiveInt = 64
    """In distillation, how many of the teacher's likeliest tokens are stored for each target, in 8 bytes each
    (default: 64). In other tasks, generated answers draw only from this many tokens (default: all)."""
    temperature: NonNegativeFloat = 1.0
    """In distillation, divides the teacher's and the student's logits (default: 1). In other tasks, generated answers
    are drawn at this temperature (default: 0, which is greedy)."""
    loss_average: Literal["token", "sample"] = "token"
    """For SFT, distillation and the SFT term of a pair: weigh every token alike, or every sample as
    Pai-Megatron-Patch does."""

    def unused_in_task(self, task_name: str, read_elsewhere: Collection[str] = ()) -> Iterator[Unused]:
        """Yield the loss options that have no effect with this `--task` and `--loss`, each group with the reason."""
        task = TASKS.get(task_name)
        if task is None:  # a report may show another release's run
            return
        unread = [name for name in LossOptions.model_fields if name not in (*task.options, *read_elsewhere)]
        if self.loss in task.other_losses:
            unread.remove("loss")
        yield Unused(*unread, because=f"with --task {task_name}")
        if not task.has_pair_loss:
            return
        unread = [name for name, losses in _LOSSES_THAT_READ.items() if self.loss not in losses]
        yield Unused(*unread, because=f"with --loss {self.loss}")
        if self.loss in REFERENCE_FREE_LOSSES:
            yield Unused("reference_model", because=f"with --loss {self.loss}, which needs no reference")
        if not (self.sft_weight or self.loss in LOSSES_WITH_SFT_TERM):
            yield Unused("loss_average", because="without an SFT term")


class Task(NamedTuple):
    """A task is a choice of `--task`. `objectives/` has the code of each, which needs torch."""

    title: str  # in the console and the report
    options: tuple[str, ...]  # the fields of `LossOptions` that it reads
    other_losses: tuple[str, ...] = ()  # what `--loss` may name, if the task's default loss has no name
    has_pair_loss: bool = False  # whether `--loss` names a loss of pairs, which reads only some options


TaskName = Literal["sft", "dpo", "pretrain", "kto", "distill", "reward"]
_WITH_REFERENCE = ("loss", "beta", "reference_model")
TASKS: dict[str, Task] = {
    "sft": Task("SFT", ("loss_average",), ("dft",)),
    "pretrain": Task("Pretraining", ("loss_average",), ("dft",)),
    "dpo": Task(
        "DPO", (*_WITH_REFERENCE, *_LOSSES_THAT_READ, "sft_weight", "loss_average"), has_pair_loss=True
    ),
    "kto": Task("KTO", (*_WITH_REFERENCE, "desirable_weight", "undesirable_weight")),
    "distill": Task("Distillation", ("loss_average", "teacher", "top_k", "temperature", "sft_weight")),
    "reward": Task("Reward training", ("reward_margin", "center_rewards")),
}
