"""DPO's reference model, as a stored table of the starting model's log-probs."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from megatron_ext import progress
from megatron_ext.data.modalities import Ints
from megatron_ext.data.samples import Dataset
from megatron_ext.digests import digest
from megatron_ext.errors import InputError
from megatron_ext.files import atomic
from megatron_ext.kernels.device import to_device
from megatron_ext.parallel import status
from megatron_ext.training.engine import Engine
from megatron_ext.training.job import Job

FORMAT = 1
_SECONDS_BETWEEN_SAVES = 120
Table = NDArray[np.float64]  # [pairs, 2]; NaN where a pair has not been scored


def _file_name(job: Job, dataset: Dataset) -> str:
    lora = job.lora
    # PiSSA rounds what it leaves in the base weights, which makes a slightly different model.
    pissa = [lora.rank, lora.scale, lora.targets] if lora and lora.init == "pissa" else None
    if lora and pissa and job.spec.towers:
        pissa.append(lora.components)
    return digest([job.model_digest, dataset.fingerprint, job.dtype, job.options.fp8, pissa]) + ".safetensors"


def read_table(path: Path, table: Table) -> None:
    """Adds the stored scores to `table`. A damaged file is passed over, since scores can be made again."""
    try:
        with safe_open(path, "np") as file:
            if (found := int(file.metadata()["format"])) > FORMAT:
                raise InputError(
                    f"{path} has format {found}, newer than this release's {FORMAT}; upgrade megatron-ext"
                )
            table[file.get_tensor("pairs")] = file.get_tensor("log_probs")
    except FileNotFoundError:
        pass
    except (SafetensorError, OSError, KeyError, IndexError, TypeError) as error:
        progress.warn(f"{path} is damaged ({error}); its reference scores are computed again")


def _write_table(path: Path, table: Table) -> None:
    pairs = np.flatnonzero(~np.isnan(table[:, 0]))
    with atomic(path) as draft:
        draft.write_bytes(save({"pairs": pairs, "log_probs": table[pairs]}, {"format": str(FORMAT)}))


def score_reference(
    engine: Engine, dataset: Dataset, batches: Iterable[Ints], folders: Sequence[Path]
) -> Table:
    """Scores whichever of `batches` no table in `folders` has; a later folder's scores win.

    The engine must still hold the starting weights. Only rank 0 touches files, so ranks cannot disagree.
    """
    paths = [folder / _file_name(engine.job, dataset) for folder in folders if dist.get_rank() == 0]
    table = np.full((len(dataset), 2), np.nan)
    for path in paths:
        read_table(path, table)
    shared = to_device(table, engine.groups.device)
    dist.broadcast(shared, 0)
    table = shared.cpu().numpy()

    wanted, work = np.isnan(table[:, 0]), []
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
                    for path in paths:
                        _write_table(path, table)
    finally:
        for path in paths:
            if work or not path.exists():
                _write_table(path, table)
    return table
