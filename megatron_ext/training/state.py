"""Hold how far a run has come."""

from dataclasses import dataclass, field
from pathlib import Path

from megatron_ext.runs.best_step import ValidationHistory
from megatron_ext.runs.logs import Metrics
from megatron_ext.util.files import JsonObject


@dataclass
class TrainState:
    """A train state describes a run as of its last applied step. The trainer owns it, and all ranks agree on it.

    Nothing here moves while a step is under way, so a step that fails leaves a state that can be saved.
    """

    step: int = 0
    metrics: Metrics = field(default_factory=dict)  # what training measured in `step`
    # What validation and the user's callbacks added. No checkpoint stores it, since a resume computes it again.
    added_metrics: Metrics = field(default_factory=dict)
    validation: ValidationHistory = field(default_factory=ValidationHistory)
    batch_source: JsonObject = field(default_factory=dict)  # its `state_dict` after the batch of `step`
    checkpoint: Path | None = None  # the one that was last written or loaded
    stopped_by: str | None = None  # what has asked to end training early, as a message names it
    interrupted: bool = False  # a signal came, so `step` is the last

    @property
    def all_metrics(self) -> Metrics:
        return self.metrics | self.added_metrics

    def advance(self, metrics: Metrics, batch_source: JsonObject) -> None:
        self.step += 1
        self.metrics = metrics
        self.added_metrics = {}
        self.batch_source = batch_source

    def stop(self, by: str) -> None:
        """End training after this step. The first request is the one that the run reports."""
        self.stopped_by = self.stopped_by or by

    def state_dict(self) -> JsonObject:
        """Return what a checkpoint stores of this state, under the keys of `training.json`."""
        return {
            "step": self.step,
            "metrics": self.metrics,
            "validation": list(self.validation.values.items()),
            "best_by": self.validation.metric,
            "batch_source": self.batch_source,
        }
