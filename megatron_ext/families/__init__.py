"""A family is a config translation and a weight table. `FAMILIES` maps `model_type` to one."""

from collections.abc import Callable, Collection
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from megatron_ext.families import text
from megatron_ext.families.llava import spec as llava
from megatron_ext.families.qwen_vl import spec as qwen_vl
from megatron_ext.models.spec import ModelSpec
from megatron_ext.util.configs import nested_sections, parse_config
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import read_json

# (config.json, the same as Transformers reads it, the stored tensors' names if they are known) -> spec
FAMILIES: dict[str, Callable[[dict[str, Any], Any, Collection[str]], ModelSpec]] = {
    model_type: family.describe for family in (text, qwen_vl, llava) for model_type in family.MODEL_TYPES
}


def describe_model(config: dict[str, Any], stored: Collection[str] = ()) -> ModelSpec:
    """Releases of Transformers name some families' tensors differently; the table follows `stored`."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"model_type {model_type!r} is not supported; use one of {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise InputError("the model is quantized (quantization_config); train from its unquantized weights")
    try:
        parsed = parse_config(config)
    except Exception as error:  # Transformers' validators raise several types
        raise InputError(f"not a valid {model_type} config: {' '.join(str(error).split())}") from None
    return FAMILIES[model_type](config, parsed, stored)


def _stored_names(folder: Path) -> set[str]:
    """Damaged files are passed over here, and refused when the weights are opened."""
    names: set[str] = set()
    for path in folder.glob("*.safetensors"):
        with suppress(SafetensorError, OSError), safe_open(path, "np") as file:
            names.update(file.keys())
    return names


def read_model(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    if not path.exists() and (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} is a LoRA adapter; give its base model as --model and this as --adapter")
    if not path.exists():
        raise InputError(f"{folder} has no config.json; give a Hugging Face model folder or a hub name")
    config = read_json(path)
    try:
        return describe_model(config, _stored_names(folder))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def first_layers(spec: ModelSpec, layers: int) -> ModelSpec:
    """The same model with only its first decoder layers."""
    config = deepcopy(spec.config)
    decoder = nested_sections(config)[-1]
    decoder["num_hidden_layers"] = layers
    if decoder.get("layer_types"):
        decoder["layer_types"] = decoder["layer_types"][:layers]
    return describe_model(config, {part.name for part in spec.parts})
