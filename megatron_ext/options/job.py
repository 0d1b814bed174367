"""Define the options of `train`, which `evaluate`, `verify` and `plan` take too."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from megatron_ext.options.answering import SHARED_WITH_LOSS, AnsweringOptions
from megatron_ext.options.base import ALTERNATIVES, OptionError, Text, Unused, as_list
from megatron_ext.options.code import Code
from megatron_ext.options.conventions import ConventionOptions
from megatron_ext.options.data import DataOptions
from megatron_ext.options.foreign.reading import is_foreign, load_foreign
from megatron_ext.options.layout import LayoutOptions
from megatron_ext.options.loss import TASKS, LossOptions, TaskName
from megatron_ext.options.optimization import BatchOptions, OptimizerOptions, PrecisionOptions
from megatron_ext.options.saving import SavingOptions
from megatron_ext.options.tuning import ComponentOptions, TuningOptions
from megatron_ext.options.yaml_file import read_options_file


class JobOptions(  # type: ignore[misc]  # the loss's `top_k` and `temperature` stand for the sampler's too
    DataOptions,
    SavingOptions,
    OptimizerOptions,
    BatchOptions,
    PrecisionOptions,
    LossOptions,
    AnsweringOptions,
    LayoutOptions,
    TuningOptions,
    ConventionOptions,
):
    """The options of a whole run are those of every section, with the task, the model and the output."""

    title = "Run"

    task: TaskName
    """Supervised fine-tuning, preference training on pairs, pretraining on plain text, KTO on answers labelled good
    or bad, distillation from --teacher, or a reward model from pairs."""
    model: Text
    """A model folder or hub name, a checkpoint, or an adapter, which is merged into its base model."""
    end_token: Literal["auto", "template", "model"] = "auto"
    """The token that is trained at the end of an answer: the chat template's, or the model's end-of-text token. auto
    takes the model's if the model never learned the template's and its output layer is frozen, as with LoRA on a base
    model, or if an earlier run trained it that way."""
    output: Path | None = None
    """The folder for metrics, checkpoints and the finished model."""
    log_every: PositiveInt | None = None
    """Steps between progress lines (default: every two seconds). metrics.jsonl always has every step."""
    timeout: PositiveFloat = 600.0
    """Seconds without progress on any rank after which the job is ended with a report."""
    profile: bool = False
    """Write a PyTorch profiler trace of the run's second step to OUTPUT/profile."""
    wandb: Text | None = None
    """Also log to this Weights & Biases project."""
    callback: Annotated[list[Code], BeforeValidator(as_list)] | None = Field(None, title="FILE.py:CLASS")
    """Your own classes, which are called at each step and checkpoint, and may add metrics or stop the run."""

    @property
    def loss_reads_temperature(self) -> bool:
        return self.task in TASKS and "temperature" in TASKS[self.task].options

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        yield from self.unused_in_task(self.task, read_elsewhere=SHARED_WITH_LOSS if self.generates else ())
        new_adapter = ("lora_rank", "lora_alpha", "lora_targets", "lora_init", "rslora", "lora_also_train")
        if not (self.eval_data or self.eval_split):
            because = "without --eval-data or --eval-split"
            yield Unused("eval_every", "best_by", "keep_best", "early_stop", because=because)
            if self.trains:
                yield Unused("reward", because=f"{because}, whose rows it judges")
        if self.adapter:
            because = "beside --adapter, which brings its own settings"
            yield Unused(*new_adapter, *ComponentOptions.model_fields, because=because)
        if not self.uses_lora:
            yield Unused(*new_adapter, "lora_dropout", "merge_lora", because="without --lora-rank")
            yield Unused("lora_plus", because="without --lora-rank or --adapter")
        if not self.lora_dropout:
            yield Unused("lora_dropout_on", because="without --lora-dropout")
        if not self.balance_loss:
            yield Unused("balance_by_layer", because="without --balance-loss")

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        adapted = self.components("lora")
        if self.lora_rank and not adapted:
            problem = "--lora-rank has no effect unless --tower, --projector or --decoder is lora"
            raise OptionError(problem, "change one of them", "lora_rank")
        if adapted and not self.uses_lora:
            raise OptionError(f"--{adapted[0]} lora needs --lora-rank", "add it", adapted[0])
        if len(self.components("frozen")) == len(ComponentOptions.model_fields):
            raise ValueError(
                "the tower, projector and decoder are all frozen; set one of them to full or lora"
            )
        return self

    @classmethod
    def load(cls, config: str | Path | None, overrides: Mapping[str, object]) -> Self:
        """Read the options of a YAML file, if there is one, with `overrides` on top. Both may be another tool's."""
        values = read_options_file(Path(config)) if config else {}
        if is_foreign(values, overrides):
            return load_foreign(cls, values, overrides)
        for group in ALTERNATIVES:
            if any(name in overrides for name in group):
                values = {key: value for key, value in values.items() if key not in group}
        return cls.parse(values | dict(overrides))
