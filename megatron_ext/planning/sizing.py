"""Choose the size of microbatches, and whether to recompute selectively, by the memory that the model leaves.

Small microbatches leave a GPU waiting for the host's launches, above all with a small model. `train` chooses by
the memory that its ranks find free, and `plan` by the memory that it expects them to find.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from megatron_ext.data.media.modalities import Ints
from megatron_ext.job.model_plan import Sizing
from megatron_ext.parallel.groups import Groups
from megatron_ext.planning.activations import rank_peaks
from megatron_ext.planning.loads import ADDITIVE, Floats, Load
from megatron_ext.planning.state import held_bytes
from megatron_ext.planning.workload import Candidate, Workload
from megatron_ext.util import progress

USABLE = 0.9  # of a GPU; the rest is left to CUDA, NCCL and the allocator
_CONTEXT = 0.01  # of a GPU: the part of that rest which is in use before the first step
# Few and far apart, so that a resumed run finds the same one. Beyond the largest, there is nothing left to gain.
BUDGETS = (32768, 16384, 8192, 4096, 2048, 1024)
_FOR_SPEED = 0.7  # of the free memory: the most that a larger budget may take, since the job does not need it

# (a microbatch, whether backward recomputes selectively, a share of the free memory) -> whether it fits
_Fits = Callable[[Load, bool, float], bool]
Amount = TypeVar("Amount", float, Floats)


def _is_given(candidate: Candidate) -> bool:
    return bool(candidate.options.micro_batch_size or candidate.options.micro_batch_tokens)


def _fullest(candidate: Candidate, budget: int) -> Load:
    """Return a worst-case microbatch: each count's maximum over a run's microbatches, scaled up to `budget` tokens."""
    loads = candidate.microbatches(budget).loads.copy()
    if not _is_given(candidate):
        loads[:, :ADDITIVE] *= np.maximum(1.0, budget / loads[:, :1])
    return Load(*loads.max(0))


def spare_bytes(free: Amount, total_bytes: float) -> Amount:
    """Return how much of a GPU's free memory a job may fill."""
    return free - (1 - USABLE - _CONTEXT) * total_bytes


def _fits_in(candidate: Candidate, free: Floats, total_bytes: float) -> _Fits:
    room = spare_bytes(free, total_bytes)

    def fits(load: Load, selective: bool, share: float) -> bool:
        needed = np.sum(rank_peaks(candidate, load, selective, trains=candidate.work.trains), axis=1)
        return bool((needed <= np.minimum(room, share * free)).all())

    return fits


def _selective(candidate: Candidate, fits: _Fits) -> bool:
    choice = candidate.options.selective_recompute if candidate.work.trains else "off"
    if choice != "auto":
        return choice == "on"
    return not fits(_fullest(candidate, BUDGETS[-1]), False, 1.0)


def _budget(candidate: Candidate, fits: _Fits, selective: bool) -> int:
    """Return the most tokens per microbatch that fit in memory, or else the fewest, which the dry run then tests."""
    if _is_given(candidate):
        return candidate.work.job.hardware.micro_batch_tokens
    for budget in BUDGETS[:-1]:
        progress.tick()
        if fits(_fullest(candidate, budget), selective, _FOR_SPEED):
            return budget
    return BUDGETS[-1]


def expected_sizing(candidate: Candidate, total_bytes: float, taken: float = 0) -> Sizing:
    """Predict the microbatch size and selective recomputation that a run will choose on GPUs with this much memory.

    Another model holds `taken` bytes of each.
    """
    fits = _fits_in(candidate, (1 - _CONTEXT) * total_bytes - taken - held_bytes(candidate), total_bytes)
    selective = _selective(candidate, fits)
    return Sizing(_budget(candidate, fits, selective), selective)


def choose_sizing(work: Workload, groups: Groups) -> Sizing:
    """Choose the tokens per microbatch and selective recomputation by free memory. All ranks get the same result."""
    job = work.job
    if job.sizing:
        return job.sizing
    hardware = job.hardware
    if not hardware.has_own_memory:
        return Sizing(hardware.micro_batch_tokens, work.trains and job.options.selective_recompute == "on")
    candidate = Candidate.as_given(work)
    hardware.barrier()  # ranks that share a GPU have all allocated by then
    free = np.full(work.model.layout.pp, np.inf)  # each rank answers for itself
    free[groups.pp.rank()] = hardware.free_bytes(groups.device)
    fits = _fits_in(candidate, free, hardware.total_bytes(groups.device))
    selective = not groups.holds_everywhere(not _selective(candidate, fits))
    budget = int(groups.least(_budget(candidate, fits, selective)))
    if selective and job.options.selective_recompute == "auto":
        progress.say("To fit in memory, backward computes the outputs of norms and activations again")
    if not _is_given(candidate):
        progress.say(f"Microbatches hold up to {budget:,} tokens; --micro-batch-tokens sets another size")
    return Sizing(budget, selective)


class Heaviest(NamedTuple):
    """`Heaviest` identifies the microbatch of a run that needs the most memory, by its samples, step and replica."""

    indices: Ints  # of its samples in the dataset
    step: int
    replica: int
    bytes: float  # on the fullest rank


def fullest_bytes(candidate: Candidate, load: Load, sizing: Sizing) -> float:
    """Return the peak memory in bytes of the fullest rank, if every microbatch has the size of `load`."""
    peaks = rank_peaks(candidate, load, sizing.selective_recompute, trains=candidate.work.trains)
    return float((held_bytes(candidate) + np.sum(peaks, axis=1)).max())


def heaviest_microbatch(candidate: Candidate, sizing: Sizing) -> Heaviest:
    """Find the microbatch that needs the most memory, counting tokens, targets, copied prefix keys and media."""
    microbatches = candidate.microbatches(sizing.tokens)
    sizes = {place: fullest_bytes(candidate, load, sizing) for place, load in microbatches.heavy().items()}
    place = max(sizes, key=sizes.__getitem__)
    step = candidate.work.steps[microbatches.step[place]].number
    return Heaviest(microbatches.indices[place], step, int(microbatches.replica[place]), sizes[place])
