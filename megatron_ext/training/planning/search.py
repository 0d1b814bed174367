"""Estimates the legal layouts, and ranks them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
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
_CP_COST_PER_DOUBLING = 0.1
_EP_COST_PER_DOUBLING_OF_NODES = 0.2
_RECOMPUTE_COST = 1 / 3
_OFFLOAD_COST = 0.2
_SHORTEST_CP_RUN = 8192  # tokens; with fewer for each rank, CP is tried only if nothing else fits


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    recompute: bool
    recomputed_share: float  # of the model's layers
    ranks: list[Memory]  # by pipeline rank
    bubble: float  # the share of the ranks' time that is spent waiting, on the pipeline or on other replicas
    offload_optimizer: bool = False
    ep_nodes: float = 1.0  # that an all-to-all spans

    @property
    def memory(self) -> Memory:
        """Of the fullest rank."""
        return max(self.ranks, key=lambda memory: memory.total)

    @property
    def relative_time(self) -> float:
        overhead = (
            1 + _TP_COST_PER_DOUBLING * log2(self.layout.tp) + _CP_COST_PER_DOUBLING * log2(self.layout.cp)
        )
        overhead += (
            _EP_COST_PER_DOUBLING_OF_NODES * log2(self.ep_nodes) + _OFFLOAD_COST * self.offload_optimizer
        )
        overhead *= 1 + _RECOMPUTE_COST * self.recomputed_share
        return overhead / (1 - self.bubble)

    def fits(self, gpu_bytes: float) -> bool:
        return self.memory.total <= USABLE * gpu_bytes

    def rank(self, gpu_bytes: float) -> tuple[int, float]:
        """Those that fit come first, the fastest first. The rest follow, the smallest first."""
        return (0, self.relative_time) if self.fits(gpu_bytes) else (1, self.memory.total)

    @property
    def options(self) -> dict[str, int | bool]:
        wide = {"cp": self.layout.cp, "ep": self.layout.ep}
        return {
            "tp": self.layout.tp,
            "pp": self.layout.pp,
            **{name: size for name, size in wide.items() if size > 1},
            "sequence_parallel": self.layout.sequence_parallel,
            "recompute": self.recompute,
            **({"offload_optimizer": True} if self.offload_optimizer else {}),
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
    bubble = max(0.0, 1 - busy / elapsed)
    return Estimate(
        layout, work.options.recomputes, recomputed, ranks, bubble, work.options.offload_optimizer
    )


def _with_best_ep(
    work: Workload, gpus: int, gpus_per_node: int, gpu_bytes: float, sizes: list[int]
) -> list[Estimate]:
    """Empty if none is legal. Within a node a larger EP is taken to cost nothing, and it saves memory."""
    found = []
    for ep in sorted(sizes, reverse=True):
        variant = work.varied(work.options.model_copy(update={"ep": ep}))
        with suppress(InputError):
            own = estimate(variant, check_layout(variant.options, work.spec, gpus))
            found.append(replace(own, ep_nodes=max(1.0, ep / gpus_per_node)))
            if ep <= gpus_per_node:
                break
    return sorted(found, key=lambda own: own.rank(gpu_bytes))[:1]


def search(
    work: Workload, gpus: int, gpus_per_node: int, gpu_bytes: float, fixed: set[str]
) -> list[Estimate]:
    """Options named in `fixed` keep their values. Offloading, and CP on short samples, are last resorts."""

    def choices(name: str, free: list[int]) -> list[int]:
        return [getattr(work.options, name)] if name in fixed else free

    def among(cp_sizes: list[int], offloads: list[int]) -> Iterator[Estimate]:
        recomputing = [True] if work.options.recompute_layers else choices("recompute", [False, True])
        axes = {
            "tp": choices("tp", in_node),
            "cp": choices("cp", cp_sizes),
            "pp": choices("pp", divisors),
            "recompute": recomputing,
            "offload_optimizer": choices("offload_optimizer", offloads),
        }
        for values in product(*axes.values()):
            changes = dict(zip(axes, values, strict=True))
            changes["sequence_parallel"] = choices("sequence_parallel", [changes["tp"] > 1])[0]
            variant = work.varied(work.options.model_copy(update=changes))
            yield from _with_best_ep(variant, gpus, gpus_per_node, gpu_bytes, ep_sizes)

    divisors = [n for n in range(1, gpus + 1) if gpus % n == 0]
    in_node = [n for n in divisors if min(gpus, gpus_per_node) % n == 0]
    ep_sizes = choices("ep", divisors if work.spec.decoder.experts else [1])
    cp_sizes = [n for n in divisors if n == 1 or work.longest >= n * _SHORTEST_CP_RUN]
    usual = list(among(cp_sizes, [False]))
    if any(own.fits(gpu_bytes) for own in usual):
        return usual
    offloads: list[int] = [False, True] if work.options.optimizer == "torch" else [False]
    return usual + [own for own in among(divisors, offloads) if own.fits(gpu_bytes)]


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
    parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in now.on_device.items())
    lines = [f"This layout needs about {now.total / 1e9:.1f} GB on its fullest rank ({parts})."]
    defaults = {
        "pipeline_cuts": None,
        "virtual_stages": 1,
        "recompute_layers": None,
        "offload_optimizer": False,
    }
    free = work.varied(work.options.model_copy(update=defaults))
    others = search(free, job.layout.ranks, gpus_per_node, gpu_bytes, set())
    smaller = [other for other in others if other.memory.total < 0.95 * now.total]
    if fitting := [candidate for candidate in smaller if candidate.fits(gpu_bytes)]:
        best = min(fitting, key=lambda candidate: candidate.relative_time)
        undone = {name: 1 for name in ("cp", "ep") if getattr(job.layout, name) > 1}
        words = " ".join(train_flags(undone | best.options))
        if job.options.recompute_layers:
            words += " (without --recompute-layers)"
        if job.options.gradient_accumulation and best.layout.dp != job.layout.dp:
            size = job.options.global_batch_size
            words += f" (with --global-batch-size {size} in place of --gradient-accumulation)"
        lines.append(f"On the same ranks, {words} needs about {best.memory.total / 1e9:.1f} GB.")
    lines.append(
        "A lower --micro-batch-tokens or --max-length, --recompute, --lora-rank and --quantize all save memory; "
        "`megatron-ext plan` lists every layout."
    )
    return "\n".join(lines)
