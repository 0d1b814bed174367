"""Hugging Face model folders: their weights, and the files that describe a model."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_ext.checkpoint.safetensors_files import Safetensors
from megatron_ext.checkpoint.tensors import check_tensors
from megatron_ext.errors import InputError
from megatron_ext.files import read_json, write_json
from megatron_ext.models.spec import EMBEDDING, ModelSpec

_DESCRIPTION = (
    "*config.json",
    "tokenizer.*",
    "*.model",
    "*.tiktoken",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "LICENSE*",
    "NOTICE*",
    "spk_dict.pt",  # Omni's voices; copied, never opened
)
_UNTRAINED = ("talker_config", "token2wav_config")  # their tensors keep their dtype


def open_safetensors(folder: Path, spec: ModelSpec) -> Safetensors:
    source = Safetensors(folder)
    spare = {
        name for name in source.shapes if name.endswith(("rotary_emb.inv_freq", "embeddings.position_ids"))
    }  # derived from the config
    spare.update(filter(spec.carries, source.shapes))
    if stores_head := spec.decoder.tied and spec.head_name in source.shapes:
        spare.add(spec.head_name)
    check_tensors(source, spec.parts, folder, spare)
    embedding = next(weight.parts[0].name for weight in spec.weights if weight.name == EMBEDDING)
    if stores_head and not torch.equal(source.read(spec.head_name), source.read(embedding)):
        raise InputError(
            f"{folder}: tie_word_embeddings is true, but {spec.head_name} differs from {embedding}; "
            "set it to false in config.json"
        )
    return source


def stop_ids(folder: Path) -> list[int]:
    """The tokens at which the model in `folder` stops generating."""
    for name in ("generation_config.json", "config.json"):
        settings = read_json(folder / name) if (folder / name).exists() else {}
        for inner in ("thinker_config", "text_config"):
            if settings.get("eos_token_id") is None:
                settings = settings.get(inner) or settings
        if (ids := settings.get("eos_token_id")) is not None:
            return ids if isinstance(ids, list) else [ids]
    return []


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Sets the dtype in either spelling, wherever the config or a part of it has one."""
    return {
        key: dtype
        if key in ("dtype", "torch_dtype")
        else _with_dtype(value, dtype)
        if isinstance(value, dict) and key not in _UNTRAINED
        else value
        for key, value in config.items()
    }


def write_description(
    source: Path,
    folder: Path,
    dtype: torch.dtype | None = None,
    chat_template: str | None = None,
    trained_stop_ids: Sequence[int] = (),
) -> None:
    """Copies config, tokenizer and licence, and records what training changed."""
    for path in {path for pattern in _DESCRIPTION for path in source.glob(pattern) if path.is_file()}:
        if path.name != "adapter_config.json":
            shutil.copyfile(path, folder / path.name)
    config = read_json(folder / "config.json")
    if dtype is not None:
        write_json(
            folder / "config.json", _with_dtype({"dtype": None} | config, str(dtype).removeprefix("torch."))
        )
    if chat_template is not None:
        (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
        for path in (
            folder / "tokenizer_config.json",
            folder / "chat_template.json",
            folder / "processor_config.json",
        ):
            if path.exists() and "chat_template" in (settings := read_json(path)):
                write_json(path, settings | {"chat_template": chat_template})
    if trained_stop_ids:
        path = folder / "generation_config.json"
        settings = read_json(path) if path.exists() else {"bos_token_id": config.get("bos_token_id")}
        # Or Transformers may rebuild these settings from config.json.
        settings.pop("_from_model_config", None)
        write_json(
            path, settings | {"eos_token_id": list(dict.fromkeys([*trained_stop_ids, *stop_ids(source)]))}
        )
