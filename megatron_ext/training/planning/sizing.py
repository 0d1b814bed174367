"""Sizes microbatches from the memory that is free once weights, gradients and optimizer state are in place.

Small microbatches leave a GPU waiting for the host's launches, above all with a small model.
"""

from megatron_ext.parallel.groups import Groups
from megatron_ext.training.job import Job, Sizing
from megatron_ext.training.planning.memory import rank_memories
from megatron_ext.training.planning.workload import Load, Workload
from megatron_ext.util import progress

# Few and far apart, so that a resumed run finds the same one. Beyond the largest, there is nothing left to gain.
BUDGETS = (32768, 16384, 8192, 4096, 2048, 1024)
_USABLE = 0.7  # of the free memory; the rest is for NCCL's buffers, workspaces and the estimate's error


def _fullest(work: Workload, job: Job) -> Load:
    """Each size is that of the sampled microbatch where it is largest, once that is filled to the budget."""
    loads = []
    for indices in (own for step in work.shares(job.layout) for share in step for own in share):
        load = work.load(indices)
        fill = max(1.0, work.default_tokens / int(work.dataset.lengths(indices).sum()))
        rows = {tower: int(count * fill) for tower, count in load.rows.items()}
        loads.append(Load(int(load.tokens * fill), int(load.targets * fill), load.longest_answers, rows))
    return Load(
        max(load.tokens for load in loads),
        max(load.targets for load in loads),
        max(load.longest_answers for load in loads),
        {tower: max(load.rows[tower] for load in loads) for tower in loads[0].rows},
    )


def largest_budget(job: Job, pp_rank: int, free_bytes: float) -> int:
    """The least of `BUDGETS` if none fits: the rehearsal then shows whether the estimate was too careful."""
    work = Workload.of(job, BUDGETS[0])
    for budget in BUDGETS:
        progress.tick()
        work = work.varied(job.options, budget)
        memory = rank_memories(work, job.layout, job.stage_layers, _fullest(work, job))[pp_rank]
        if memory.activations + memory.head <= _USABLE * free_bytes:
            break
    return budget


def choose_sizing(job: Job, groups: Groups, *, trains: bool) -> Sizing:
    """Return the default budget of a microbatch and what backward recomputes, the same on every rank."""
    if job.sizing:
        return job.sizing
    hardware = job.hardware
    selective = trains and job.options.selective_recompute == "on"
    if job.options.micro_batch_size or job.options.micro_batch_tokens or not hardware.has_own_memory:
        return Sizing(hardware.micro_batch_tokens, selective)
    hardware.barrier()  # ranks that share a GPU have all allocated by then
    budget = int(groups.least(largest_budget(job, groups.pp.rank(), hardware.free_bytes(groups.device))))
    progress.say(f"Microbatches hold up to {budget:,} tokens; --micro-batch-tokens sets another size")
    return Sizing(budget, selective)
