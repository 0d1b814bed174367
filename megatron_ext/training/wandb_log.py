"""Weights & Biases. A fault in it is found before a run starts, or else does not end the run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megatron_ext.util import progress
from megatron_ext.util.errors import InputError


def check_login(timeout: float) -> None:
    if not find_spec("wandb"):
        raise InputError("--wandb needs the wandb package; install the `wandb` extra, or drop the option")
    if os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        return
    import wandb

    try:
        wandb.login(verify=True, timeout=int(timeout) or 1)  # on a terminal, it asks for a missing key
    except wandb.Error as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise InputError(
            f"--wandb cannot log in ({cause}); run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline"
        ) from None


@contextmanager
def page(project: str, run_id: str, folder: Path, config: dict[str, Any]) -> Iterator[Any]:
    """Yields the run, or None if it cannot be opened."""
    import wandb

    try:
        run = wandb.init(project=project, id=run_id, resume="allow", dir=folder, config=config)
    except (wandb.Error, OSError) as error:
        progress.warn(f"going on without Weights & Biases: {error}")
        yield None
        return
    with run:
        run.define_metric("*", step_metric="step")
        yield run
