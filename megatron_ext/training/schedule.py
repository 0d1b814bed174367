"""A step's samples and learning rate, as pure functions of its number. So a step number is a data position."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.batch.sampling import epoch_order
from megatron_ext.models.spec import ModelSpec
from megatron_ext.models.weights import Weight
from megatron_ext.objectives import OBJECTIVES
from megatron_ext.options.base import flag
from megatron_ext.options.job import Component, JobOptions
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError

OWN_RATES: dict[Component, str] = {"tower": "tower_lr", "projector": "projector_lr"}
_DEFAULT_DECAY_RATIO = 0.1
_Options = TypeVar("_Options", bound=JobOptions)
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

    @property
    def warmup_steps(self) -> int:
        return self.options.warmup_steps or math.ceil(self.steps * (self.options.warmup_ratio or 0))

    @property
    def decay_steps(self) -> int:
        """The last steps, over which the learning rate falls."""
        options = self.options
        after_warmup = self.steps - self.warmup_steps
        if options.lr_schedule != "wsd":
            return after_warmup
        share = options.decay_ratio or _DEFAULT_DECAY_RATIO
        return min(options.decay_steps or math.ceil(self.steps * share), after_warmup)

    def check(self) -> None:
        """Two shares that fill the run are accepted, though both are rounded up."""
        options = self.options
        if not (given := options.given("decay_steps", "decay_ratio")):
            return
        warmup = options.warmup_steps or self.steps * (options.warmup_ratio or 0)
        decay = options.decay_steps or self.steps * (options.decay_ratio or 0)
        if round(warmup + decay, 6) > self.steps:
            raise InputError(
                f"{flag(given[0])} {getattr(options, given[0])} does not fit a run of {self.steps:,} steps with "
                f"{self.warmup_steps:,} of warm-up; lower it, or train for longer"
            )

    def _along(self, step: int, peak: float, floor: float) -> float:
        """The first step of the decay has the peak, and the last is one step short of the floor."""
        if step <= self.warmup_steps:
            return peak * step / self.warmup_steps
        done = max(0, step - 1 - (self.steps - self.decay_steps)) / self.decay_steps
        cosine = (1 + math.cos(math.pi * done)) / 2
        left = {"constant": 1.0, "linear": 1 - done, "cosine": cosine, "wsd": cosine}
        return floor + (peak - floor) * left[self.options.lr_schedule]

    def learning_rates(self, step: int) -> dict[str, float]:
        """By option: `lr`, and those of `tower_lr` and `projector_lr` that are given, in proportion to it."""
        options = self.options
        peak = OBJECTIVES[options.task].peak_lr(options)
        rates = {"lr": self._along(step, peak, options.min_lr)}
        for name in options.given(*OWN_RATES.values()):
            own = getattr(options, name)
            rates[name] = self._along(step, own, options.min_lr and options.min_lr * own / peak)
        return rates

    def lr(self, step: int) -> float:
        return self.learning_rates(step)["lr"]


def rate_option(options: JobOptions, component: Component) -> str:
    """The key of `Schedule.learning_rates` that a component trains with."""
    name = OWN_RATES.get(component, "lr")
    return name if options.given(name) else "lr"


def check_own_rates(options: JobOptions, spec: ModelSpec, trained: list[Weight]) -> None:
    for component, name in OWN_RATES.items():
        if not spec.towers:
            options.refuse(name, because="on a text-only model")
        if options.given(name) and not any(weight.component == component for weight in trained):
            fix = "" if options.adapter else f", or add --{component} full"
            raise InputError(f"{flag(name)} has no effect while the {component} is frozen; remove it{fix}")


def with_global_batch(options: _Options, ranks: int) -> _Options:
    """Turns --gradient-accumulation into a global batch size. No other option lets the layout set that."""
    if not (passes := options.gradient_accumulation):
        return options
    if not (micro := options.micro_batch_size):
        raise InputError(
            f"--gradient-accumulation {passes} counts microbatches of --micro-batch-size samples; add that "
            "option, or give the samples in a step as --global-batch-size"
        )
    replicas, left_over = divmod(ranks, options.replica_ranks)
    if left_over:  # `check_layout` says why that is no layout
        return options
    size = passes * micro * replicas
    progress.say(
        f"The global batch size is {size:,}: --gradient-accumulation {passes} x --micro-batch-size {micro} x "
        f"DP{replicas}"
    )
    return options.model_copy(update={"global_batch_size": size})
