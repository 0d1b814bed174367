"""When held-out data is scored."""

from megatron_ext.training.callbacks.base import Callback, Run
from megatron_ext.training.job import Job
from megatron_ext.training.logs import Metrics
from megatron_ext.training.trainer import Trainer


def needs_evaluation(job: Job, metrics: Metrics) -> bool:
    """Whether the step with these metrics is due one, and has not had it."""
    due = metrics["step"] == job.schedule.steps or metrics["step"] % job.schedule.eval_every == 0
    return job.data.held_out is not None and due and "eval_loss" not in metrics


class Evaluator(Callback):
    """Adds the held-out metrics to those of each step that is due."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_step_end(self, run: Run) -> None:
        if not run.interrupted and needs_evaluation(self.trainer.job, run.metrics):
            held_out = self.trainer.evaluate()
            run.metrics |= held_out
            run.interrupted = not held_out
