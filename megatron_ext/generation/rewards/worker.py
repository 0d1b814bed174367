"""Run calls in a process of their own, so that one that hangs or crashes can be ended and named.

That process makes each call on its main thread, where signal-based timeouts work. It has a process group of its own,
which is killed with all that the calls have started, even if the rank itself is killed.
"""

import faulthandler
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

from megatron_ext.parallel.launch.environment import launchers_imports
from megatron_ext.util import progress, signals
from megatron_ext.util.errors import InputError, RunError

Result = TypeVar("Result")
_POLL_SECONDS = 0.1
_LONGEST_POLL = 1.0  # seconds; after a longer one, the whole job was suspended
_EXIT_SECONDS = 2.0  # for a user's files to be flushed and exit handlers to run
_STANDARD_ERROR = 2
_FRAME = re.compile(r'File "(.*)", line (\d+) in ')
_SERVE = f"from {__name__} import serve; serve()"
# The guard's input ends when its parent does. It is a process, since a thread cannot run while C code holds the GIL.
_GUARD = f"trap '' {' '.join(str(int(number)) for number in signals.STOP_SIGNALS)}; read _; kill -9 0"


class CallFailed(RunError):
    """This error says that a call raised an exception, or that it never returned."""


class NoReply(CallFailed):
    """This error says that a call took too long or ended its process. `frames` has its stack, innermost first."""

    def __init__(self, what: str, frames: list[tuple[str, str]], *, timed_out: bool) -> None:
        super().__init__(what)
        self.frames = frames  # each is a file and a line
        self.timed_out = timed_out


def _ignore_stops() -> None:
    """Outlive a signal that a scheduler sends to every process, so that the rank can finish its work and save.

    Processes that a call starts take those signals as usual.
    """

    def restore() -> None:
        for number in signals.STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for number in signals.STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=restore)
    signals.release()


def serve() -> None:
    """Make the calls that the parent sends, until it closes the connection."""
    channel, stacks = map(int, sys.argv[1:])
    del sys.argv[1:]  # a user's file may parse its arguments
    connection = Connection(channel)
    _ignore_stops()
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGQUIT, stacks, all_threads=True)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            reply: tuple[object, str | None] = function(*arguments), None
        except (InputError, RunError) as error:
            reply = None, str(error)
        except BaseException as error:  # such as KeyboardInterrupt, or asyncio's CancelledError
            reply = None, f"{type(error).__name__}: {error}"
        connection.send(reply)


def _ending(status: int) -> str:
    if status >= 0:
        return f"ended its process, with exit status {status}"
    return f"ended its process, with signal {-status} ({signal.strsignal(-status)})"


class Worker:
    """A worker is a process that makes one call at a time. After a `NoReply` it is closed."""

    def __init__(self) -> None:
        self.is_open = True
        self._connection, theirs = Pipe()
        with ExitStack() as stack, theirs, launchers_imports(), signals.held_back():
            self._stacks = stack.enter_context(tempfile.TemporaryFile())
            self._guard = stack.enter_context(
                subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
            )
            files = theirs.fileno(), self._stacks.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _SERVE, *map(str, files)],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,  # standard output is for a command's result
                pass_fds=files,
                process_group=self._guard.pid,
            )
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, seconds: float = _EXIT_SECONDS) -> None:
        """Give the process some seconds to exit, and then kill it and all that it started."""
        if not self.is_open:
            return
        self.is_open = False
        self._connection.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
        finally:
            with suppress(OSError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._process.kill()  # it may have left the group
            self._process.wait()
            self._resources.close()

    def _abandon(self, seconds: float) -> NoReply:
        """End a process that gave no reply, and return the error that says what it did, and where."""
        timed_out = self._process.poll() is None
        if timed_out:
            self._process.send_signal(signal.SIGQUIT)
            time.sleep(_POLL_SECONDS)
        what = f"did not return within {seconds:g} s" if timed_out else _ending(self._process.returncode)
        self._stacks.seek(0)
        frames = _FRAME.findall(self._stacks.read().decode(errors="replace"))
        self.close(0)
        return NoReply(what, frames, timed_out=timed_out)

    def _has_reply(self, seconds: float) -> bool:
        """Wait for a reply. The wait has its own limit, so the watchdog is told that it is progress."""
        waited = 0.0
        while waited < seconds and self._process.poll() is None:
            began = time.monotonic()
            if self._connection.poll(_POLL_SECONDS):
                return True
            waited += min(time.monotonic() - began, _LONGEST_POLL)
            progress.tick()
        return False

    def call(self, function: Callable[..., Result], *arguments: object, seconds: float) -> Result:
        """Return what a function of this package returns in the worker's process, or raise `CallFailed`."""
        reply: Any = None
        try:
            self._connection.send((function, arguments))
            if self._has_reply(seconds):
                reply = self._connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):  # its files close just before it ends
                self._process.wait(_EXIT_SECONDS)
        if reply is None:
            raise self._abandon(seconds)
        result, error = reply
        if error is not None:
            raise CallFailed(error)
        return result
