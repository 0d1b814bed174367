"""How far a GPU has come. The host queues work ahead of it, so a stall is where the GPU stands, not the host."""

from collections import deque
from typing import NamedTuple

import torch


class Position(NamedTuple):
    phase: str
    step: int | None
    microbatch: int | None


class GpuQueue:
    """The training thread adds marks, and the watchdog's thread reads them. Neither waits for the GPU."""

    def __init__(self, device: torch.device, start: Position) -> None:
        self.device = device
        self.reached = start
        self.passed = 0  # marks that the GPU has passed, which count as progress
        self._marks: deque[tuple[torch.cuda.Event, Position]] = deque()

    def mark(self, position: Position) -> None:
        event = torch.cuda.Event()
        event.record()
        self._marks.append((event, position))

    def behind_at(self) -> Position | None:
        """Where the GPU stands, or None if it has passed every mark."""
        try:
            torch.cuda.set_device(self.device)  # or this thread would open GPU 0
            while self._marks and self._marks[0][0].query():
                self.reached = self._marks.popleft()[1]
                self.passed += 1
        except RuntimeError:  # a CUDA error, which the training thread will meet and report
            return None
        return self.reached if self._marks else None
