"""Make a rank's process groups, with NCCL on CUDA and gloo on a CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_ext.parallel import mcore, status
from megatron_ext.parallel.hardware import Hardware
from megatron_ext.parallel.launch.ranks import Rank
from megatron_ext.parallel.layout import Layout
from megatron_ext.util import progress
from megatron_ext.util.files import JsonObject
from megatron_ext.util.machine import core_count
from megatron_ext.util.vector_math import settle_vector_math

_NEVER = timedelta(days=7)  # the watchdog ends a stalled job; a collective's own timeout would only say less


@dataclass(frozen=True)
class Groups:
    """The groups give a rank's place in the job: its device, and each process group that it belongs to."""

    layout: Layout
    hardware: Hardware
    device: torch.device
    collection: mcore.ProcessGroupCollection
    tp: dist.ProcessGroup
    pp: dist.ProcessGroup
    dp: dist.ProcessGroup
    cp: dist.ProcessGroup
    ep: dist.ProcessGroup
    tp_cp: dist.ProcessGroup  # the ranks that run one microbatch through one stage
    dp_cp: dist.ProcessGroup
    expt_dp: dist.ProcessGroup

    @property
    def token_shards(self) -> dist.ProcessGroup:
        """Return the group whose ranks hold consecutive runs of a microbatch's tokens between layers."""
        return self.tp_cp if self.layout.sequence_parallel else self.cp

    def least(self, value: float) -> float:
        """Return the minimum of `value` over all ranks. Every rank must call this."""
        found = torch.tensor([value], dtype=torch.float64, device=self.device)
        dist.all_reduce(found, dist.ReduceOp.MIN)
        status.mark()
        return found.item()

    def holds_everywhere(self, fact: bool) -> bool:
        """Return whether `fact` is true on all ranks. Every rank must call this."""
        return bool(self.least(fact))


def _make_groups(layout: Layout, hardware: Hardware, device: torch.device) -> Groups:
    mcore.parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.virtual_stages if layout.virtual_stages > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=1,  # an expert is narrow, so it stays whole
        distributed_timeout_minutes=_NEVER // timedelta(minutes=1),
        create_gloo_process_groups=False,  # unused, and they can fail on a cluster where NCCL works
    )
    # The block forks the generator's state, but never draws. This tracker's fork does nothing, so a graph can hold it.
    mcore.tensor_parallel.model_parallel_cuda_manual_seed(0, inference_rng_tracker=True)
    collection = mcore.ProcessGroupCollection.use_mpu_process_groups()
    names = ("tp", "pp", "dp", "cp", "ep", "tp_cp", "dp_cp", "expt_dp")
    groups = Groups(
        layout, hardware, device, collection, **{name: getattr(collection, name) for name in names}
    )
    for group in (None, groups.pp):  # NCCL needs a collective on a group before sends between some members
        dist.all_reduce(torch.zeros(1, device=device), group=group)
    return groups


def start_groups(
    store: dist.Store, rank: int, layout: Layout, hardware: Hardware, threads: int | None
) -> Groups:
    """Set this process up as one rank, and make its process groups."""
    settle_vector_math()
    device = hardware.device(int(os.environ["LOCAL_RANK"]))
    backend = hardware.start(device)
    torch.set_num_threads(threads or max(1, core_count() // int(os.environ["LOCAL_WORLD_SIZE"])))
    dist.init_process_group(backend, store=store, rank=rank, world_size=layout.ranks, timeout=_NEVER)
    return _make_groups(layout, hardware, device)


@contextmanager
def regrouped(groups: Groups, layout: Layout) -> Iterator[Groups]:
    """Yield groups of the same ranks in another layout, and free them afterwards. `groups` must wait until then."""
    place = status.current.place
    status.current.place = layout.place(dist.get_rank())
    status.enter("making process groups")
    with mcore.parallel_state_set_aside():
        yield _make_groups(layout, groups.hardware, groups.device)
        status.enter("freeing process groups")
        groups.hardware.barrier()
    status.current.place = place


@contextmanager
def joined_groups(
    rank: Rank, layout: Layout, hardware: Hardware, identity: JsonObject, threads: int | None = None
) -> Iterator[Groups]:
    """Yield this rank's groups, once all ranks have the same `identity`, so that none waits on another job's rank.

    After an exception the groups stay up: taking them down would make the peers fail as well, and hide it.
    """
    status.current.place = layout.place(rank.number)
    rank.heartbeats.record_place(rank.number, status.current.place)
    status.enter("start-up")
    with progress.waiting_for("the other ranks to start and to prepare their data"):
        rank.heartbeats.agree(rank.number, identity)
    try:
        yield start_groups(rank.store, rank.number, layout, hardware, threads)
    except status.AgreedStop:
        hardware.barrier()
        raise
    hardware.barrier()
    mcore.parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
