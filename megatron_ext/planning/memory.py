"""Estimate the most that each pipeline rank holds in each phase of a run, on its GPU and on its host."""

from dataclasses import dataclass

from megatron_ext.job.model_plan import Sizing
from megatron_ext.parallel.layout import Layout
from megatron_ext.planning.activations import Peak, rank_peaks
from megatron_ext.planning.loads import Load
from megatron_ext.planning.state import RankState, building_bytes, rank_states
from megatron_ext.planning.workload import Candidate
from megatron_ext.weights.export.live import adapter_weights
from megatron_ext.weights.piece_sizes import ExtraBytes, adapter_export_bytes, model_export_bytes, save_bytes

PROCESS_BYTES = 4e9  # on the host for each rank: Python, CUDA's libraries and a few batches. It is assumed.


@dataclass(frozen=True)
class RankMemory:
    """A rank's memory holds its bytes between steps, within a step, in each phase and on the host."""

    state: RankState
    step: Peak  # beside `state`
    phases: dict[str, float]  # the most on the GPU in each phase that the run has
    host: float

    @property
    def peak(self) -> float:
        return max(self.phases.values())

    @property
    def step_parts(self) -> dict[str, float]:
        """Return the bytes of each kind that are on the GPU at a step's fullest moment."""
        return self.state.parts | self.step._asdict()


def _worst_peaks(candidate: Candidate, sizing: Sizing, *, trains: bool) -> list[Peak]:
    """Return each pipeline rank's highest peak over the microbatches that may need the most memory."""
    loads = set(candidate.microbatches(sizing.tokens).heavy().values())
    by_load = [rank_peaks(candidate, load, sizing.selective_recompute, trains=trains) for load in loads]
    return [max(of_rank, key=sum) for of_rank in zip(*by_load, strict=True)]


def _export_bytes(candidate: Candidate) -> ExtraBytes:
    work = candidate.work
    lora = work.model.lora
    sizes = work.spec, candidate.layout, work.element_bytes
    exports = []
    if candidate.options.merge_lora:
        exports.append(model_export_bytes(*sizes, lora, quantized=work.model.quantization is not None))
    if lora:
        weights = work.once("adapter", lambda: adapter_weights(lora, work.spec))
        exports.append(adapter_export_bytes(*sizes, weights))
    return ExtraBytes(max(export.device for export in exports), max(export.host for export in exports))


def rank_memories(candidate: Candidate, sizing: Sizing) -> list[RankMemory]:
    """Return the memory of each pipeline rank of the model that trains."""
    work = candidate.work
    layout = candidate.layout
    steps = _worst_peaks(candidate, sizing, trains=True)
    scoring = _worst_peaks(candidate, sizing, trains=False) if work.is_its_reference else None
    key = layout.tp, layout.ep, layout.stage_ranks
    sharded = candidate.options.distributed_optimizer
    saving = work.once(("saving", key), lambda: save_bytes(work.trained, layout, sharded=sharded))
    export = work.once(("export", key), lambda: _export_bytes(candidate))
    memories = []
    for pp_rank, state in enumerate(rank_states(candidate)):
        phases = {"building": building_bytes(candidate, state)}
        if scoring:
            phases["scoring"] = state.on_device + scoring[pp_rank].total
        phases["step"] = state.on_device + steps[pp_rank].total
        phases["saving"] = state.on_device + saving.device
        phases["export"] = state.on_device + export.device
        host = PROCESS_BYTES + state.offloaded + max(saving.host, export.host)
        memories.append(RankMemory(state, steps[pp_rank], phases, host))
    return memories


def scorer_peaks(candidate: Candidate, sizing: Sizing) -> list[float]:
    """Return the most that each pipeline rank of a teacher or a reference model holds on its GPU."""
    work = candidate.work
    # Every rank gathers a whole step's teacher scores.
    table = work.teacher_bytes_per_target * max(Load(*step.loads.sum(0)).targets for step in work.steps)
    beside_state = [peak.total + table for peak in _worst_peaks(candidate, sizing, trains=False)]
    ranks = zip(rank_states(candidate), beside_state, strict=True)
    return [max(building_bytes(candidate, state), state.on_device + extra) for state, extra in ranks]


def node_host_bytes(layout: Layout, memories: list[RankMemory], per_node: int) -> float:
    """Return the host memory of the fullest node. A node holds neighbouring ranks."""
    ranks = [memories[rank // layout.stage_ranks].host for rank in range(layout.ranks)]
    return float(max(sum(ranks[first : first + per_node]) for first in range(0, layout.ranks, per_node)))
