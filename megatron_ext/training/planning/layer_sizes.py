"""The elements that each layer keeps for backward, and needs while it runs, for each row that passes through it."""

from typing import NamedTuple

import numpy as np

from megatron_ext.models.blocks.base import Sublayer
from megatron_ext.models.spec import TowerSpec
from megatron_ext.models.weights import Weight
from megatron_ext.parallel.layout import Layout
from megatron_ext.training.planning.loads import Floats
from megatron_ext.training.planning.state import is_packed, local_shape
from megatron_ext.training.planning.workload import Candidate, Workload


class Half(NamedTuple):
    """The elements of one half of a unit, its mixer or its feed-forward, for each of its rows."""

    stream: float  # its input
    saved: float  # for backward, with its input
    backward: float  # the most that is live beside `saved` while it trains
    forward: float  # the most that is live while it runs without gradients
    key_row: float = 0.0  # the most that is live in backward for each of `Load.key_rows`
    fixed: float = 0.0  # not for each row: the dense copy that a quantized weight gets for one matmul


def _linear_inputs(
    work: Workload, layout: Layout, linears: list[Weight], whole_input: float, recomputed: tuple[str, ...]
) -> tuple[float, float]:
    """Return what the layers keep of the sublayer's input, and all else that they keep.

    A linear layer keeps its input only to train its weight or an adapter.
    """
    job = work.job
    whole = 0.0  # counted once, since a router and a shared expert read the same input
    inner = 0.0
    for weight in linears:
        adapters = work.adapter_counts[weight.name]
        if not (adapters or weight.name in work.trained_names):
            continue
        # An expert's rows are copies of this TP rank's tokens.
        rows = job.spec.decoder.experts_per_token / layout.tp if weight.experts else 1
        if not (weight.experts or weight.axis == 1):
            whole = whole_input
        elif not weight.name.endswith(recomputed):
            inner += rows * local_shape(weight, layout)[1]
        if job.lora:
            inner += rows * adapters * job.lora.rank
    return whole, inner


def _dense_copy(work: Workload, layout: Layout, linears: list[Weight]) -> float:
    return max((np.prod(local_shape(own, layout)) for own in linears if is_packed(work, own)), default=0)


def _decoder_half(
    work: Workload, layout: Layout, sublayer: Sublayer, linears: list[Weight], selective: bool
) -> Half:
    hidden = work.job.spec.decoder.hidden
    # A sequence-parallel layer keeps its shard of the tokens, and gathers them again.
    stream = hidden / layout.tp if layout.sequence_parallel else hidden
    gathered = hidden if layout.sequence_parallel else 0
    recomputed = sublayer.recomputed_inputs if selective else ()
    normed, inputs = _linear_inputs(work, layout, linears, stream, recomputed)
    own = sublayer.saved_size(layout)
    working = sublayer.working_size(layout)
    saved = stream + own + inputs + (0 if selective else normed)
    backward = max(1.5 * own, working) - inputs + 2 * stream + gathered
    forward = 1.5 * own + working + 3 * stream + gathered
    return Half(stream, saved, backward, forward, 0.0, _dense_copy(work, layout, linears))


def _tower_halves(work: Workload, layout: Layout, tower: TowerSpec, linears: list[Weight]) -> list[Half]:
    hidden = tower.hidden
    attention = [weight for weight in linears if "linear_fc" not in weight.name]
    mlp = [weight for weight in linears if "linear_fc" in weight.name]
    halves = []
    for own, layers in ((5 * hidden / layout.tp, attention), (tower.fc1_width / layout.tp, mlp)):
        saved = hidden + own + sum(_linear_inputs(work, layout, layers, hidden, ()))
        halves.append(Half(hidden, saved, own + 2 * hidden, 2 * own + 3 * hidden))
    return halves


def _measure(work: Workload, layout: Layout, selective: bool) -> Floats:
    spec = work.job.spec
    towers = {str(tower.name): tower for tower in spec.towers}
    units = []
    for unit, linears in zip(spec.units, work.linears, strict=True):
        if unit.stack in towers:
            units.append(_tower_halves(work, layout, towers[unit.stack], linears))
            continue
        halves = []
        for module, sublayer in spec.decoder.blocks[unit.layer].sublayers.items():
            own = [weight for weight in linears if f".{unit.layer}.{module}." in weight.name]
            halves.append(_decoder_half(work, layout, sublayer, own, selective))
        units.append(halves)
    return np.array(units, dtype=np.float64)


def layer_sizes(candidate: Candidate, selective: bool) -> Floats:
    """Return the fields of `Half` as [units, 2, fields]. `selective` is for selective recomputation."""
    work = candidate.work
    layout = candidate.layout
    key = "layer sizes", layout.tp, layout.cp, layout.ep, layout.sequence_parallel, selective
    return work.once(key, lambda: _measure(work, layout, selective))
