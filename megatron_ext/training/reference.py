"""DPO's reference model, as a stored table of the starting model's log-probs."""

import hashlib
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.samples import Dataset
from megatron_ext.parallel import status
from megatron_ext.parallel.hardware import to_device
from megatron_ext.training.engine import Engine
from megatron_ext.training.job import Job
from megatron_ext.util import progress
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import atomic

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


def score_reference(
    engine: Engine, dataset: Dataset, batches: Iterable[Ints], folders: Sequence[Path]
) -> Table:
    """Scores whichever of `batches` no table in `folders` has; a later folder's scores win.

    The engine must still hold the starting weights. Only rank 0 touches files, so ranks cannot disagree.
    """
    paths = [folder / _file_name(engine.job, dataset) for folder in folders if dist.get_rank() == 0]
    table = np.full((len(dataset), 2), np.nan)
    stored = {path: read_table(path, table) for path in paths}
    shared = to_device(table, engine.groups.device)
    dist.broadcast(shared, 0)
    table = shared.cpu().numpy()

    wanted = np.isnan(table[:, 0])
    work = []
    for indices in batches:
        if len(missing := indices[wanted[indices]]):
            wanted[missing] = False
            work.append(missing)
    if not work:
        progress.say("Using stored reference scores")

    saved = time.monotonic()
    try:
        with progress.track("Scoring the reference", sum(map(len, work))) as advance:
            for batch in engine.batch.each(dataset, work):
                outcome = engine.score(batch, "reference scoring")
                if (bad := ~outcome.sums.isfinite().all(1).numpy()).any():
                    raise status.AgreedStop(
                        f"the starting model gives no finite log-prob for {batch.locate(bad)}; check its weights"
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
    finally:
        _write_tables(stored, table)
    return table
