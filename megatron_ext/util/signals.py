"""Handle the signals that ask a run to stop: from a person, a closed terminal, torchrun or a scheduler."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from megatron_ext.util.errors import Interrupted

_REQUESTS = (signal.SIGTERM, signal.SIGINT)
# Slurm, LSF and Grid Engine warn of a time limit with the last three.
_NOTICES = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
STOP_SIGNALS = _REQUESTS + _NOTICES


class _Stopped(BaseException):
    """A signal unwinds work with this. It is no `Exception`, which a data reader would take for a bad row."""


def _handle(handler: Callable[[signal.Signals], None], number: int, _: object) -> None:
    handler(signal.Signals(number))


def _is_free(action: object) -> bool:
    return action == signal.SIG_DFL or getattr(action, "func", None) is _handle


@contextmanager
def handling_stops(handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Call `handler` on each stop signal in the block, except one that `nohup` or the calling program has taken.

    SIGTERM and SIGINT are always handled.
    """
    numbers = [*_REQUESTS, *(number for number in _NOTICES if _is_free(signal.getsignal(number)))]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, partial(_handle, handler)) for number in numbers}
    try:
        yield
    finally:
        for number, action in previous.items():
            signal.signal(number, action)


@contextmanager
def stopping_at_once(moment: str) -> Iterator[None]:
    """Let a signal unwind a block that has nothing to save, so that its temporary files and locks are removed."""
    stopped = False

    def stop(number: signal.Signals) -> None:
        nonlocal stopped
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        if not stopped:  # `timeout` signals both its child and the group
            stopped = True
            raise _Stopped

    try:
        with handling_stops(stop):
            yield
    except _Stopped:
        raise Interrupted(f"stopped by a signal {moment}") from None


@contextmanager
def noting_ctrl_c() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C sets within the block, in place of raising `KeyboardInterrupt`."""
    pressed = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return
    previous = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def held_back() -> Iterator[None]:
    """Block the stop signals. A process started in the block keeps them pending until it calls `release`."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def hold() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def release() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
