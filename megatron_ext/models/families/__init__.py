"""A family is a config translation and a weight table. `FAMILIES` maps `model_type` to one."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from megatron_ext.errors import InputError
from megatron_ext.files import read_json
from megatron_ext.models.families import text
from megatron_ext.models.spec import ModelSpec

# (config.json, the same as Transformers reads it) -> spec
FAMILIES: dict[str, Callable[[dict[str, Any], Any], ModelSpec]] = dict.fromkeys(
    text.MODEL_TYPES, text.describe
)


def describe_model(config: dict[str, Any]) -> ModelSpec:
    from transformers import CONFIG_MAPPING

    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"model_type {model_type!r} is not supported; use one of {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise InputError("the model is quantized (quantization_config); train from its unquantized weights")
    try:
        parsed = CONFIG_MAPPING[model_type].from_dict(deepcopy(config))
    except Exception as error:  # Transformers' validators raise several types
        raise InputError(f"not a valid {model_type} config: {' '.join(str(error).split())}") from None
    return FAMILIES[model_type](config, parsed)


def read_model(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    if not path.exists() and (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} is a LoRA adapter; give its base model as --model and this as --adapter")
    if not path.exists():
        raise InputError(f"{folder} has no config.json; give a Hugging Face model folder or a hub name")
    config = read_json(path)
    try:
        return describe_model(config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def first_layers(spec: ModelSpec, layers: int) -> ModelSpec:
    """The same model with only its first decoder layers."""
    config: dict[str, Any] = spec.config | {"num_hidden_layers": layers}
    if config.get("layer_types"):
        config["layer_types"] = config["layer_types"][:layers]
    return describe_model(config)
