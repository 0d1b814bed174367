"""Where this rank is in its work. The loop writes it; the watchdog reads it."""

from dataclasses import dataclass

from megatron_ext import progress
from megatron_ext.errors import RunError


class AgreedStop(RunError):
    """Raised by all ranks at the same point, so no rank is at fault and each may finish its files first."""


@dataclass
class Status:
    place: str = ""
    phase: str = "starting"
    step: int | None = None
    microbatch: int | None = None
    stop_requested: bool = False  # by SIGTERM


current = Status()


def enter(phase: str, microbatch: int | None = None) -> None:
    current.phase, current.microbatch = phase, microbatch
    progress.tick()
