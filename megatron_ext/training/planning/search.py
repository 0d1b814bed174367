"""Estimates every legal layout, and ranks them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from math import log2

import numpy as np
import torch

from megatron_ext.models.cuts import stage_layers
from megatron_ext.options.base import flags
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.layout import Layout
from megatron_ext.training.job import Job
from megatron_ext.training.layouts import check_layout
from megatron_ext.training.planning.memory import Memory, rank_memories
from megatron_ext.training.planning.workload import Workload
from megatron_ext.util.errors import InputError

USABLE = 0.9  # of a GPU; the rest is left to CUDA, NCCL and the allocator
# Assumed, not measured: they only order layouts that are otherwise close.
_TP_COST_PER_DOUBLING = 0.1
_RECOMPUTE_COST = 1 / 3


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    recompute: bool
    recomputed_share: float  # of the model's layers
    ranks: list[Memory]  # by pipeline rank
    bubble: float  # the share of the ranks' time that is spent waiting, on the pipeline or on other replicas

    @property
    def memory(self) -> Memory:
        """Of the fullest rank."""
        return max(self.ranks, key=lambda memory: memory.total)

    @property
    def relative_time(self) -> float:
        overhead = 1 + _TP_COST_PER_DOUBLING * log2(self.layout.tp)
        overhead *= 1 + _RECOMPUTE_COST * self.recomputed_share
        return overhead / (1 - self.bubble)

    def fits(self, gpu_bytes: float) -> bool:
        return self.memory.total <= USABLE * gpu_bytes

    @property
    def options(self) -> dict[str, int | bool]:
        return {
            "tp": self.layout.tp,
            "pp": self.layout.pp,
            "sequence_parallel": self.layout.sequence_parallel,
            "recompute": self.recompute,
        }


def estimate(work: Workload, layout: Layout) -> Estimate:
    stages = stage_layers(work.costs, layout.stages, work.options.pipeline_cuts, work.spec.units)
    held = (stages[rank :: layout.pp] for rank in range(layout.pp))
    costs = [sum(work.costs[unit] for units in chunks for unit in units) for chunks in held]
    busy = 0.0
    elapsed = 0.0
    largest = np.zeros(0, dtype=np.int64)
    most = 0
    for step in work.shares(layout):
        times = []
        for share in filter(None, step):
            sizes = [int(work.dataset.lengths(indices).sum()) for indices in share]
            if max(sizes) > most:
                largest = share[int(np.argmax(sizes))]
                most = max(sizes)
            # The slowest rank does all its work, and waits while the largest microbatch passes the others.
            waiting = (sum(costs) - max(costs)) * max(sizes) / layout.virtual_stages
            times.append(max(costs) * sum(sizes) + waiting)
            busy += sum(costs) * sum(sizes)
        elapsed += max(times) * layout.pp * layout.dp
    ranks = rank_memories(work, layout, stages, work.load(largest))
    recomputed = sum(len(work.recomputed(units)) for units in stages) / len(work.spec.units)
    return Estimate(layout, work.options.recomputes, recomputed, ranks, max(0.0, 1 - busy / elapsed))


def search(work: Workload, gpus: int, gpus_per_node: int, fixed: set[str]) -> Iterator[Estimate]:
    """Options named in `fixed` keep their values."""

    def choices(name: str, free: list[int]) -> list[int]:
        return [getattr(work.options, name)] if name in fixed else free

    divisors = [n for n in range(1, gpus + 1) if gpus % n == 0]
    in_node = [n for n in divisors if min(gpus, gpus_per_node) % n == 0]
    recomputing = [True] if work.options.recompute_layers else choices("recompute", [False, True])
    grid = product(choices("tp", in_node), choices("pp", divisors), recomputing)
    for tp, pp, recompute in grid:
        sequence_parallel = choices("sequence_parallel", [tp > 1])[0]
        changes = {"tp": tp, "pp": pp, "recompute": recompute, "sequence_parallel": sequence_parallel}
        variant = work.varied(work.options.model_copy(update=changes))
        with suppress(InputError):
            yield estimate(variant, check_layout(variant.options, work.spec, gpus))


def train_flags(options: Mapping[str, object]) -> list[str]:
    """A switch that is off by default has no --no- form."""
    fields = JobOptions.model_fields
    return flags({name: v for name, v in options.items() if v is not False or fields[name].default})


def memory_advice(job: Job, device: torch.device, default_tokens: int) -> str:
    """For a rank that ran out of memory."""
    work = Workload.of(job, default_tokens)
    gpu_bytes = job.hardware.total_bytes(device)
    gpus_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    now = estimate(work, job.layout).memory
    parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in vars(now).items())
    lines = [f"This layout needs about {now.total / 1e9:.1f} GB on its fullest rank ({parts})."]
    defaults = {"pipeline_cuts": None, "virtual_stages": 1, "recompute_layers": None}
    free = work.varied(work.options.model_copy(update=defaults))
    others = search(free, job.layout.ranks, gpus_per_node, set())
    smaller = [other for other in others if other.memory.total < 0.95 * now.total]
    if fitting := [candidate for candidate in smaller if candidate.fits(gpu_bytes)]:
        best = min(fitting, key=lambda candidate: candidate.relative_time)
        words = " ".join(train_flags(best.options))
        if job.options.recompute_layers:
            words += " (without --recompute-layers)"
        if job.options.gradient_accumulation and best.layout.dp != job.layout.dp:
            size = job.options.global_batch_size
            words += f" (with --global-batch-size {size} in place of --gradient-accumulation)"
        lines.append(f"On the same ranks, {words} needs about {best.memory.total / 1e9:.1f} GB.")
    lines.append(
        "A lower --micro-batch-tokens or --max-length, --recompute and --lora-rank all save memory; "
        "`megatron-ext plan` lists every layout."
    )
    return "\n".join(lines)
