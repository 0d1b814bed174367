"""Define what the trainer, `plan` and `verify` ask of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ext.data.loading import TrainingData
from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.records.kinds import RecordKind
from megatron_ext.data.samples import Dataset
from megatron_ext.kernels.heads.fused import FusedHead
from megatron_ext.objectives.inputs import REFERENCE, Arrays, LogProbs, Provider, ScoreSource, TeacherRequest
from megatron_ext.options.base import flag
from megatron_ext.options.data import DataOptions
from megatron_ext.options.job import JobOptions
from megatron_ext.options.loss import LossOptions
from megatron_ext.parallel.transfers import to_device

AnyDataOptions = TypeVar("AnyDataOptions", bound=DataOptions)


@dataclass(frozen=True)
class GlobalBatch:
    """A global batch holds what every rank knows of a whole step. A loss normalised by it suits any layout."""

    lengths: Ints  # [samples, answers]: the number of targets
    arrays: Arrays = field(default_factory=dict)  # from the objective's providers; a row for each sample

    @property
    def reference(self) -> LogProbs:
        """Return the reference model's log-probs of each sample's answers, or zeros if the job has none."""
        return self.arrays.get(REFERENCE, np.zeros(self.lengths.shape))

    def part(self, samples: Ints) -> "GlobalBatch":
        arrays = {name: array[samples] for name, array in self.arrays.items()}
        return GlobalBatch(self.lengths[samples], arrays)

    @staticmethod
    def joined(parts: Sequence["GlobalBatch"]) -> "GlobalBatch":
        arrays = {name: np.concatenate([part.arrays[name] for part in parts]) for name in parts[0].arrays}
        return GlobalBatch(np.concatenate([part.lengths for part in parts]), arrays)


class Targets(NamedTuple):
    """`Targets` holds the tokens that one microbatch is to predict, on the device."""

    ids: Tensor  # [targets], answer by answer
    slots: Ints  # [samples]: the microbatch's places in the global batch
    arrays: Mapping[str, Tensor]  # from the objective's providers; a row for each target


class HeadResult(NamedTuple):
    """A `HeadResult` holds what the head made of one microbatch's targets."""

    scores: Tensor  # [targets]: log-probs, unless the objective scores something else
    hits: Tensor  # [targets]: whether the target was the model's likeliest token
    hidden_gradient: Tensor | None = None  # only in training


def score_log_probs(head: FusedHead, hidden: Tensor, targets: Targets) -> HeadResult:
    return HeadResult(head.log_probs(hidden, targets.ids), head.hits())


def is_exact(hits: Tensor, batch: GlobalBatch) -> NDArray[np.bool_]:
    """Return, for each sample, whether every target was the likeliest token. Of a pair, the chosen answer counts."""
    return hits[:, 0].numpy() == batch.lengths[:, 0]


def by_side(name: str, values: NDArray[Any]) -> Arrays:
    """Split a figure of pairs, [pairs, 2], into `chosen_NAME` and `rejected_NAME`."""
    return {f"chosen_{name}": values[:, 0], f"rejected_{name}": values[:, 1]}


def pair_rewards(rewards: NDArray[np.float64]) -> Arrays:
    """Return each pair's two rewards and its margin, from rewards of shape [pairs, 2]."""
    return by_side("reward", rewards) | {"margin": rewards[:, 0] - rewards[:, 1]}


def reward_metrics(rewards: NDArray[np.float64]) -> dict[str, float]:
    """Summarise the rewards of pairs, [pairs, 2]. In the accuracy, a tie counts as half, as a coin toss would."""
    figures = pair_rewards(rewards)
    figures["accuracy"] = np.heaviside(figures["margin"], 0.5)
    return {name: float(values.mean()) for name, values in figures.items()}


class Objective(ABC):
    """An objective scores each target, and makes a loss of each answer's summed scores.

    Subclass `Likelihood` for a loss per token, or `AnswerObjective` for a loss of whole answers.
    An objective is built before the ranks start, and each rank gets a copy.
    """

    record_kind: RecordKind  # the data that it trains on
    default_lr: ClassVar[float] = 1e-5  # for the whole model; LoRA takes ten times as much
    inherits_dropout: ClassVar[bool] = True  # from a stored adapter
    is_classifier: ClassVar[bool] = False  # whether the model gives a conversation one score, and no logits
    fixed_on_resume: tuple[str, ...] = ()  # the options that this objective adds to its `signature`
    # A run opens its second model by these two, and `plan` counts that model's pass.
    needs_reference: bool = False
    teacher_request: TeacherRequest | None = None
    reference_metrics: ClassVar[
        tuple[str, ...]
    ] = ()  # the metrics that mean nothing without a reference model
    ranking_metrics: tuple[str, ...] = (
        "loss",
        "token_accuracy",
        "exact",
    )  # those that `--best-by` may follow
    # These two are for `plan` alone.
    side_passes: int = 0  # forward passes over `Provider.side_rows` in each step
    head_buffers: int = 0  # fp32 copies of the head's weight that a long sample needs

    def __init__(self, options: LossOptions) -> None:
        self.options = options
        self.loss_name = str(options.loss)
        self.beta = options.beta or 0.1

    def check_run(self, options: JobOptions) -> None:  # noqa: B027
        """Refuse the run's options, from other sections than the loss's, that this objective rules out."""

    def for_data(self, options: JobOptions) -> "Objective":
        """Return the objective that suits the data. A reward model also scores rows that it could not train on."""
        return self

    def data_options(self, options: AnyDataOptions) -> AnyDataOptions:
        """Return the options with which this objective's data is read."""
        return options

    def view(self, data: TrainingData) -> TrainingData:
        """Wrap the datasets, if this objective needs other targets. A reward model scores only the last token."""
        return data

    def check_trainable(self, dataset: Dataset, batch_size: int) -> None:  # noqa: B027
        """Refuse training data that this objective could score, but not learn from."""

    def providers(self, source: ScoreSource) -> list[Provider]:
        """Return the providers of the arrays that the loss reads, for the source's dataset."""
        return []

    def score(self, head: FusedHead, hidden: Tensor, targets: Targets) -> HeadResult:
        """Score a microbatch's targets for validation, without gradients."""
        return score_log_probs(head, hidden, targets)

    @abstractmethod
    def train(
        self, head: FusedHead, hidden: Tensor, targets: Targets, batch: GlobalBatch, scale: Tensor
    ) -> HeadResult:
        """Score a microbatch's targets with the fused head, and form the gradients of their loss times `scale`."""

    def plain_scores(self, logits: Tensor, ids: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
        """Compute each target's training score in plain PyTorch, from logits of shape [targets, vocabulary]."""
        return -torch.nn.functional.cross_entropy(logits, ids, reduction="none")

    @abstractmethod
    def losses(self, answer_scores: Tensor, slots: Ints, batch: GlobalBatch) -> Tensor:
        """Return each sample's part of the step's loss, in plain PyTorch.

        `answer_scores` is [len(slots), answers] in fp64, and `slots` are those samples' places in `batch`.
        """

    def metrics(
        self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor | None = None
    ) -> dict[str, float]:
        """Return a global batch's loss and other metrics. `hits` counts each answer's targets that were top-1."""
        with torch.no_grad():
            metrics = {"loss": self.losses(answer_scores, np.arange(len(answer_scores)), batch).sum().item()}
        if hits is not None:  # of a pair, only the chosen answer counts
            metrics["token_accuracy"] = hits[:, 0].sum().item() / int(batch.lengths[:, 0].sum())
            metrics["exact"] = float(is_exact(hits, batch).mean())
        return metrics

    def sample_metrics(self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor) -> Arrays:
        """Return the figures of `evaluate --rows`, each with a value for every sample of a global batch."""
        with torch.no_grad():
            shares = self.losses(answer_scores, np.arange(len(answer_scores)), batch).numpy()
        return {"tokens": batch.lengths.sum(1), "loss": shares * len(shares), "exact": is_exact(hits, batch)}

    def resolved_options(self) -> dict[str, float | str]:
        """Return the defaults that this objective chose, for `run.json`."""
        return {}

    def signature(self) -> dict[str, str | float]:
        """Return the loss's settings that a resumed run must share, under their flags, as checkpoints store them."""
        names = ("label_smoothing", "simpo_margin", "sft_weight", "loss_average", *self.fixed_on_resume)
        settings = {flag(name): getattr(self.options, name) for name in names}
        return {"--loss": self.loss_name, "--beta": self.beta, **settings}


class AnswerObjective(Objective):
    """An `AnswerObjective`, such as DPO, has a loss of each answer's summed score, which autograd differentiates."""

    def constants(self, slots: Ints, batch: GlobalBatch) -> NDArray[np.float64]:
        """Return these samples' fixed loss inputs, such as reference log-probs, as one array for one copy to a GPU."""
        return np.zeros((len(slots), 0))

    @abstractmethod
    def answer_losses(self, answer_scores: Tensor, constants: Tensor, batch: GlobalBatch) -> Tensor:
        """Return each sample's term of the step's loss, from its answers' scores and its fixed inputs, `constants`."""

    def gradient_ratios(self, lengths: Ints) -> NDArray[np.float64] | None:
        """Return each pair's ratio of d loss / d rejected score to d loss / d chosen score, or None if it can vary."""
        return None

    def losses(self, answer_scores: Tensor, slots: Ints, batch: GlobalBatch) -> Tensor:
        constants = to_device(self.constants(slots, batch), answer_scores.device)
        return self.answer_losses(answer_scores, constants, batch)

    def train(
        self, head: FusedHead, hidden: Tensor, targets: Targets, batch: GlobalBatch, scale: Tensor
    ) -> HeadResult:
        constants = to_device(self.constants(targets.slots, batch), hidden.device)
        lengths = batch.lengths[targets.slots]

        def gradient(samples: slice, answer_scores: Tensor) -> Tensor:
            with torch.enable_grad():
                loss = self.answer_losses(answer_scores.requires_grad_(), constants[samples], batch).sum()
            if not loss.requires_grad:  # a user's function may return constants for some pairs
                return torch.zeros_like(answer_scores)
            return torch.autograd.grad(loss, answer_scores)[0] * scale

        ratios = self.gradient_ratios(lengths)
        scores, hidden_gradient = head.train_pairs(hidden, targets.ids, lengths, gradient, ratios)
        return HeadResult(scores, head.hits(), hidden_gradient)
