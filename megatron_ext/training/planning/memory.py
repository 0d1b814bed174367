"""The tensors that one rank holds at its peak, counted from the weight table and the layers' saved inputs."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from megatron_ext.kernels.head import tile_rows
from megatron_ext.kernels.packed import packed_row_bytes
from megatron_ext.models.cuts import stage_weights
from megatron_ext.models.quantized import is_quantizable
from megatron_ext.models.spec import TowerSpec
from megatron_ext.models.weights import Weight
from megatron_ext.parallel.layout import Layout
from megatron_ext.training.costs import passes
from megatron_ext.training.offload_sizes import BUFFERS, PAGE_ELEMENTS, state_bytes
from megatron_ext.training.planning.workload import Load, Workload


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    head: float  # its tiles
    host: float = 0.0  # the optimizer's state, if it is offloaded

    @property
    def on_device(self) -> dict[str, float]:
        return {name: size for name, size in vars(self).items() if name != "host"}

    @property
    def total(self) -> float:
        return sum(self.on_device.values())


class _Activations(NamedTuple):
    """One unit's elements for one microbatch."""

    entering: float  # its input
    saved: float  # for backward
    passing: float = 0.0  # `Sublayer.working_size`


@dataclass
class _Rank:
    """One pipeline rank of a layout, with its pipeline full of microbatches of `load`."""

    work: Workload
    layout: Layout
    rank: int
    chunks: tuple[range, ...]  # the units of each of its virtual stages
    load: Load

    def __post_init__(self) -> None:
        self.spec = self.work.spec
        self.passes = passes(self.spec, self.work.trained)
        self.trained_names = {weight.name for weight in self.work.trained}

    def _local_shape(self, weight: Weight) -> tuple[int, ...]:
        return weight.local_shape(getattr(self.layout, weight.placement.shards))

    def _held(self, weights: list[Weight]) -> list[tuple[int, int]]:
        """For each of them on this rank: its elements here, and how many ranks hold copies of those."""
        held = (weight for units in self.chunks for weight in stage_weights(self.spec, weights, units))
        return [(prod(self._local_shape(w)), getattr(self.layout, w.placement.replicas)) for w in held]

    def _weight_bytes(self) -> tuple[int, int]:
        """Of all that it holds, and of the largest dense copy that a quantized weight gets for one matmul."""
        size = self.work.element_bytes
        scheme = self.work.options.scheme
        total = 0
        dense_copy = 0
        for units in self.chunks:
            for weight in stage_weights(self.spec, self.work.table, units):
                shape = self._local_shape(weight)
                if scheme and is_quantizable(weight):
                    total += shape[0] * packed_row_bytes(scheme, shape[1])
                    dense_copy = max(dense_copy, size * prod(shape))
                else:
                    total += size * prod(shape)
        return total, dense_copy

    def _linear_inputs(self, unit: int, whole_input: float) -> float:
        """A linear layer keeps its input only to train its weight or an adapter."""
        inputs: dict[str, float] = {}  # by what it is, since a router and a shared expert read the same one
        lows = 0.0
        for weight in self.work.linears[unit]:
            adapters = self.work.adapter_counts[weight.name]
            # An expert's rows are copies of this TP rank's tokens.
            rows = self.spec.decoder.experts_per_token / self.layout.tp if weight.experts else 1
            if not (adapters or weight.name in self.trained_names):
                continue
            if weight.experts or weight.axis == 1:
                inputs[weight.name] = rows * self._local_shape(weight)[1]
            else:
                inputs[weight.name.split(".")[3]] = whole_input  # the sublayer's
            lows += rows * adapters * self.work.lora.rank if self.work.lora else 0
        return sum(inputs.values()) + lows

    def _decoder_layer(self, unit: int) -> _Activations:
        sublayers = self.spec.decoder.blocks[self.spec.units[unit].layer].sublayers.values()
        tokens = self.load.tokens / self.layout.cp
        # A sequence-parallel layer keeps its shard, and gathers it again.
        own = self.spec.decoder.hidden / (self.layout.tp if self.layout.sequence_parallel else 1)
        inner = sum(sublayer.saved_size(self.layout) for sublayer in sublayers)
        kept = 2 * own + inner + self._linear_inputs(unit, own)
        passing = max(sublayer.working_size(self.layout) for sublayer in sublayers)
        return _Activations(own * tokens, kept * tokens, passing * tokens)

    def _tower_block(self, unit: int, tower: TowerSpec) -> _Activations:
        rows = self.load.rows[tower.name]
        inner = (5 * tower.hidden + tower.fc1_width) / self.layout.tp
        kept = 2 * tower.hidden + inner + self._linear_inputs(unit, tower.hidden)
        return _Activations(tower.hidden * rows, kept * rows)

    def _microbatch(self, units: range) -> tuple[float, float]:
        """Elements that one microbatch leaves in these units, and the most that one unit needs while it runs."""
        towers = {str(tower.name): tower for tower in self.spec.towers}
        kept = 0.0
        working = 0.0
        for unit in units:
            tower = towers.get(self.spec.units[unit].stack)
            entering, saved, passing = self._tower_block(unit, tower) if tower else self._decoder_layer(unit)
            recomputed = unit in self.work.recomputed(units)
            if self.work.options.recomputes and not recomputed:
                working -= saved  # backward frees this layer before it recomputes an earlier one
            kept += 0 if self.passes[unit] == 1 else entering if recomputed else saved
            working = max(working, saved * recomputed + max(0.5 * saved, passing))
        return kept, working

    def _in_flight(self) -> int:
        """Forward passes of one chunk that wait for their backward, under megatron-core's schedules."""
        virtual = self.layout.virtual_stages
        later = self.layout.pp - 1 - self.rank
        return 1 + (later if virtual == 1 else 2 * later + (virtual - 1) * self.layout.pp)

    def _head(self) -> float:
        hidden = self.spec.decoder.hidden
        vocab_size = -(-self.spec.decoder.head_rows // self.layout.tp)
        size = self.work.element_bytes
        rows = min(tile_rows(vocab_size, self.work.hardware), self.load.targets)
        vocab_size //= self.layout.cp
        row_bytes = rows * size
        trains_head = any(weight.role == "vocabulary" for weight in self.work.trained)
        if (buffers := self.work.objective.head_buffers) and trains_head:
            longest = self.load.longest_answers
            held = longest <= rows + hidden  # a pair's tiles, in place of the buffers
            row_bytes = max(rows, longest) * size if held else row_bytes + 4 * hidden * buffers
        return row_bytes * vocab_size + self.load.targets * hidden * (4 + 3 * size)

    def memory(self) -> Memory:
        work = self.work
        size = work.element_bytes
        weights, dense_copy = self._weight_bytes()
        trained = self._held(work.trained)
        gradients = 4 * sum(count for count, _ in trained)
        sharded = work.options.distributed_optimizer
        updated = sum(count / (copies if sharded else 1) for count, copies in trained)
        state = state_bytes(work.dtype) * updated
        offloaded = 0.0
        if work.options.offload_optimizer:
            offloaded = state
            state = state_bytes(work.dtype) * BUFFERS * min(updated, PAGE_ELEMENTS)

        kept, working = (size * max(each) for each in zip(*map(self._microbatch, self.chunks), strict=True))
        waiting = kept * self._in_flight()
        moments = [(waiting + working + dense_copy, 0.0)]
        if self.rank == self.layout.pp - 1:
            moments.append((waiting, self._head()))
        return Memory(weights, gradients, state, *max(moments, key=sum), offloaded)


def rank_memories(work: Workload, layout: Layout, stages: tuple[range, ...], load: Load) -> list[Memory]:
    """For each pipeline rank, with the pipeline full of microbatches as large as `load`."""
    return [_Rank(work, layout, rank, stages[rank :: layout.pp], load).memory() for rank in range(layout.pp)]
