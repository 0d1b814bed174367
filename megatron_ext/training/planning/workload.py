"""A job without its layout: the model, what trains, and a sample of the real steps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from megatron_ext.checkpoint.tensors import DTYPES
from megatron_ext.data.media.modalities import Ints, Tower
from megatron_ext.data.samples import Dataset, conversations_of, encoder_rows, target_counts
from megatron_ext.models.lora_spec import LoraSpec
from megatron_ext.models.spec import ModelSpec
from megatron_ext.models.weights import Weight
from megatron_ext.objectives.base import Objective
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.hardware import Hardware
from megatron_ext.parallel.layout import Layout
from megatron_ext.training.costs import unit_costs
from megatron_ext.training.job import Job
from megatron_ext.training.schedule import Schedule
from megatron_ext.training.step_plan import divide

_STEPS_SAMPLED = 16
_OF_ANY_LAYOUT = ("costs", "linears", "steps", "table", "adapter_counts")


@dataclass(frozen=True)
class Load:
    """The size of a microbatch."""

    tokens: int
    targets: int
    longest_answers: int  # targets in its largest sample
    rows: dict[Tower, int]


@dataclass(frozen=True)
class Workload:
    """What the estimates read. It caches what it finds in the data, which no layout changes."""

    options: JobOptions
    objective: Objective
    spec: ModelSpec
    lora: LoraSpec | None
    trained: list[Weight]
    dataset: Dataset
    dtype: str
    hardware: Hardware
    default_tokens: int  # a microbatch's budget, unless the options give one

    @classmethod
    def of(cls, job: Job, default_tokens: int) -> "Workload":
        model = job.spec, job.lora, job.trained_weights
        data = job.data.train
        return cls(job.options, job.objective, *model, data, job.dtype, job.hardware, default_tokens)

    def varied(self, options: JobOptions, default_tokens: int | None = None) -> "Workload":
        """With other layout options or another budget, keeping what has been read from the data."""
        variant = replace(self, options=options, default_tokens=default_tokens or self.default_tokens)
        vars(variant).update({name: getattr(self, name) for name in _OF_ANY_LAYOUT})
        return variant

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype].itemsize

    @cached_property
    def costs(self) -> list[float]:
        return unit_costs(self.spec, self.trained, self.dataset)

    @cached_property
    def table(self) -> list[Weight]:
        """With the adapters' rows."""
        return [*self.spec.weights, *(self.lora.weights(self.spec) if self.lora else ())]

    @cached_property
    def adapter_counts(self) -> dict[str, int]:
        """By a weight's name: how many of its parts have an adapter, or how many of one expert's."""
        adapted = self.lora.adapted if self.lora else lambda _: []
        return {weight.name: len(adapted(weight)) // (weight.experts or 1) for weight in self.spec.weights}

    @property
    def longest(self) -> int:
        """The tokens of the longest sample."""
        return max(int(self.dataset.lengths(step).max()) for step in self.steps)

    @cached_property
    def linears(self) -> list[list[Weight]]:
        """The linear layers of each of `spec.units`."""
        found: list[list[Weight]] = [[] for _ in self.spec.units]
        for weight in self.spec.weights:
            if weight.role == "linear" and weight.component != "projector":
                found[self.spec.unit_of(weight)].append(weight)
        return found

    @cached_property
    def steps(self) -> list[Ints]:
        """The first steps' samples. In a longer run, one more step holds the longest sample of all."""
        schedule = Schedule(self.options, len(self.dataset))
        steps = [schedule.indices(step + 1) for step in range(min(schedule.steps, _STEPS_SAMPLED))]
        if schedule.steps > _STEPS_SAMPLED:
            steps.append(np.r_[steps[0][1:], self.dataset.lengths(np.arange(len(self.dataset))).argmax()])
        return steps

    def recomputed(self, units: range) -> range:
        """Those of a stage's units that are recomputed: its towers' blocks, and its first decoder layers."""
        if (limit := self.options.recompute_layers) is None:
            return units if self.options.recompute else units[:0]
        spared = max(0, len(self.spec.layers_in(units, "decoder")) - limit)
        return units[: len(units) - spared]

    def shares(self, layout: Layout) -> list[list[list[Ints]]]:
        """[step][replica][microbatch] indices into the dataset, as training will divide them."""
        found = []
        for step in self.steps:
            shares = divide(self.dataset.lengths(step), self.options, layout, self.default_tokens)
            found.append([[step[slots] for slots in share] for share in shares])
        return found

    def load(self, indices: Ints) -> Load:
        samples = [self.dataset[int(index)] for index in indices]
        targets = target_counts(samples).sum(1).tolist()
        sides = [len(own.ids) for sample in samples for own in conversations_of(sample)]
        stacked = self.options.batch_form == "stacked"
        tokens = max(sides) * len(sides) if stacked else int(self.dataset.lengths(indices).sum())
        rows = {t.name: sum(encoder_rows(sample, t.name) for sample in samples) for t in self.spec.towers}
        return Load(tokens, sum(targets), max(targets), rows)
