"""A step's samples and learning rate, as pure functions of its number. So a step number is a data position."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.batch.sampling import epoch_order
from megatron_ext.objectives import OBJECTIVES
from megatron_ext.options.job import JobOptions

_shuffled = lru_cache(maxsize=2)(epoch_order)


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1."""

    options: JobOptions
    samples: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.options.global_batch_size)

    @property
    def steps(self) -> int:
        exact = round((self.options.epochs or 1) * self.steps_per_epoch, 6)
        return self.options.steps or max(1, math.ceil(exact))

    @property
    def eval_every(self) -> int:
        return self.options.eval_every or self.steps_per_epoch

    def indices(self, step: int) -> NDArray[np.int64]:
        options = self.options
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        start = position * options.global_batch_size
        stop = min(start + options.global_batch_size, self.samples)
        if options.shuffle:
            return _shuffled(self.samples, options.seed, epoch)[start:stop]
        return np.arange(start, stop)

    def lr(self, step: int) -> float:
        """The first step after warm-up has the peak rate, and the last is one step short of the floor."""
        options = self.options
        warmup = options.warmup_steps
        peak = OBJECTIVES[options.task].peak_lr(options)
        if step <= warmup:
            return peak * step / warmup
        done = (step - 1 - warmup) / (self.steps - warmup)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return options.min_lr + (peak - options.min_lr) * left[options.lr_schedule]
