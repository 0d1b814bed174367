"""Read and write `training.json`, which makes a `torch_dist` folder a checkpoint of `train`."""

from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from megatron_ext.hub.models import TRAINING_STATE
from megatron_ext.options.weights import Scheme
from megatron_ext.util.digests import file_digest, is_intact, sealed
from megatron_ext.util.errors import InputError, check_format
from megatron_ext.util.files import JsonObject, read_json, write_json
from megatron_ext.weights.containers.torch_dist import METADATA, TorchDist
from megatron_ext.weights.tensors import DtypeName

FORMAT = 7  # docs/formats.md says what each version added
# Keys of the resume signature that change what the base's weights are.
QUANTIZE = "--quantize"
FROM_SCRATCH = "--from-scratch"
# A tensor is stored under its Hugging Face name, after the prefix for what it holds.
OPTIMIZER_STATE = "optimizer."
PISSA_START = "pissa_start."  # a factor before step 1, which an export must subtract


def state_prefix(kind: str) -> str:
    """Return what precedes a Hugging Face name in the stored key of a "weight" or of an optimizer's state."""
    return "" if kind == "weight" else f"{OPTIMIZER_STATE}{kind}."


class LossScaler(BaseModel):
    scale: float
    growth_tracker: float
    hysteresis_tracker: float


class BaseRecord(BaseModel):
    """This record identifies the model that a run started from, which has the weights that its checkpoints lack."""

    name: str  # as --model gave it
    folder: str
    commit: str | None  # of a hub model
    digest: str  # of the files of its weights


class CheckpointRecord(BaseModel):
    """A checkpoint record is the content of `training.json`. Field names and aliases are its stored keys."""

    format: int
    step: int
    resume_signature: JsonObject = Field(alias="course")  # what a resumed run must share with this one
    updates: int
    loss_scaler: LossScaler | None
    metrics: JsonObject | None = None
    index_checksum: str | None = None  # each block has a checksum of its own, inside its archive
    weights_only: bool = False  # without the optimizer's moments, so it cannot be resumed
    validation: list[tuple[int, float | None]] = []  # each step that was validated so far, with its value
    best_by: str = "loss"  # the metric of those values; before format 7, always the loss
    base: BaseRecord | None = None
    starting_adapter: str | None = None  # as --adapter gave it; the checkpoint replaces all of its tensors
    keep_best: bool | None = None  # whether the run had --keep-best; formats before 5 do not say
    carried: int | None = None  # how many of the base's tensors training never reads, such as `mtp.` layers
    batch_source: JsonObject | None = None  # where the run is in its data; before format 6, `step` says that

    @property
    def dtype(self) -> DtypeName:
        """Return the dtype in which the run trained, and would have exported."""
        return self.resume_signature["--dtype"]

    @property
    def quantization(self) -> Scheme | None:
        return self.resume_signature.get(QUANTIZE)

    @property
    def rounds_adapters(self) -> bool:
        """Return whether the run quantized its base after merging in any earlier adapter, which rounded that too."""
        return self.quantization is not None and self.format < 5

    @property
    def scratch_seed(self) -> int | None:
        """Return the seed of the starting weights, or None if the run did not begin from scratch."""
        return self.resume_signature["--seed"] if self.resume_signature.get(FROM_SCRATCH) else None


def write_state(folder: Path, fields: JsonObject) -> None:
    """Write `training.json` from its stored keys, once the checkpoint's index is in `folder`."""
    state = CheckpointRecord(format=FORMAT, index_checksum=file_digest(folder / METADATA), **fields)
    write_json(folder / TRAINING_STATE, sealed(state.model_dump(by_alias=True)))


def read_state(folder: Path) -> CheckpointRecord:
    path = folder / TRAINING_STATE
    stored = read_json(path)
    advice = f"move {folder.name} away if no newer release wrote it, since it is then damaged"
    check_format(path, stored.get("format"), FORMAT, advice)
    try:
        state = CheckpointRecord.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path} is damaged ({problem['loc'][0]}: {problem['msg']})") from None
    if not is_intact(stored, must_be_sealed=state.format != 1):
        raise InputError(f"{path} is damaged or was edited (its checksum is wrong)")
    return state


def open_checkpoint(folder: Path) -> tuple[CheckpointRecord, TorchDist]:
    """Open a checkpoint and check everything but its tensors, which are checked as they are read."""
    state = read_state(folder)
    index = folder / METADATA
    if state.index_checksum and index.is_file() and file_digest(index) != state.index_checksum:
        raise InputError(f"{index} is damaged (its checksum is wrong)")
    return state, TorchDist(folder)
