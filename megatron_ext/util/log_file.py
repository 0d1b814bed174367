"""A copy of what a command says, with the time of day. It never fails: what the disk refuses is offered again."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from megatron_ext.util.text import printable

_INDENT = "    "  # of a message's later lines, so that none of them can pass for an entry
_ENTRY = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[+-]\d\d:\d\d) (.*)")


class Entry(NamedTuple):
    time: str
    message: str

    def encode(self) -> bytes:
        message = printable(self.message).replace("\n", "\n" + _INDENT)
        return f"{self.time} {message}\n".encode()


def time_of_day(seconds: float | None = None) -> str:
    """Local, with its offset from UTC. The default is now."""
    moment = datetime.now() if seconds is None else datetime.fromtimestamp(seconds)
    return moment.astimezone().isoformat(" ", "seconds")


def _is_standard_error(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return os.path.samestat(os.fstat(sys.stderr.fileno()), path.stat())
    return False


class LogFile:
    """Keeps entries in memory until it has a path. Several processes may append to one file."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.began = time_of_day()
        self._pending = deque[bytes]()  # threads share it without a lock

    def add(self, message: str) -> None:
        self._pending.append(Entry(time_of_day(), message).encode())
        self._flush()

    def open(self, path: Path, heading: str) -> None:
        """`heading` goes before all that was said so far."""
        self._pending.appendleft(Entry(self.began, heading).encode())
        with suppress(OSError), path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # a full disk ended an earlier writer's last line
                self._pending.appendleft(b"\n")
        self.path = path
        self._flush()

    def _flush(self) -> None:
        if self.path is None:
            return
        if _is_standard_error(self.path):  # `2> train.log` has it all already
            self._pending.clear()
            return
        with suppress(OSError, IndexError), self.path.open("ab", buffering=0) as file:
            while self._pending:
                data = self._pending.popleft()
                try:
                    data = data[file.write(data) :]
                finally:
                    if data:
                        self._pending.appendleft(data)


_current: LogFile | None = None


def note(message: str) -> None:
    """Logs without printing, if this process keeps a log."""
    if _current:
        _current.add(message)


@contextmanager
def collecting() -> Iterator[LogFile]:
    """Keeps what is said in the block. An inner block shares the outer one's log."""
    global _current
    outer = _current
    _current = outer or LogFile()
    try:
        yield _current
    finally:
        _current = outer


def join(path: Path) -> None:
    """Lets a rank write to the log that the job's first process has opened."""
    global _current
    if _current is None or _current.path != path:
        _current = LogFile(path)


def read_entries(path: Path) -> Iterator[Entry]:
    """Passes over lines that something else wrote."""
    entry = None
    with suppress(OSError), path.open(encoding="utf-8", errors="replace", newline="\n") as file:
        for line in (line.removesuffix("\n") for line in file):
            if entry and line.startswith(_INDENT):
                entry = Entry(entry.time, f"{entry.message}\n{line.removeprefix(_INDENT)}")
                continue
            if entry:
                yield entry
            match = _ENTRY.fullmatch(line)
            entry = Entry(match[1], match[2]) if match else None
    if entry:
        yield entry
