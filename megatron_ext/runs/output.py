"""Lock a run's output folder, check that it may be used, and keep it tidy."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Literal

from megatron_ext.hub.models import TRAINING_STATE, iteration_folders, iteration_name
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import TEMPORARY_PATTERN, check_writable, remove, temporary_path
from megatron_ext.util.locks import try_lock
from megatron_ext.util.run_files import EARLIER_MODEL, REPLACED, RESULTS, RUN_RECORD

_LOCK_POLL_SECONDS = 0.1
_EXIT_SECONDS = 3.0  # a run that was just killed takes a moment to go


@dataclass(frozen=True)
class Output:
    """An output is a run's folder. It names the run's files, holds its lock, and removes what is stale."""

    folder: Path

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / iteration_name(step)

    def saved_steps(self) -> list[int]:
        return list(iteration_folders(self.checkpoints))

    def is_locked(self) -> bool:
        """Return True if a run holds the folder's lock. Probing cannot lock out a starting run, which retries."""
        try:
            with (self.folder / ".lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:  # the file may be missing, or its file system may have no locks
            return isinstance(error, BlockingIOError)
        return False

    def _lock(self, timeout: float) -> int:
        """Take the folder's lock, waiting for a run that is still saving, as a requeued job's predecessor may be."""
        deadline = _EXIT_SECONDS
        announced = False
        for waited in count(step=_LOCK_POLL_SECONDS):
            descriptor = try_lock(self.folder / ".lock")
            if descriptor is not None:
                return descriptor
            if any(self.checkpoints.glob(TEMPORARY_PATTERN)):
                deadline = min(waited + _EXIT_SECONDS, timeout)
                if not announced:
                    announced = True
                    progress.say(f"Waiting for another run, which is saving in {self.folder}")
            if waited > deadline:
                break
            time.sleep(_LOCK_POLL_SECONDS)
        raise InputError(f"another run is writing to {self.folder}; wait for it, or choose another --output")

    @contextmanager
    def locked(self, timeout: float) -> Iterator[None]:
        """Hold the folder's lock, before which nothing in it is trusted. A run that never began leaves no folder."""
        check_writable(self.folder, f"--output {self.folder}")
        made = list(takewhile(lambda path: not path.exists(), (self.folder, *self.folder.parents)))
        try:
            descriptor = self._lock(timeout)
        except OSError as error:
            raise InputError(f"cannot write --output {self.folder}: {error.strerror}") from None
        try:
            yield
        finally:
            if not (self.folder / RUN_RECORD).exists():
                with suppress(OSError):
                    (self.folder / ".lock").unlink()
                    for folder in made:
                        folder.rmdir()
            os.close(descriptor)

    def holds_a_run(self) -> bool:
        return (self.folder / RUN_RECORD).exists() or any(self.folder.glob(f"checkpoints/*/{TRAINING_STATE}"))

    def check(self, may_hold_a_run: bool, advice: str = "add --resume to continue it") -> None:
        """Refuse a folder that cannot be written, or whose content a new run would replace."""
        check_writable(self.folder, f"--output {self.folder}")
        found = [self.folder / name for name in RESULTS if (self.folder / name).exists()]
        if found and not self.holds_a_run():
            raise InputError(
                f"{self.folder} holds {found[0].name}, which a run would replace; choose another --output"
            )
        if not may_hold_a_run and any(path.is_dir() or path.stat().st_size for path in found):
            raise InputError(f"{self.folder} already holds a run; {advice}, or choose another --output")

    def clear_leftovers(self) -> None:
        """Delete the temporary files of a run that was killed. A folder that was being replaced gets its name back."""
        for replaced in self.folder.glob(".*.replaced"):
            original = replaced.with_name(replaced.name[1:].removesuffix(".replaced"))
            if not original.exists():
                replaced.rename(original)
        for folder in (self.folder, self.checkpoints, self.folder / "reference"):
            for leftover in [*folder.glob(TEMPORARY_PATTERN), *folder.glob(".*.replaced")]:
                remove(leftover)

    def overwritten(self) -> list[Path]:
        """Return the paths that `--overwrite` deletes. Reference scores stay, since they are keyed by content."""
        found = [self.folder / name for name in REPLACED] + list(self.folder.glob(f"{EARLIER_MODEL}*"))
        return [path for path in found if path.exists()]

    def delete_run(self) -> None:
        if paths := self.overwritten():
            progress.say(f"Deleting the earlier run in {self.folder} (--overwrite)")
        for path in paths:
            remove(path.rename(temporary_path(path)))  # never half of it under its name

    def set_aside_later_than(self, step: int, label: Literal["damaged", "superseded"]) -> None:
        """Rename the checkpoints after `step`, so that the user keeps them and `--resume` does not find them."""
        for later in [self.checkpoint(number) for number in self.saved_steps() if number > step]:
            kept = later.rename(later.with_name(f"{label}-{time.time_ns()}-{later.name}"))
            progress.warn(f"going back to step {step}; the {label} checkpoint is now {kept}")

    def retire_results(self, next_step: int, *, will_write_model: bool) -> None:
        """Clear away the results of a run that is being extended, so that they do not look like its final ones."""
        if not will_write_model and (self.folder / "model").exists():
            kept = self.folder / f"{EARLIER_MODEL}{next_step}"
            while kept.exists():
                kept = kept.with_name(f"{kept.name}-again")
            (self.folder / "model").rename(kept)
            progress.warn(f"--no-merge-lora writes no new model, so the earlier one is now {kept}")

    def prune(self, steps: list[int]) -> None:
        """Delete these steps' checkpoints. Each is renamed first, so that half of one is never under its name."""
        for old in filter(Path.exists, map(self.checkpoint, steps)):  # the user may have moved one away
            remove(old.rename(old.with_name(f".{old.name}.replaced")))
