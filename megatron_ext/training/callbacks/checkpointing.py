"""Decide when checkpoints are written."""

from dataclasses import dataclass

from megatron_ext.job.schedule import Schedule
from megatron_ext.options.saving import SavingOptions
from megatron_ext.parallel import status
from megatron_ext.training.callbacks.base import TrainerCallback
from megatron_ext.training.state import TrainState
from megatron_ext.training.trainer import Trainer
from megatron_ext.util import progress


@dataclass
class Checkpointer(TrainerCallback):
    """The checkpointer saves every `--save-every` steps, on a signal, and at the end."""

    trainer: Trainer
    options: SavingOptions
    schedule: Schedule

    def on_step_end(self, state: TrainState) -> None:
        every = self.options.save_every
        is_last = state.step == self.schedule.steps
        if is_last:
            self.trainer.check_updated()
        if every and (is_last or state.interrupted or self.schedule.is_due(state.step, every)):
            self.trainer.save(resumable=state.interrupted)

    def on_train_end(self, state: TrainState) -> None:
        total_steps = self.schedule.steps
        if state.step == total_steps:
            return
        progress.say(f"{state.stopped_by} ended training after {state.step:,} of {total_steps:,} steps")
        if state.step:
            self.trainer.check_updated()
            if self.options.save_every:
                self.trainer.save(resumable=state.interrupted)


@dataclass
class BestCheckpointer(TrainerCallback):
    """This callback saves each step that is the best so far, even with `--save-every 0`."""

    trainer: Trainer

    def on_step_end(self, state: TrainState) -> None:
        saver = self.trainer.saver
        is_best = state.validation.best([*saver.kept, state.step]) == state.step
        if is_best and "eval_loss" in state.all_metrics:
            self.trainer.save()
            with saver.reporting_failure():
                saver.prune(state.validation)  # the step may have been saved before it became the best


@dataclass
class SignalStop(TrainerCallback):
    """This callback ends a run that a signal has interrupted, once the step is saved and logged."""

    trainer: Trainer
    options: SavingOptions
    total_steps: int

    def on_step_end(self, state: TrainState) -> None:
        if not state.interrupted:
            return
        if self.options.save_every:
            self.trainer.save(resumable=True)
            kept = "saved; continue with --resume"
            if not self.trainer.saver.can_resume:
                kept = "saved as weights alone"
        elif state.stopped_by or state.step == self.total_steps:
            return  # with no checkpoints, the export after the last step is the only way to save
        else:
            kept = "not saved (--save-every 0)"
        raise status.AgreedInterruption(f"stopped by a signal after step {state.step}, which is {kept}")
