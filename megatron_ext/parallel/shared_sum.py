"""An all-reduce through shared memory, for CPU ranks on one machine. gloo sends it through TCP sockets."""

import mmap
import os
import secrets
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.parallel import shared_barrier

_SMALLEST_BYTES = 1 << 17  # smaller sums have little to gain, and stay with gloo
_PIECE_BYTES = 1 << 22


def _map(process: int, descriptor: int, token: int) -> Tensor | None:
    """A rank's buffer as [2, barrier + piece] bytes, or None if that rank is on another machine or out of reach."""
    path = f"/proc/{process}/fd/{descriptor}"
    try:
        if not os.readlink(path).startswith(f"/memfd:{token} "):
            return None
        with open(path, "r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8).view(2, -1)
    except OSError:
        return None


class _SharedSum:
    def __init__(self, group: dist.ProcessGroup, buffers: list[Tensor]) -> None:
        self.rank = group.rank()
        self.half = 0
        self.pieces = [[buffer[half, shared_barrier.BYTES :] for buffer in buffers] for half in range(2)]
        self.barriers = [
            shared_barrier.SharedBarrier([buffer[half] for buffer in buffers], self.rank) for half in range(2)
        ]

    def __call__(self, tensor: Tensor) -> None:
        for piece in tensor.data.view(-1).split(_PIECE_BYTES // tensor.element_size()):
            # Halves alternate, so a barrier lies between a peer's reading of one and our next writing to it.
            self.half = 1 - self.half
            terms = [term[: piece.nbytes].view(piece.dtype) for term in self.pieces[self.half]]
            terms[self.rank].copy_(piece)
            self.barriers[self.half]()
            torch.add(terms[0], terms[1], out=piece)  # in rank order, so that all ranks round alike
            for term in terms[2:]:
                piece += term


@cache
def _connect(group: dist.ProcessGroup) -> _SharedSum | None:
    """The buffers have no name in any file system, so a killed job leaves nothing behind."""
    token = secrets.randbits(63)
    descriptor = -1
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create(str(token))
        os.ftruncate(descriptor, 2 * (shared_barrier.BYTES + _PIECE_BYTES))
    addresses = torch.empty(group.size(), 3, dtype=torch.int64)
    dist.all_gather(list(addresses), torch.tensor([os.getpid(), descriptor, token]), group)
    buffers = [buffer for address in addresses.tolist() if (buffer := _map(*address)) is not None]
    if len(buffers) == group.size():
        for half in buffers[group.rank()]:
            shared_barrier.prepare(half)
    reached = torch.tensor(len(buffers))
    dist.all_reduce(reached, dist.ReduceOp.MIN, group)
    return _SharedSum(group, buffers) if reached == group.size() else None


def all_reduce(tensor: Tensor, group: dist.ProcessGroup, **options: Any) -> Any:
    """As torch's."""
    if options or tensor.nbytes < _SMALLEST_BYTES or group.size() == 1 or not (shared := _connect(group)):
        return dist.all_reduce(tensor, group=group, **options)
    return shared(tensor)
