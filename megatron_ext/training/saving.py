"""When a run's weights may be written, and what happens if they cannot be. All ranks call each method together."""

import os
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from megatron_ext.checkpoint.export import export_adapter, export_model
from megatron_ext.checkpoint.formats import peft
from megatron_ext.parallel import status
from megatron_ext.parallel.together import on_rank_zero, together
from megatron_ext.training.batches import Batch
from megatron_ext.training.callbacks.base import Callbacks
from megatron_ext.training.callbacks.user import CallbackFailed
from megatron_ext.training.checkpoints import save_checkpoint
from megatron_ext.training.engine import Engine
from megatron_ext.training.logs import Metrics
from megatron_ext.training.output import Output
from megatron_ext.training.step_plan import FILLER, fewest_microbatches
from megatron_ext.util import progress
from megatron_ext.util.digests import file_digest
from megatron_ext.util.hub import commit_of, hub_name

_SHARING_SECONDS = 60.0  # a network file system can take this long to show a new file


def _appears(mark: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (mark.parent.is_dir() and mark.name in os.listdir(mark.parent)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def ranks_that_see(output: Output, timeout: float, *, all_must: bool) -> list[int]:
    """Those whose output folder is rank 0's. All ranks write checkpoints."""
    status.enter("looking for the output folder")

    def leave_mark() -> str:
        name = f".{secrets.token_hex(8)}.partial"
        (output.folder / name).touch()
        return name

    mark = output.folder / on_rank_zero(leave_mark)
    seen = together(lambda: _appears(mark, 0))
    if all_must and not all(seen):
        progress.say(f"Waiting for rank {seen.index(False)} to see {output.folder}")
        seen = together(lambda: _appears(mark, min(_SHARING_SECONDS, timeout / 2)))
    on_rank_zero(mark.unlink)
    if all_must and not all(seen):
        raise status.AgreedRefusal(
            f"--output {output.folder} is not shared with node 0, or rank {seen.index(False)} would see it; "
            "use a shared folder, or --save-every 0"
        )
    return [rank for rank, sees in enumerate(seen) if sees]


class Saver:
    """Writes checkpoints and the finished model, but never weights that have diverged."""

    def __init__(self, engine: Engine, output: Output, callbacks: Callbacks, able: list[int]) -> None:
        self.engine = engine
        self.job = engine.job
        self.output = output
        self.able = able  # the ranks that see the output folder
        self.callbacks = callbacks
        self.step = self.saved_step = self._sound_step = callbacks.run.step
        self._batch: Batch | None = None
        self._metrics: Metrics = {}

    def finished(self, step: int, batch: Batch | None, metrics: Metrics) -> None:
        self.step = step
        self._batch = batch
        self._metrics = metrics

    @property
    def what_is_kept(self) -> str:
        return f"--resume goes on from step {self.saved_step}" if self.saved_step else "Nothing is saved yet"

    def refuse_diverged(self) -> None:
        """Huge weights can be finite and still overflow the model, so a microbatch is run through it too."""
        if self._sound_step == self.step or self._batch is None:
            return
        engine = self.engine
        phase = "checking the weights"
        status.enter(phase)
        smallest = sorted(self._batch.microbatches, key=lambda own: (own.slots[0] == FILLER, own.tokens.size))
        fewest = smallest[: fewest_microbatches(self.job.layout)]
        scores = engine.score(replace(self._batch, microbatches=fewest, lookahead=None), phase).sums
        if not engine.groups.holds_everywhere(engine.optimizer.is_finite() and bool(scores.isfinite().all())):
            raise status.AgreedStop(
                f"step {self.step}: the update diverged, and the model is no longer finite in {self.job.dtype}, "
                f"so it is not saved. {self.what_is_kept}; lower --lr, or use a wider --dtype"
            )
        self._sound_step = self.step

    def _save(self) -> None:
        if self.saved_step != self.step:
            self.refuse_diverged()
            run = self.callbacks.run
            if run.step != self.step:  # the step under way failed, and was not applied
                run.step = self.step
                run.metrics = self._metrics
            self.callbacks.emit("on_save_begin")
            save_checkpoint(self.engine, self.output, self.step, self._metrics)
            self.saved_step = self.step
            on_rank_zero(lambda: self.output.prune(self.job.options.keep_checkpoints))
            run.checkpoint = self.output.checkpoint(self.step)
            self.callbacks.emit("on_save_end")

    def save(self) -> None:
        """Unless this step is saved already, or the run keeps no checkpoints."""
        try:
            if self.job.options.save_every:
                self._save()
        except OSError as error:
            kept = "Earlier checkpoints are intact" if self.saved_step else "No step is saved"
            raise status.AgreedStop(
                f"could not write a checkpoint in {self.output.checkpoint(self.step).parent}: {error.strerror}. "
                f"{kept}; make room and run again with --resume"
            ) from None

    def rescue(self) -> None:
        """Before a run fails: saves if it can, even with --save-every 0, and leaves the failure to be told."""
        if len(self.able) == dist.get_world_size():
            with suppress(OSError, status.AgreedStop):
                try:
                    self._save()
                except CallbackFailed as error:  # it is not called again
                    progress.warn(str(error))
                    self._save()

    def _describe_model(self, folder: Path) -> None:
        self.job.description.write(folder)
        if self.job.lora:  # so that a later run does not apply the adapter a second time
            adapter = self.output.folder / "adapter" / f"{peft.STEM}.safetensors"
            (folder / peft.MERGED_MARK).write_text(file_digest(adapter) + "\n")

    def _export(self) -> None:
        job = self.job
        model = self.engine.model
        folder = self.output.folder
        if any(map(job.spec.carries, job.weights.shapes)):  # those tensors are read only now
            together(job.check_model_unchanged)
        if job.lora:
            name = hub_name(job.options.model)
            commit = commit_of(job.folder)
            base: tuple[str, str | None] = (str(job.folder), None)
            if name and commit and not name.subfolder:
                base = (name.repository, commit)
            start = self.engine.pissa_start
            export_adapter(model, folder / "adapter", job.description, job.weights, base, start)
        if job.options.merge_lora:
            export_model(model, folder / "model", self._describe_model, job.weights, self.able)

    def export(self) -> None:
        self.refuse_diverged()
        status.enter("export")
        try:
            self._export()
        except (OSError, status.AgreedStop) as error:
            self.rescue()
            cause = error.strerror if isinstance(error, OSError) else error
            again = ". Mend that, and --resume will write it" * (self.saved_step == self.step)
            raise status.AgreedStop(
                f"could not write the finished model in {self.output.folder}: {cause}{again}"
            ) from None
