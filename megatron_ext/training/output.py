"""A run's output folder: whether it may be used, and where to resume from."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_ext import __version__, progress
from megatron_ext.checkpoint.torch_dist import TorchDist
from megatron_ext.errors import InputError
from megatron_ext.files import atomic, check_writable, read_json, remove, write_json
from megatron_ext.hub import TRAINING_STATE, iteration_folders, iteration_name
from megatron_ext.options import flag
from megatron_ext.training.job import Job

FORMAT = 1  # of checkpoints and run.json
_RESULTS = ("run.json", "metrics.jsonl", "checkpoints", "model", "adapter")
_COURSE = (
    "task",
    "seed",
    "shuffle",
    "global_batch_size",
    "loss",
    "label_smoothing",
    "simpo_margin",
    "sft_weight",
    "loss_average",
)


def course(job: Job) -> dict[str, Any]:
    """What a resumed run must share with the run it continues. Layout, length and rates may change."""
    settings = {flag(name): getattr(job.options, name) for name in _COURSE}
    settings |= {"--beta": job.options.effective_beta, "--dtype": job.dtype}
    settings |= {"what is frozen": job.frozen}
    lora = {f"LoRA {name}": value for name, value in asdict(job.lora).items()} if job.lora else {}
    fingerprints = {
        "--model (by content)": job.model_digest,
        "--data (by content)": job.data.train.fingerprint,
    }
    return json.loads(json.dumps(settings | {"LoRA": bool(lora)} | lora | fingerprints))


@dataclass(frozen=True)
class Output:
    folder: Path

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.folder / "checkpoints" / iteration_name(step)

    def saved_steps(self) -> list[int]:
        return list(iteration_folders(self.folder / "checkpoints"))

    def check(self, resume: bool) -> None:
        check_writable(self.folder, f"--output {self.folder}")
        found = [name for name in _RESULTS if (self.folder / name).exists()]
        if found and "run.json" not in found:
            raise InputError(
                f"{self.folder} holds {found[0]}, which a run would replace; choose another --output"
            )
        if not resume and any(
            path.is_dir() or path.stat().st_size for path in map(self.folder.joinpath, found[1:])
        ):
            raise InputError(
                f"{self.folder} already holds a run; add --resume to continue it, or choose another --output"
            )

    def resume_step(self, job: Job) -> int:
        """The step of the newest complete checkpoint, or 0. Refuses to continue a different run."""
        steps = self.saved_steps()
        for step in reversed(steps):
            try:
                state = read_json(self.checkpoint(step) / TRAINING_STATE)
                if state.get("format") == FORMAT:
                    TorchDist(self.checkpoint(step))
            except InputError as damage:
                if step == steps[0]:
                    raise InputError(f"{self.folder} has no complete checkpoint: {damage}") from None
                progress.warn(f"passing over a damaged checkpoint: {damage}")
                continue
            self._check_continues(job, step, state)
            return step
        if finished := [name for name in ("model", "adapter") if (self.folder / name).exists()]:
            raise InputError(
                f"{self.folder} holds a finished run with no checkpoint to resume; to train on, give "
                f"{self.folder / finished[0]} as --{finished[0]} and choose another --output"
            )
        return 0

    def _check_continues(self, job: Job, step: int, state: dict[str, Any]) -> None:
        path = self.checkpoint(step)
        if state.get("format") != FORMAT:
            raise InputError(
                f"{path} has format {state.get('format')}, and this release reads {FORMAT}; upgrade megatron-ext"
            )
        now, then = course(job), state["course"]
        if changed := [
            f"{key} was {then[key]} and is now {now[key]}"
            for key in then
            if now.get(key, then[key]) != then[key]
        ]:
            raise InputError(
                f"cannot resume {path}: {'; '.join(changed)}. Restore that, or choose another --output"
            )
        if step > job.schedule.steps:
            raise InputError(
                f"{path} is past this run's {job.schedule.steps} steps; raise --steps or --epochs"
            )

    @contextmanager
    def claim(self, job: Job, step: int) -> Iterator[None]:
        """Takes the folder for a run that goes on from `step`, and clears what a killed one left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / ".lock").open("w") as lock:
            self._lock(lock.fileno())
            for pattern in (".*.partial", ".*.replaced", "checkpoints/.*.partial", "checkpoints/.*.replaced"):
                for leftover in self.folder.glob(pattern):
                    remove(leftover)
            for damaged in (self.checkpoint(later) for later in self.saved_steps() if later > step):
                damaged.rename(damaged.with_name(f"damaged-{time.time_ns()}-{damaged.name}"))
            record = {
                "format": FORMAT,
                "version": __version__,
                "layout": str(job.layout),
                "steps": job.schedule.steps,
            }
            options = job.options.model_dump(mode="json") | {"dtype": job.dtype, "lr": job.options.peak_lr}
            write_json(self.folder / "run.json", record | {"options": options, "data": job.data.summary})
            lines = self.metrics.read_text().splitlines(keepends=True) if self.metrics.exists() else []
            with atomic(self.metrics) as draft:
                draft.write_text("".join(line for line in lines if 0 < _step_of(line) <= step))
            yield

    def _lock(self, descriptor: int) -> None:
        for _ in range(30):  # the ranks of a run that was just killed take a moment to go
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.1)
            except OSError:  # a file system without locks
                return None
        raise InputError(f"another run is writing to {self.folder}; wait for it, or choose another --output")

    def check_shared(self) -> None:
        """Once rank 0 has claimed the folder, every node must see it, for all ranks write checkpoints."""
        for _ in range(60):  # a network file system can take this long to show a new file
            if self.folder.is_dir() and "run.json" in os.listdir(self.folder):
                return
            progress.tick()
            time.sleep(1)
        raise InputError(
            f"--output {self.folder} is not shared with node 0; use a shared folder, or --save-every 0"
        )

    def prune(self, keep: int) -> None:
        for old in map(self.checkpoint, self.saved_steps()[:-keep]):
            # Never half a checkpoint under its name.
            remove(old.rename(old.with_name(f".{old.name}.replaced")))


def _step_of(line: str) -> int:
    """0 for a line that a kill cut short."""
    try:
        return json.loads(line)["step"] if line.endswith("\n") else 0
    except (ValueError, KeyError, TypeError):
        return 0
