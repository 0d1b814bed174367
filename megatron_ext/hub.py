"""Turns a MODEL argument, a folder or a hub name, into a folder."""

import re
from pathlib import Path
from typing import Any

from megatron_ext import progress
from megatron_ext.errors import InputError

TRACKER = "latest_checkpointed_iteration.txt"  # in the root of a Megatron checkpoint
TRAINING_STATE = "training.json"  # in each checkpoint that `train` writes
_METADATA = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHTS = ["*.safetensors", "spk_dict.pt"]


def iteration_name(step: int) -> str:
    return f"iter_{step:07d}"


def iteration_folders(root: Path) -> dict[int, Path]:
    """By step, the oldest first."""
    names = (re.fullmatch(r"iter_(\d{7,})", path.name) for path in root.glob("iter_*"))
    return dict(sorted((int(name[1]), root / name[0]) for name in names if name))


def _local_model(folder: Path) -> Path:
    """A run's `checkpoints` folder stands for the newest one in it."""
    if (folder / "config.json").exists() or (folder / TRACKER).exists():
        return folder
    if (folder / "run.json").exists():
        raise InputError(f"{folder} is a run's output; give {folder / 'model'} or {folder / 'checkpoints'}")
    saved = [path for path in iteration_folders(folder).values() if (path / TRAINING_STATE).exists()]
    return saved[-1] if saved else folder


def model_folder(model: str | Path, *, weights: bool = True) -> Path:
    """Downloads a hub model if need be; without `weights`, only its config and tokenizer."""
    local = Path(model).expanduser()
    if local.is_dir():
        return _local_model(local)
    if local.exists():
        raise InputError(f"{model} is a file; give the folder that holds config.json")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(model)):
        raise InputError(f"model {str(model)!r} is neither a folder nor a hub name such as Qwen/Qwen2.5-0.5B")

    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class Bar(tqdm):
        """A download counts as progress, and one that the cache answers at once shows nothing."""

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"delay": 2, "disable": progress.console.quiet})

        def refresh(self, *arguments: Any, **keywords: Any) -> None:
            # Renaming a bar ignores `delay`.
            if not self.disable and self.format_dict["elapsed"] > self.delay:
                super().refresh(*arguments, **keywords)

        def update(self, n: float | None = 1) -> bool | None:
            progress.tick()
            return super().update(n)

    patterns = _METADATA + (_WEIGHTS if weights else [])
    try:
        return Path(
            snapshot_download(str(model), allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=Bar)
        )
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"model {str(model)!r} is not a folder and could not be downloaded ({cause}); "
            "check the name, or download it and give its folder"
        ) from None
