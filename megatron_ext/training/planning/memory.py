"""The tensors that one rank holds at its peak, counted from the weight table and the layers' saved inputs."""

from dataclasses import astuple, dataclass
from math import prod

from megatron_ext.kernels.head import tile_rows
from megatron_ext.models.cuts import stage_weights
from megatron_ext.models.spec import TowerSpec
from megatron_ext.models.weights import Weight
from megatron_ext.parallel.layout import Layout
from megatron_ext.training.costs import passes
from megatron_ext.training.planning.workload import Load, Workload


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    head: float  # its tiles

    @property
    def total(self) -> float:
        return sum(astuple(self))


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

    def _linear_inputs(self, unit: int, whole_input: float) -> float:
        """A linear layer keeps its input only to train its weight or an adapter."""
        kept = 0.0
        lora = self.work.lora
        for weight in self.work.linears[unit]:
            adapters = len(lora.adapted(weight)) if lora else 0
            if adapters or weight.name in self.trained_names:
                kept += whole_input if weight.axis != 1 else self._local_shape(weight)[1]
            kept += adapters * lora.rank if lora else 0
        return kept

    def _decoder_layer(self, unit: int) -> tuple[float, float]:
        """Elements of the layer's input, and of all that it keeps for backward."""
        block = self.spec.decoder.blocks[self.spec.units[unit].layer]
        # A sequence-parallel layer keeps its shard, and gathers it again.
        own = self.spec.decoder.hidden / (self.layout.tp if self.layout.sequence_parallel else 1)
        inner = sum(sublayer.saved_size(self.layout.tp) for sublayer in block.sublayers.values())
        kept = 2 * own + inner + self._linear_inputs(unit, own)
        return own * self.load.tokens, kept * self.load.tokens

    def _tower_block(self, unit: int, tower: TowerSpec) -> tuple[float, float]:
        rows = self.load.rows[tower.name]
        inner = (5 * tower.hidden + tower.fc1_width) / self.layout.tp
        kept = 2 * tower.hidden + inner + self._linear_inputs(unit, tower.hidden)
        return tower.hidden * rows, kept * rows

    def _microbatch(self, units: range) -> tuple[float, float]:
        """Elements that one microbatch leaves in these units, and the most that one unit needs while it runs."""
        towers = {str(tower.name): tower for tower in self.spec.towers}
        kept = 0.0
        working = 0.0
        for unit in units:
            tower = towers.get(self.spec.units[unit].stack)
            entering, saved = self._tower_block(unit, tower) if tower else self._decoder_layer(unit)
            recomputed = unit in self.work.recomputed(units)
            if self.work.options.recomputes and not recomputed:
                working -= saved  # backward frees this layer before it recomputes an earlier one
            kept += 0 if self.passes[unit] == 1 else entering if recomputed else saved
            working = max(working, saved * (1.5 if recomputed else 0.5))
        return kept, working

    def _in_flight(self) -> int:
        """Forward passes of one chunk that wait for their backward, under megatron-core's schedules."""
        virtual = self.layout.virtual_stages
        later = self.layout.pp - 1 - self.rank
        return 1 + (later if virtual == 1 else 2 * later + (virtual - 1) * self.layout.pp)

    def _head(self) -> float:
        hidden = self.spec.decoder.hidden
        vocab_size = -(-self.spec.decoder.vocab_size // self.layout.tp)
        size = self.work.element_bytes
        rows = min(tile_rows(vocab_size, self.work.hardware), self.load.targets)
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
        table = [*self.spec.weights, *(work.lora.weights(self.spec) if work.lora else ())]
        weights = size * sum(count for count, _ in self._held(table))
        trained = self._held(work.trained)
        gradients = 4 * sum(count for count, _ in trained)
        sharded = work.options.distributed_optimizer
        updated = sum(count / (copies if sharded else 1) for count, copies in trained)
        # Two moments, and a master weight unless the model is fp32.
        state = (8 if size == 4 else 12) * updated

        kept, working = (size * max(each) for each in zip(*map(self._microbatch, self.chunks), strict=True))
        waiting = kept * self._in_flight()
        moments = [(waiting + working, 0.0)]
        if self.rank == self.layout.pp - 1:
            moments.append((waiting, self._head()))
        return Memory(weights, gradients, state, *max(moments, key=sum))


def rank_memories(work: Workload, layout: Layout, stages: tuple[range, ...], load: Load) -> list[Memory]:
    """For each pipeline rank, with the pipeline full of microbatches as large as `load`."""
    return [_Rank(work, layout, rank, stages[rank :: layout.pp], load).memory() for rank in range(layout.pp)]
