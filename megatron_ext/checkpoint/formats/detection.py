"""Opens a model's weights in whichever format its folder holds."""

from pathlib import Path
from typing import Literal

from megatron_ext.checkpoint.containers.safetensors_files import Safetensors
from megatron_ext.checkpoint.containers.torch_dist import METADATA, TorchDist, read_arguments
from megatron_ext.checkpoint.formats.legacy import open_legacy
from megatron_ext.checkpoint.formats.mcore_arguments import check_arguments
from megatron_ext.checkpoint.formats.mcore_reading import McoreWeights
from megatron_ext.checkpoint.formats.training_state import open_checkpoint
from megatron_ext.checkpoint.tensors import TensorSource, check_tensors, check_tied
from megatron_ext.models.spec import ModelSpec
from megatron_ext.util.errors import InputError
from megatron_ext.util.hub import TRACKER, TRAINING_STATE, iteration_name

Format = Literal["hf", "torch_dist", "legacy", "training"]
_DERIVED = ("rotary_emb.inv_freq", "embeddings.position_ids")  # from the config


def _tracked(root: Path) -> Path:
    tracker = root / TRACKER
    try:
        text = tracker.read_text(errors="replace").strip()
    except OSError as error:
        raise InputError(f"{tracker}: {error.strerror}") from None
    if text != "release" and not text.isdecimal():
        raise InputError(f"{tracker} holds {text[:40]!r}; it must hold `release` or an iteration's number")
    folder = root / (text if text == "release" else iteration_name(int(text)))
    if not folder.is_dir():
        raise InputError(f"{tracker} names {folder}, which is missing; copy it, or name another there")
    return folder


def find_weights(folder: Path) -> tuple[Format, Path]:
    """The format, and the folder that holds the tensors."""
    # The tracker comes first: Pai-Megatron-Patch copies the index of the safetensors beside it.
    if tracked := (folder / TRACKER).exists():
        folder = _tracked(folder)
    if (folder / TRAINING_STATE).exists():
        return "training", folder
    if any(folder.glob("mp_rank_*")):
        return "legacy", folder
    if (folder / METADATA).exists() or any(folder.glob("*.distcp")):
        return "torch_dist", folder
    if tracked:
        raise InputError(
            f"{folder} has no {METADATA} and no mp_rank_* folders; only torch_dist and legacy are read"
        )
    return "hf", folder


def _open_safetensors(folder: Path, spec: ModelSpec) -> Safetensors:
    source = Safetensors(folder)
    spare = {name for name in source.shapes if name.endswith(_DERIVED) or spec.carries(name)}
    if stores_head := spec.decoder.tied and spec.head_name in source.shapes:
        spare.add(spec.head_name)
    check_tensors(source, spec.parts, folder, spare)
    if stores_head:
        check_tied(source, spec.head_name, spec.embedding.parts[0], folder)
    return source


def _open_training(folder: Path, spec: ModelSpec) -> TensorSource:
    state, source = open_checkpoint(folder)
    if state.course.get("LoRA"):
        raise InputError(
            f"{folder} is a checkpoint of a LoRA run, and holds only the adapter; use the run's model/ or "
            "adapter/ folder, which `train --resume` writes when it ends"
        )
    if frozen := [part.name for part in (*spec.parts, *spec.idle) if part.name not in source.shapes]:
        raise InputError(
            f"{folder} holds only the weights that its run trained, and not {frozen[0]}; use the run's model/ "
            "folder, which `train --resume` writes when it ends"
        )
    moments = {name for name in source.shapes if name.startswith("optimizer.")}
    check_tensors(source, spec.parts, folder, moments)
    return source


def open_weights(folder: Path, spec: ModelSpec) -> TensorSource:
    """The result holds every part of `spec`, and nothing that the model would silently leave unused."""
    kind, inner = find_weights(folder)
    if kind == "hf":
        return _open_safetensors(folder, spec)
    if kind == "training":
        return _open_training(inner, spec)
    root = inner.absolute().parent if (inner.absolute().parent / TRACKER).exists() else inner
    if kind == "legacy":
        return McoreWeights(open_legacy(inner, spec), spec, root)
    check_arguments(read_arguments(inner), spec, inner)
    return McoreWeights(TorchDist(inner), spec, root)
