"""Decide when the validation data is scored, and when its metrics end a run early."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron_ext.job.schedule import Schedule
from megatron_ext.options.saving import SavingOptions
from megatron_ext.parallel import status
from megatron_ext.runs.logs import Metrics
from megatron_ext.training.callbacks.base import TrainerCallback
from megatron_ext.training.state import TrainState


@dataclass
class Validator(TrainerCallback):
    """The validator adds validation metrics to each step that is due, and scores the starting model as step 0."""

    evaluate: Callable[[int], Metrics]  # takes the step, and returns nothing if a signal cuts it short
    options: SavingOptions
    schedule: Schedule

    def is_pending(self, metrics: Metrics) -> bool:
        """Return True if the step with these metrics is due a validation, and has not had one."""
        step = int(metrics["step"])
        is_due = step == self.schedule.steps or self.schedule.is_due(step, self.options.eval_every or "epoch")
        return is_due and "eval_loss" not in metrics

    def _validate(self, state: TrainState) -> Metrics:
        metrics = self.evaluate(state.step)
        if metrics and state.validation.key not in metrics:  # KTO has some only if the rows have both labels
            raise status.AgreedRefusal(
                f"--best-by {self.options.best_by}: the validation rows lack a label that this metric needs",
                "add rows with the other label, or use --best-by loss",
            )
        return metrics

    def on_train_begin(self, state: TrainState) -> None:
        if state.step:
            return
        if metrics := self._validate(state):  # if a signal cuts it short, step 1 acts on that
            state.added_metrics = {"step": 0, **metrics}
            state.validation.record(state.all_metrics)

    def on_step_end(self, state: TrainState) -> None:
        if not state.interrupted and self.is_pending(state.all_metrics):
            metrics = self._validate(state)
            state.added_metrics |= metrics
            state.interrupted = not metrics
        state.validation.record(state.all_metrics)


@dataclass
class EarlyStopping(TrainerCallback):
    """Early stopping ends a run after `patience` validations in a row without a better step."""

    patience: int
    total_steps: int

    def on_train_begin(self, state: TrainState) -> None:
        self.on_step_end(state)  # a run that stopped early does so again when it is resumed

    def on_step_end(self, state: TrainState) -> None:
        if state.validation.since_best() >= self.patience and state.step < self.total_steps:
            state.stop(f"--early-stop {self.patience}")
