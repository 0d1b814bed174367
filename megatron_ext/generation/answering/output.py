"""Guard the output of `generate`, and keep the hidden folder beside it from which a stopped run goes on.

Answers are stored as soon as they are drawn, and again with their rewards, so a reward that fails loses none. With
`--keep all`, the last of those two files is the output itself.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megatron_ext.data.prompts.rows import Prompts
from megatron_ext.generation.answering.lines import AnswerLines, without_rewards
from megatron_ext.generation.answering.record import START_AGAIN, Record
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import TEMPORARY_PATTERN, check_writable, remove
from megatron_ext.util.locks import try_lock

_EXIT_SECONDS = 3.0  # a run that was just killed takes a moment to go
_LOCK_POLL_SECONDS = 0.1
_DRAWN = "drawn.jsonl"
_REWARDED = "rewarded.jsonl"


class Start(NamedTuple):
    """A `Start` says how far an earlier attempt came."""

    drawn: int = 0  # prompts that have their answers
    rewarded: int = 0
    is_finished: bool = False


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


@dataclass(frozen=True)
class AnswersOutput:
    """An `AnswersOutput` is the file that `generate` writes, with its lock, its record and its unfinished work."""

    path: Path

    @property
    def folder(self) -> Path:
        return self.path.with_name(f".{self.path.name}.generate")

    @property
    def record_path(self) -> Path:
        return self.folder / "record.json"

    def drawn(self, record: Record) -> AnswerLines:
        return AnswerLines(self.folder / _DRAWN if record.has_rewards else self.path)

    def rewarded(self, record: Record) -> AnswerLines:
        """Return the file that gets every answer with any reward."""
        return AnswerLines(self.path if record.keeps_all else self.folder / _REWARDED)

    def _lock(self) -> int:
        deadline = time.monotonic() + _EXIT_SECONDS
        while (descriptor := try_lock(self.folder / "lock")) is None:
            if time.monotonic() > deadline:
                raise InputError(
                    f"another run is writing {self.path}", "wait for it, or choose another --output"
                )
            time.sleep(_LOCK_POLL_SECONDS)
        return descriptor

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs from this output. A run that never began leaves no hidden folder."""
        try:
            if self.path.exists() and not self.path.is_file():
                raise InputError(
                    f"--output {self.path} is not a regular file", "name a file, such as answers.jsonl"
                )
            check_writable(self.folder, f"--output {self.path}")
            descriptor = self._lock()
        except OSError as error:
            raise InputError(f"cannot write --output {self.path}: {error.strerror}") from None
        try:
            yield
        finally:
            with suppress(OSError):
                (self.folder / "lock").unlink()
                self.folder.rmdir()
            os.close(descriptor)

    def _holds_answers(self) -> bool:
        return any(map(_has_content, (self.path, self.folder / _DRAWN)))

    def check(self, *, resume: bool, overwrite: bool) -> None:
        """Refuse an output that this run would replace."""
        if overwrite or not self._holds_answers():
            return
        if not self.record_path.exists():
            cause = f", and --resume finds no {self.record_path} that says how it was begun" if resume else ""
            raise InputError(
                f"{self.path} already exists{cause}", "add --overwrite, or choose another --output"
            )
        is_finished = Record.read(self.record_path).summary is not None
        if resume:
            return
        if is_finished:
            raise InputError(f"{self.path} already exists", "add --overwrite, or choose another --output")
        raise InputError(
            f"{self.path} was begun, and is unfinished", f"add --resume to continue it, or {START_AGAIN}"
        )

    def clear_work(self) -> None:
        for path in (self.folder / _DRAWN, self.folder / _REWARDED, *self.folder.glob(TEMPORARY_PATTERN)):
            remove(path)

    def _recover(self, record: Record, prompts: Prompts) -> Start:
        """Mend the files that an attempt with this record left, and count their lines."""
        answers = record.drawing["--answers"]
        drawn = self.drawn(record)
        if not record.has_rewards:
            with suppress(FileNotFoundError):  # the answers of an attempt that had rewards
                (self.folder / _DRAWN).replace(self.path)
            return Start(drawn.recover(prompts, answers))
        count = drawn.recover(prompts, answers)
        rewarded = self.rewarded(record).recover(prompts, answers)
        if rewarded > count:  # as after a power cut, or when a finished file has lost its end
            drawn.append(map(without_rewards, self.rewarded(record).read(count)))
        return Start(max(count, rewarded), rewarded)

    def _resume(self, record: Record, prompts: Prompts) -> Start:
        earlier = Record.read(self.record_path)
        record.check_continues(earlier, self.path)
        if earlier.summary and self.path.exists():
            if self.path.stat().st_size == earlier.output_bytes:
                self.clear_work()
                return Start(len(prompts), len(prompts), is_finished=True)
            if not earlier.keeps_all:
                raise InputError(f"{self.path} was finished, and has been changed since", START_AGAIN)
        start = self._recover(earlier, prompts)
        if earlier.keeping["rewards"] == record.keeping["rewards"] and earlier.keeps_all == record.keeps_all:
            record.write(self.record_path)
            return start
        progress.say("The rewards or --keep have changed; the answers so far are kept, without their rewards")
        if earlier.has_rewards:
            remove(self.rewarded(earlier).path)
        else:
            self.path.replace(self.folder / _DRAWN)
        record.write(self.record_path)
        return self._recover(record, prompts)

    def begin(self, record: Record, prompts: Prompts, *, resume: bool) -> Start:
        """Take the output over, after `check`. Unless the run resumes, that deletes whatever it holds."""
        try:
            if resume and self._holds_answers():
                return self._resume(record, prompts)
            remove(self.path)
            self.clear_work()
            record.write(self.record_path)
        except OSError as error:
            raise InputError(f"cannot write {error.filename or self.path}: {error.strerror}") from None
        return Start()
