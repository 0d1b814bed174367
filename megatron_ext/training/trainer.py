"""Run the training loop, and save what it has trained."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatron_ext.engine.batches import Batch
from megatron_ext.engine.building import load_engine
from megatron_ext.engine.engine import Outcome
from megatron_ext.generation.judging import Judge
from megatron_ext.job.job import Job
from megatron_ext.optim.first_update import FirstUpdateCheck
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.step_plan import FILLER, fewest_microbatches
from megatron_ext.scores.run_inputs import RunInputs
from megatron_ext.training.batch_source import BatchSource, DatasetSource
from megatron_ext.training.callbacks.base import TrainerCallback
from megatron_ext.training.callbacks.user import CallbackFailed
from megatron_ext.training.checkpointing.saving import Saver
from megatron_ext.training.run_answers import judge_validation
from megatron_ext.training.state import TrainState
from megatron_ext.training.validation import as_validation, score_dataset, summarise
from megatron_ext.util import progress


class NotFinite(status.AgreedStop):
    """This error reports a step whose loss or gradient is not finite, although the model has not diverged."""


class Trainer:
    """The trainer feeds the engine the job's batches, step by step. All else that a run does is a callback.

    All ranks call each method together.
    """

    saver: Saver  # from `fit` on

    def __init__(self, job: Job, groups: Groups, steps: range, score_folders: Sequence[Path] = ()) -> None:
        """Build the model. Call `inputs.score_starting_model` before any update or checkpoint changes its weights."""
        self.job = job
        self.steps = steps
        self.inputs = RunInputs(job, groups, steps, score_folders)
        self.inputs.score_second_model()
        self.engine = load_engine(job, groups)
        self.source: BatchSource = DatasetSource(self.engine, job.data.train, job.schedule, self.inputs)
        self._first_update = FirstUpdateCheck(self.engine.optimizer, job.options)
        self.state = TrainState()
        self.callbacks: Sequence[TrainerCallback] = ()
        self.last_batch: Batch | None = None  # of the last step that was applied
        self._are_weights_checked = True

    def fit(self, saver: Saver, callbacks: Sequence[TrainerCallback], *, repeat_step_end: bool) -> None:
        """Train from `self.state` until the last step, or until a callback stops the run.

        `repeat_step_end` first emits `on_step_end` for the resumed step, whose callbacks were cut short.
        """
        self.saver = saver
        self.callbacks = callbacks
        state = self.state
        schedule = self.job.schedule
        self._emit("on_train_begin")
        if repeat_step_end:
            self._emit("on_step_end")
        while state.step < schedule.steps and not state.stopped_by:
            self._emit("on_step_begin")
            step = state.step + 1
            batch = self.next_batch(step)
            outcome, losses = self.differentiate(step, batch)
            self.update(step, outcome)
            self.last_batch = batch
            self._are_weights_checked = False
            metrics = {
                "step": step,
                **losses,
                "grad_norm": outcome.gradient_norm,
                **self.job.learning_rates(step),
                "epoch": schedule.epoch(step),
                "peak_memory_mb": outcome.peak_bytes / 2**20,
            }
            state.advance(metrics, self.source.state_dict())
            state.interrupted = outcome.stop_requested
            self._emit("on_step_end")
        self._emit("on_train_end")

    def _emit(self, event: str) -> None:
        for callback in self.callbacks:
            callback.dispatch(event, self.state)

    def next_batch(self, step: int) -> Batch:
        status.current.step = step
        status.enter("reading data")
        return self.source.next_batch()

    def differentiate(self, step: int, batch: Batch) -> tuple[Outcome, dict[str, float]]:
        """Compute a step's gradients, and return its outcome and metrics. Fail if they are not finite."""
        outcome = self.engine.differentiate(batch, step)
        bad = ~outcome.answer_scores.isfinite().all(1).numpy()
        if bad.all() and len(bad) > 1 and self.engine.optimizer.updates:
            raise status.AgreedStop(
                f"step {step}: the loss is not finite for any row, so training has diverged. The step was not "
                "applied. Lower --lr and add --resume, or use a wider --dtype"
            )
        if bad.any() or not math.isfinite(outcome.gradient_norm or 0.0):
            what = "loss" if bad.any() else "gradient"
            raise NotFinite(
                f"step {step}: the {what} is not finite. Its rows: {batch.locate(bad if bad.any() else ~bad)}. "
                "The step was not applied. Check those rows, lower --lr, or use a wider --dtype"
            )
        metrics = self.job.objective.metrics(outcome.answer_scores, batch.global_batch, outcome.hits)
        if outcome.load is None:
            return outcome, metrics
        if weight := self.job.options.balance_loss:
            metrics["balance_loss"] = outcome.load.balance_loss()  # before its weight
            metrics["loss"] += weight * metrics["balance_loss"]
        return outcome, metrics | outcome.load.metrics()

    def update(self, step: int, outcome: Outcome) -> None:
        status.enter("optimizer step")
        if outcome.gradient_norm is not None:
            self._first_update.update(step, self.job.learning_rates(step), outcome.gradient_norm)

    def check_updated(self) -> None:
        """Warn of the steps that fp16 skipped because their gradients overflowed, and fail if it skipped all."""
        steps = self.state.step
        updates = self.engine.optimizer.updates
        if not updates:
            raise status.AgreedStop(
                f"fp16 overflowed in all {steps:,} steps, so nothing was trained; use --dtype bf16, or more --steps"
            )
        if updates < steps:
            progress.warn(f"fp16 overflowed in {steps - updates:,} of {steps:,} steps, which were skipped")

    def evaluate(self, judge: Judge | None, step: int) -> dict[str, float]:
        """Return the metrics of all validation data as one batch, with any rewards, or none after a signal."""
        job = self.job
        assert job.data.held_out is not None
        scores = score_dataset(
            self.engine, job.objective, job.data.held_out, self.inputs.held_out, job.options
        )
        if scores is None:
            return {}
        if judge:
            generated = judge_validation(judge, self.engine, step, self.saver.output.folder)
            if generated is None:
                return {}
            scores = replace(scores, generated=generated)
        return as_validation(summarise(job.objective, scores, job.data.held_out_sources))

    def refuse_diverged(self) -> None:
        """Fail if the last update has left weights that are not finite, or so large that the model overflows."""
        if self._are_weights_checked or self.last_batch is None:
            return
        engine = self.engine
        phase = "checking the weights"
        status.enter(phase)
        smallest = sorted(
            self.last_batch.microbatches,
            key=lambda microbatch: (microbatch.slots[0] == FILLER, microbatch.tokens.size),
        )
        fewest = smallest[: fewest_microbatches(self.job.layout)]
        sample = replace(self.last_batch, microbatches=fewest, lookahead=None)
        scores = engine.score(sample, phase).answer_scores
        if not engine.groups.holds_everywhere(engine.optimizer.is_finite() and bool(scores.isfinite().all())):
            raise status.AgreedStop(
                f"step {self.state.step}: the update diverged, and the model is no longer finite in "
                f"{self.job.dtype}, so it is not saved. {self.saver.what_is_kept}; lower --lr, or use a wider --dtype"
            )
        self._are_weights_checked = True

    def save(self, *, resumable: bool = False) -> None:
        """Write a checkpoint of the last applied step, unless one is there. Diverged weights are never saved.

        A `resumable` checkpoint has the optimizer's state even with `--save-weights-only`, if that fits the disk.
        """
        weights_only = self.job.options.save_weights_only
        with self.saver.reporting_failure():
            if weights_only and resumable:
                try:
                    self._write_checkpoint(weights_only=False)
                except OSError as error:  # the disk was only checked to have room for the weights
                    progress.warn(f"cannot save the optimizer's state: {error.strerror}")
            self._write_checkpoint(weights_only=weights_only)

    def _write_checkpoint(self, *, weights_only: bool) -> None:
        state = self.state
        if not state.step or self.saver.has(state.step, weights_only=weights_only):
            return
        self.refuse_diverged()
        self._emit("on_save_begin")
        state.checkpoint = self.saver.write(self.engine, state, weights_only=weights_only)
        self._emit("on_save_end")

    def rescue(self) -> None:
        """Try to save a run that is about to fail, even with `--save-every 0`, without hiding its failure."""
        if len(self.saver.writer_ranks) < self.job.layout.ranks:
            return
        with suppress(status.AgreedStop):
            try:
                self.save(resumable=True)
            except CallbackFailed as error:  # that callback is not called again
                progress.warn(str(error))
                self.save(resumable=True)
