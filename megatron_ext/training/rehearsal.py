"""Runs a run's largest microbatch first, so that too little memory shows at once."""

from dataclasses import replace
from itertools import chain

import numpy as np

from megatron_ext.data.media.modalities import Ints
from megatron_ext.objectives.base import GlobalBatch
from megatron_ext.parallel import status
from megatron_ext.training.engine import Engine
from megatron_ext.training.step_plan import divide
from megatron_ext.training.stored_scores import StoredScores

_STEPS_SEARCHED = 2000  # besides the step that holds the longest sample


def _largest_microbatch(engine: Engine, steps: range) -> Ints:
    job = engine.job
    largest = np.zeros(0, dtype=np.int64)
    tokens = 0
    # Two epochs' steps hold every sample that the run will use.
    for number, step in enumerate(steps[: 2 * job.schedule.steps_per_epoch]):
        status.enter("rehearsal")
        indices = job.schedule.indices(step)
        lengths = job.data.train.lengths(indices)
        if number < _STEPS_SEARCHED or lengths.max() > tokens:
            shares = divide(lengths, job.options, job.layout, engine.batch.default_tokens)
            slots = max(chain(*shares), key=lambda slots: lengths[slots].sum())
            if lengths[slots].sum() > tokens:
                largest = indices[slots]
                tokens = lengths[slots].sum()
    return largest


def rehearse(engine: Engine, steps: range, stored: StoredScores) -> None:
    """As many microbatches deep as the pipeline holds. The result is discarded."""
    largest = _largest_microbatch(engine, steps)
    # A later microbatch may share less.
    unshared = replace(stored.batcher(engine), share_prefixes=False, mismatches=None)
    batch = unshared(engine.job.data.train, largest, [np.arange(len(largest))] * engine.job.layout.pp)
    engine.accumulate(batch, GlobalBatch(batch.answer_lengths, undesirable=batch.undesirable), 0)
