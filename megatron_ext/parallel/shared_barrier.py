"""A barrier on POSIX semaphores in shared memory. gloo's takes a millisecond and lets the core fall asleep.

It does not notice a peer's death. The watchdog does, as it must for NCCL.
"""

import ctypes
import os
import time

from torch import Tensor

BYTES = 64  # room for a semaphore
_SPIN_SECONDS = 0.02
_libc = ctypes.CDLL(None)


def prepare(memory: Tensor) -> None:
    """Its owner must call this before any rank uses the memory."""
    _libc.sem_init(ctypes.c_void_p(memory.data_ptr()), 1, 0)  # shared between processes, at zero


class SharedBarrier:
    """`memories` has an entry for each rank. Another barrier must lie between two uses of this one."""

    def __init__(self, memories: list[Tensor], rank: int) -> None:
        self.memories = memories  # keeps them mapped
        self.peers = [ctypes.c_void_p(memory.data_ptr()) for memory in memories]
        self.own = self.peers.pop(rank)

    def __call__(self) -> None:
        for peer in self.peers:
            _libc.sem_post(peer)
        patience = time.monotonic() + _SPIN_SECONDS
        for _ in self.peers:
            # Both return -1 without the semaphore: one if it is not there yet, the other after a signal.
            while (_libc.sem_trywait if time.monotonic() < patience else _libc.sem_wait)(self.own):
                os.sched_yield()
