"""Show messages and progress on standard error. Messages also go to `logger`, from which a run keeps its log."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from megatron_ext.util.terminal import ErrorStream
from megatron_ext.util.text import printable


class _Logger(logging.Logger):
    """This logger has no parent and is always on, so the calling program's settings cannot empty a run's log."""

    def isEnabledFor(self, level: int) -> bool:
        return self.hasHandlers()


logger = _Logger("megatron_ext")
_stream: Any = ErrorStream()
console = Console(file=_stream, highlight=False, markup=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LOG_LINES = 10.0
_said: set[str] | None = None  # within `without_repeats`
_ticks = 0
timeout = inf  # the seconds that may pass without a tick; a rank's watchdog sets it


def tick() -> None:
    """Note that work advanced. Long loops call this so that the watchdog does not take them for a stall."""
    global _ticks
    _ticks += 1


def ticks() -> int:
    return _ticks


@contextmanager
def without_repeats() -> Iterator[None]:
    """Show each message only once within the block, so that work which is retried does not repeat itself."""
    global _said
    outer = _said
    _said = set() if outer is None else outer
    try:
        yield
    finally:
        _said = outer


def _show(message: str, level: int, printed: str, style: str | None) -> None:
    if _said is not None:
        if printed in _said:
            return
        _said.add(printed)
    console.print(printable(printed), style=style)
    if not console.quiet:
        logger.log(level, message)


def say(message: str, style: str | None = None) -> None:
    _show(message, logging.INFO, message, style)


def warn(message: str) -> None:
    _show(message, logging.WARNING, f"warning: {message}", "yellow")


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Say what a block waits for, if the wait lasts. Waiting is no progress, so it counts against the timeout."""
    timer = threading.Timer(_SECONDS_BETWEEN_LOG_LINES, say, [f"Waiting for {what}"])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def track(description: str, total: int | None = None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(amount)`, and show progress as a bar on a terminal, or elsewhere as a line every few seconds."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    hidden = console.quiet or not console.is_terminal
    last_line = time.monotonic()
    with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task(printable(description), total=total, completed=done)

        def advance(amount: int) -> None:
            nonlocal done, last_line
            tick()
            done += amount
            bar.update(task, completed=done)
            if hidden and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
                last_line = time.monotonic()
                say(f"{description}: {done:,}" + (f" of {total:,}" if total else ""))

        yield advance
