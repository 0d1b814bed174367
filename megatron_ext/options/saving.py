"""Define the options that say when a run validates and saves, which step it keeps, and where it goes on from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, WrapValidator, model_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from megatron_ext.options.base import OptionError, Options, Unused, flag
from megatron_ext.options.metrics import Metric


def _number_or(word: str, least: int) -> WrapValidator:
    """Return a validator with one message, where pydantic would give one for each member of the union."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f"give a whole number from {least}, or {word}") from None

    return WrapValidator(validate)


class SavingOptions(Options):
    title = "Validation and checkpoints"

    eval_every: PositiveInt | None = None
    """Steps between validations (default: after each epoch). There is one before step 1 and after the last."""
    best_by: Metric = Field("loss", title="METRIC")
    """The validation metric that decides which step is best, such as loss, exact, accuracy or reward. METRIC/ENTRY
    follows one entry of the validation data."""
    keep_best: bool = False
    """Keep the checkpoint of the best step, and export it instead of the last step."""
    early_stop: PositiveInt | None = None
    """End the run after this many validations in a row without a better step."""
    save_every: Annotated[NonNegativeInt | Literal["epoch"], _number_or("epoch", 0)] = Field(
        500, title="N|epoch"
    )
    """Steps between checkpoints, or one after each epoch. The last step has one too; 0 writes none."""
    keep_checkpoints: Annotated[PositiveInt | Literal["all"], _number_or("all", 1)] = Field(2, title="N|all")
    """How many of the newest checkpoints stay."""
    save_weights_only: bool = False
    """Leave the optimizer out of checkpoints. They can be evaluated and converted, but not resumed. A run that is
    stopped or fails before its end still writes one that resumes."""
    resume: bool = False
    """Continue from the newest checkpoint in --output, or start if there is none."""
    resume_from: Path | None = Field(None, title="CHECKPOINT")
    """Continue from this checkpoint, of this run or of another. Later ones in --output are set aside."""
    allow_changed_data: bool = False
    """Let a resumed run go on, at the same step, although the samples are no longer those of the checkpoint."""
    overwrite: bool = False
    """Replace the run in --output. Its files are deleted once the new run's model and data have been checked."""

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if not self.resumes:
            yield Unused("allow_changed_data", because="without --resume")
        if not self.save_every:
            yield Unused("keep_checkpoints", because="with --save-every 0")
        if not self.saves:
            yield Unused("save_weights_only", because="with --save-every 0")

    @model_validator(mode="after")
    def _refuse_two_starts(self) -> Self:
        starts = [name for name in ("resume", "resume_from", "overwrite") if getattr(self, name)]
        if len(starts) > 1:
            first, second, *_ = starts
            raise OptionError(f"{flag(first)} and {flag(second)} contradict each other", "keep one", first)
        return self

    def save_interval(self, steps_per_epoch: int) -> int:
        """Return the number of steps between checkpoints, or 0 if there are none."""
        return steps_per_epoch if self.save_every == "epoch" else self.save_every

    @property
    def saves(self) -> bool:
        return bool(self.save_every or self.keep_best)

    @property
    def resumes(self) -> bool:
        return self.resume or self.resume_from is not None
