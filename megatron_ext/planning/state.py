"""Estimate what a rank holds all through a run: its weights, their gradients and the optimizer's state."""

from itertools import chain
from math import prod
from typing import NamedTuple

import numpy as np

from megatron_ext.kernels.packed import packed_row_bytes
from megatron_ext.models.quantized import is_quantizable
from megatron_ext.models.weights import Weight
from megatron_ext.optim.offload import BUFFERS, PAGE_ELEMENTS
from megatron_ext.optim.registry import optimizer_spec
from megatron_ext.parallel.layout import Layout
from megatron_ext.planning.loads import Floats
from megatron_ext.planning.workload import Candidate, Workload

_QUANTIZING_BYTES = 3.5  # for each element of a tensor: itself, its codes, and the rank's cut of those


class ShardSizes(NamedTuple):
    """`ShardSizes` holds the bytes of a rank's part of some weights, and how many of those elements are trained."""

    bytes: float = 0.0
    trained_dense: float = 0.0  # elements
    trained_experts: float = 0.0


class RankState(NamedTuple):
    """A `RankState` holds the bytes of a rank's weights, gradients and optimizer state, which last between steps."""

    weights: float
    gradients: float
    optimizer: float
    offloaded: float  # the optimizer's state on the host
    updated: float  # not bytes: the elements that this rank's optimizer updates

    @property
    def on_device(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def parts(self) -> dict[str, float]:
        return {"weights": self.weights, "gradients": self.gradients, "optimizer": self.optimizer}


def local_shape(weight: Weight, layout: Layout) -> tuple[int, ...]:
    return weight.local_shape(getattr(layout, weight.placement.shards))


def is_packed(work: Workload, weight: Weight) -> bool:
    return work.model.quantization is not None and is_quantizable(weight)


def _joined_factor_bytes(work: Workload, weight: Weight, shape: tuple[int, ...]) -> float:
    """Return the size of the copies in which a fused weight's adapters are joined for its matmuls."""
    adapters = work.adapter_counts.get(weight.name)
    if not (work.model.lora and adapters and len(weight.parts) > 1) or weight.experts:
        return 0
    outputs, inputs = shape
    joined = adapters * (outputs + inputs) + outputs
    return work.element_bytes * work.model.lora.rank * joined + 8 * outputs


def _shard(work: Workload, layout: Layout, weight: Weight) -> ShardSizes:
    shape = local_shape(weight, layout)
    size: float = work.element_bytes * prod(shape)
    if work.model.quantization and is_packed(work, weight):
        size = shape[0] * packed_row_bytes(work.model.quantization, shape[1])
    lora = work.model.lora
    if lora and lora.init == "pissa" and weight.name not in work.adapter_counts:
        size *= 2  # the export needs a factor's starting values
    size += _joined_factor_bytes(work, weight, shape)
    trained = prod(shape) if weight.name in work.trained_names else 0
    return ShardSizes(size, 0, trained) if weight.experts else ShardSizes(size, trained, 0)


def _unit_shards(work: Workload, layout: Layout) -> tuple[Floats, ShardSizes]:
    """Return a rank's weight sizes for each layer, and those of the tied embedding's copy on the last stage."""
    spec = work.spec
    by_unit = np.zeros((len(spec.units), len(ShardSizes._fields)))
    tied = ShardSizes()
    factors = work.model.lora.weights(spec) if work.model.lora else ()
    for weight in [*spec.weights, *factors]:
        shard = _shard(work, layout, weight)
        by_unit[spec.unit_of(weight)] += shard
        if spec.decoder.tied and weight.role == "vocabulary":
            tied = shard
    return by_unit, tied


def rank_shards(candidate: Candidate) -> list[ShardSizes]:
    """Return each pipeline rank's part of the model."""
    work = candidate.work
    layout = candidate.layout
    by_unit, tied = work.once(("shards", layout.tp, layout.ep), lambda: _unit_shards(work, layout))
    by_rank = candidate.by_rank(by_unit)
    if layout.stages > 1:
        by_rank[-1] += tied
    return [ShardSizes(*row) for row in by_rank.tolist()]


def rank_states(candidate: Candidate) -> list[RankState]:
    """Return the bytes of weights, gradients and optimizer state on each pipeline rank."""
    layout = candidate.layout
    options = candidate.options
    per_weight = optimizer_spec(options).bytes_per_weight(candidate.work.model.dtype)
    states = []
    for shards in rank_shards(candidate):
        trained = shards.trained_dense + shards.trained_experts
        updated = trained
        if options.distributed_optimizer:
            updated = shards.trained_dense / layout.dp_cp + shards.trained_experts / layout.expt_dp
        on_device, offloaded = per_weight * updated, 0.0
        if options.offload_optimizer:
            on_device, offloaded = per_weight * BUFFERS * min(updated, PAGE_ELEMENTS), on_device
        states.append(RankState(shards.bytes, 4 * trained, on_device, offloaded, updated))
    return states


def held_bytes(candidate: Candidate) -> Floats:
    """Return the bytes that each pipeline rank holds on its GPU between steps."""
    return np.array([state.on_device for state in rank_states(candidate)])


def _loading_bytes(work: Workload, layout: Layout, weight: Weight) -> float:
    """Return the most that loading one weight takes on the GPU. A dense weight is only copied into place."""
    lora = work.model.lora
    outputs, inputs = max((part.shape for part in weight.parts), key=prod)
    found = 0.0
    if is_packed(work, weight):
        # Each tensor is quantized whole, and the rank's weight is then unpacked once, to check it.
        unpacked = work.element_bytes * prod(local_shape(weight, layout))
        found = max(_QUANTIZING_BYTES * outputs * inputs, unpacked)
    if lora and lora.init == "pissa" and work.adapter_counts[weight.name]:
        # The tensor as stored and in fp64, its Gram matrix, and that one's eigenvectors.
        found = max(found, 10 * outputs * inputs + 16 * min(outputs, inputs) ** 2)
    return found


def building_bytes(candidate: Candidate, state: RankState) -> float:
    """Return the most that a rank holds until its model is loaded and its optimizer is made."""
    work = candidate.work
    layout = candidate.layout
    sizes = (_loading_bytes(work, layout, weight) for weight in chain(*work.linears))
    loading = work.once(("loading", layout.tp, layout.ep), lambda: max(sizes))
    return max(state.on_device, state.weights + state.gradients + loading)
