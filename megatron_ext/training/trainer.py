"""One rank's training steps: the engine, with the job's data, objective and schedule."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from megatron_ext.data.media.modalities import Ints
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import Groups
from megatron_ext.training.batches import Batch, divide
from megatron_ext.training.engine import Engine, Outcome
from megatron_ext.training.job import Job
from megatron_ext.training.objectives import objective_for
from megatron_ext.training.reference import Table, score_reference
from megatron_ext.util import progress

_STEPS_SEARCHED = 2000  # for the largest microbatch, besides the step that holds the longest sample


class NotFinite(status.AgreedStop):
    """Some rows of a step are, which need not mean that the model has diverged."""


class Trainer:
    def __init__(self, job: Job, groups: Groups, steps: range) -> None:
        self.job = job
        self.steps = steps
        self.engine = Engine(job, groups)
        self.reference: Table | None = None
        self.held_out_reference: Table | None = None

    def _held_out_batches(self) -> list[Ints]:
        size = self.job.options.global_batch_size
        count = len(self.job.data.held_out or ())
        return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]

    def _distinct_batches(self) -> Iterator[Ints]:
        """Enough of the coming steps to hold every sample that the run will use."""
        return map(self.job.schedule.indices, self.steps[: 2 * self.job.schedule.steps_per_epoch])

    def rehearse(self) -> None:
        """Runs the largest microbatch to come, as many deep as the pipeline holds, and discards the result."""
        job = self.job
        engine = self.engine
        dataset = job.data.train
        largest = np.zeros(0, dtype=np.int64)
        tokens = 0
        for number, indices in enumerate(self._distinct_batches()):
            status.enter("rehearsal")
            lengths = dataset.lengths(indices)
            if number < _STEPS_SEARCHED or lengths.max() > tokens:
                shares = divide(lengths, job.options, job.layout, engine.batch.default_tokens)
                slots = max(
                    (slots for share in shares for slots in share), key=lambda slots: lengths[slots].sum()
                )
                if lengths[slots].sum() > tokens:
                    largest = indices[slots]
                    tokens = lengths[slots].sum()
        unshared = replace(engine.batch, share_prefixes=False)  # a later microbatch may share less
        batch = unshared(dataset, largest, [np.arange(len(largest))] * job.layout.pp)
        engine.accumulate(batch, objective_for(job.options, batch.answer_lengths), 0)

    def _reference_batches(self) -> Iterator[Ints]:
        """Always batches of the first epoch, so that scores made again after a loss have the same bits."""
        schedule = self.job.schedule
        whole_epoch = schedule.steps > schedule.steps_per_epoch
        return map(schedule.indices, range(1, schedule.steps_per_epoch + 1) if whole_epoch else self.steps)

    def score_references(self, folders: Sequence[Path]) -> None:
        """Must come before any update or checkpoint is applied."""
        if not self.job.options.needs_reference:
            return
        data = self.job.data
        with self.engine.model.skipping_zero_adapters():
            if self.steps:
                self.reference = score_reference(self.engine, data.train, self._reference_batches(), folders)
            if data.held_out is not None:
                self.held_out_reference = score_reference(
                    self.engine, data.held_out, self._held_out_batches(), folders
                )

    def batches(self) -> Iterator[tuple[int, Batch]]:
        built = self.engine.batch.each(self.job.data.train, map(self.job.schedule.indices, self.steps))
        for step in self.steps:
            status.current.step = step
            status.enter("reading data")
            yield step, next(built)

    def differentiate(self, step: int, batch: Batch) -> tuple[Outcome, dict[str, float]]:
        reference = None if self.reference is None else self.reference[batch.indices]
        objective = objective_for(self.job.options, batch.answer_lengths, reference)
        outcome = self.engine.differentiate(batch, objective, step)
        bad = ~outcome.sums.isfinite().all(1).numpy()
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
        return outcome, objective.metrics(outcome.sums)

    def update(self, step: int, outcome: Outcome) -> None:
        status.enter("optimizer step")
        if outcome.gradient_norm is not None:
            self.engine.optimizer.step(self.job.schedule.lr(step), outcome.gradient_norm)

    def check_updated(self) -> None:
        """After the last step. fp16 skips each step whose gradients overflow, and halves its loss scale."""
        steps = self.job.schedule.steps
        updates = self.engine.optimizer.updates
        if not updates:
            raise status.AgreedStop(
                f"fp16 overflowed in all {steps:,} steps, so nothing was trained; use --dtype bf16, or more --steps"
            )
        if updates < steps:
            progress.warn(f"fp16 overflowed in {steps - updates:,} of {steps:,} steps, which were skipped")

    def evaluate(self) -> dict[str, float]:
        """The training objective, with all of the held-out data as one batch. Empty if a signal cuts it short."""
        assert self.job.data.held_out is not None
        sums = []
        lengths = []
        for batch in self.engine.batch.each(self.job.data.held_out, self._held_out_batches()):
            outcome = self.engine.score(batch, "evaluation")
            if outcome.stop_requested:
                return {}
            sums.append(outcome.sums)
            lengths.append(batch.answer_lengths)
        objective = objective_for(self.job.options, np.concatenate(lengths), self.held_out_reference)
        return {f"eval_{name}": value for name, value in objective.metrics(torch.cat(sums)).items()}
