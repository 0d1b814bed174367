"""DPO's reference model, as a stored table of its log-probs."""

import gc
import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.samples import Dataset
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.transfers import to_device
from megatron_ext.training.engine import Scorer
from megatron_ext.training.job import Job
from megatron_ext.util import progress
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import atomic, cache_folder

FORMAT = 2  # which added the checksum
_SECONDS_BETWEEN_SAVES = 120
Table = NDArray[np.float64]  # [pairs, 2]; NaN where a pair has not been scored


def _file_name(job: Job, dataset: Dataset) -> str:
    lora = job.lora
    # PiSSA rounds what it leaves in the base weights, which makes a slightly different model.
    pissa = [lora.rank, lora.scale, lora.targets] if lora and lora.init == "pissa" else None
    if lora and pissa and job.spec.towers:
        pissa.append(lora.components)
    return digest([job.model_digest, dataset.fingerprint, job.dtype, job.options.fp8, pissa]) + ".safetensors"


def _checksum(pairs: Ints, log_probs: Table) -> str:
    return hashlib.sha256(pairs.tobytes() + log_probs.tobytes()).hexdigest()[:32]


def read_table(path: Path, table: Table) -> int:
    """Adds the stored scores to `table`, and counts them. A damaged file has none: scores can be made again."""
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata()
            pairs = file.get_tensor("pairs")
            log_probs = file.get_tensor("log_probs")
        if (found := int(metadata["format"])) > FORMAT:
            raise InputError(
                f"{path} has format {found}, newer than this release's {FORMAT}; upgrade megatron-ext, or delete it"
            )
        if metadata != {"format": "1"} and metadata["checksum"] != _checksum(pairs, log_probs):
            raise ValueError("its checksum is wrong")
        if (pairs.dtype, log_probs.dtype) != (np.int64, np.float64) or not np.isfinite(log_probs).all():
            raise ValueError("it holds something other than log-probs")
        table[pairs] = log_probs
        return len(pairs)
    except FileNotFoundError:
        pass
    except InputError:
        raise
    except (SafetensorError, OSError, KeyError, IndexError, TypeError, ValueError) as error:
        progress.warn(f"{path} is damaged ({error}); its reference scores are not used")
    return 0


def _write_tables(stored: dict[Path, int], table: Table) -> None:
    """To each file that has fewer scores, the last first. A failure loses only time, so it is a warning."""
    pairs = np.flatnonzero(~np.isnan(table[:, 0]))
    for path in [path for path in reversed(stored) if stored[path] < len(pairs)]:
        metadata = {"format": str(FORMAT), "checksum": _checksum(pairs, table[pairs])}
        try:
            with atomic(path) as draft:
                draft.write_bytes(save({"pairs": pairs, "log_probs": table[pairs]}, metadata))
            stored[path] = len(pairs)
        except OSError as error:
            progress.warn(f"cannot keep the reference scores in {path.parent}: {error.strerror}")


def shared_folders(job: Job) -> list[Path]:
    """Where runs find each other's scores. FP8's depend on batching, so they are not shared."""
    return [] if job.options.fp8 else [cache_folder() / "reference"]


def in_order(job: Job, dataset: Dataset) -> list[Ints]:
    """Global batches that hold each sample once."""
    size = job.options.global_batch_size
    return [np.arange(start, min(start + size, len(dataset))) for start in range(0, len(dataset), size)]


def _unscored(table: Table, batches: Iterable[Ints]) -> list[Ints]:
    wanted = np.isnan(table[:, 0])
    work = []
    for indices in batches:
        if len(missing := indices[wanted[indices]]):
            wanted[missing] = False
            work.append(missing)
    return work


def _fill(table: Table, scorer: Scorer, dataset: Dataset, work: list[Ints], stored: dict[Path, int]) -> None:
    model = "reference" if scorer.job.options.reference_model else "starting"
    saved = time.monotonic()
    with progress.track("Scoring the reference", sum(map(len, work))) as advance:
        for batch in scorer.batch.each(dataset, work):
            outcome = scorer.score(batch, "reference scoring")
            if (bad := ~outcome.sums.isfinite().all(1).numpy()).any():
                raise status.AgreedStop(
                    f"the {model} model gives no finite log-prob for {batch.locate(bad)}; check its weights"
                )
            table[batch.indices] = outcome.sums.numpy()
            advance(len(batch.indices))
            if outcome.stop_requested:
                raise status.AgreedStop(
                    "stopped by a signal before training; the reference scores so far are kept"
                )
            if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                saved = time.monotonic()
                _write_tables(stored, table)


@dataclass
class References:
    """A job's tables. Only rank 0 touches their files, so ranks cannot disagree."""

    job: Job
    groups: Groups
    batches: Sequence[Ints]  # of the training data, that need scores
    folders: Sequence[Path]  # where tables are kept; a later folder's scores win
    train: Table | None = None
    held_out: Table | None = None
    seconds: float = 0.0  # that the scoring took

    def _table(self, scorer: Callable[[], Scorer], dataset: Dataset, batches: Iterable[Ints]) -> Table:
        name = _file_name(self.job.reference or self.job, dataset)
        paths = [folder / name for folder in self.folders if dist.get_rank() == 0]
        table = np.full((len(dataset), 2), np.nan)
        stored = {path: read_table(path, table) for path in paths}
        shared = to_device(table, self.groups.device)
        dist.broadcast(shared, 0)
        table = shared.cpu().numpy()
        try:
            if work := _unscored(table, batches):
                _fill(table, scorer(), dataset, work, stored)
            else:
                progress.say("Using stored reference scores")
        finally:
            _write_tables(stored, table)
        return table

    def _score(self, scorer: Callable[[], Scorer]) -> None:
        began = time.perf_counter()
        data = self.job.data
        if self.batches:
            self.train = self._table(scorer, data.train, self.batches)
        if data.held_out is not None:
            self.held_out = self._table(scorer, data.held_out, in_order(self.job, data.held_out))
        self.seconds = time.perf_counter() - began

    def score_separate_model(self) -> None:
        """Before the policy is built. The model is loaded only if scores are missing, and is freed again."""
        if self.job.reference:
            self._score(cache(partial(Scorer, self.job.reference, self.groups)))
            gc.collect()  # its modules refer to each other
            self.job.hardware.release_cached_memory()

    def score_starting_model(self, scorer: Scorer) -> None:
        """Before any update or checkpoint is applied."""
        if self.job.objective.needs_reference and not self.job.reference:
            with scorer.model.skipping_zero_adapters():
                self._score(lambda: scorer)
