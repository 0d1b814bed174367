"""The names of what `train` writes in its output folder."""

from contextlib import suppress
from pathlib import Path

from megatron_ext.util.errors import InputError
from megatron_ext.util.files import read_json

RUN_RECORD = "run.json"
RUN_RECORD_FORMAT = 3  # 2 added `id` and `model_commit`; 3 the parameter counts and `exported_step`
BASELINE = "baseline.json"
TRAIN_LOG = "train.log"
RESULTS = ("metrics.jsonl", "checkpoints", "model", "adapter")  # what another run would replace
REPLACED = (*RESULTS, BASELINE, "report.html", "samples.json", "profile", "tensorboard")  # by --overwrite
_OTHERS = (RUN_RECORD, TRAIN_LOG, "reference", "wandb")
EARLIER_MODEL = "model-before-step-"  # and the step
_LARGEST_RECORD = 1 << 24  # bytes; a larger run.json is somebody's data


def _is_record(path: Path) -> bool:
    with suppress(InputError):
        if path.stat().st_size < _LARGEST_RECORD:
            return {"format", "layout", "options"} <= read_json(path).keys()
    return False


def runs_in(folder: Path) -> list[Path]:
    return [path.parent for path in folder.rglob(RUN_RECORD) if _is_record(path)]


def is_written_by_run(path: Path, run: Path) -> bool:
    if not path.is_relative_to(run):
        return False
    name = path.relative_to(run).parts[0]
    return name in REPLACED + _OTHERS or name.startswith(EARLIER_MODEL)
