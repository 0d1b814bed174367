"""Define the options of `evaluate`."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, model_validator

from megatron_ext.options.job import JobOptions
from megatron_ext.options.optimization import BatchOptions, OptimizerOptions
from megatron_ext.options.saving import SavingOptions
from megatron_ext.options.tuning import ComponentOptions, LoraOptions

_AFFECT_SCORING = {"seed", "global_batch_size", "global_batch_tokens", "gradient_accumulation"}
# These cannot change a score. Leaving them out lets a run's own YAML file serve, with --model or --adapter on top.
_ONLY_FOR_TRAINING = {
    *SavingOptions.model_fields,
    *ComponentOptions.model_fields,
    *LoraOptions.model_fields.keys() - {"adapter"},
    *OptimizerOptions.model_fields.keys(),
    *BatchOptions.model_fields.keys() - _AFFECT_SCORING,
    "data_weights",
}


class EvaluateOptions(JobOptions):
    """The options of `evaluate` are a run's, less those that only training reads."""

    title = "Evaluation (it scores each sample of --data once; options of training alone are unused)"

    rows: Path | None = Field(None, title="FILE.jsonl")
    """Write each sample's figures to this file, a line for each, with any generated answers and their rewards."""

    trains: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _leave_out_training(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in _ONLY_FOR_TRAINING}
