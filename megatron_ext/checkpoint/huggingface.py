"""Hugging Face model folders: their weights, and the files that describe a model."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_ext.checkpoint.safetensors_files import Safetensors
from megatron_ext.checkpoint.tensors import check_tensors, check_tied
from megatron_ext.configs import nested_sections, read_settings
from megatron_ext.files import read_json, write_json
from megatron_ext.models.spec import ModelSpec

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
_DERIVED = ("rotary_emb.inv_freq", "embeddings.position_ids")  # from the config
_UNTRAINED = ("talker_config", "token2wav_config")  # their tensors keep their dtype


def open_safetensors(folder: Path, spec: ModelSpec) -> Safetensors:
    source = Safetensors(folder)
    spare = {name for name in source.shapes if name.endswith(_DERIVED) or spec.carries(name)}
    if stores_head := spec.decoder.tied and spec.head_name in source.shapes:
        spare.add(spec.head_name)
    check_tensors(source, spec.parts, folder, spare)
    if stores_head:
        check_tied(source, spec.head_name, spec.embedding.parts[0], folder)
    return source


def stop_ids(folder: Path) -> list[int]:
    """The tokens at which the model in `folder` stops generating."""
    for name in ("generation_config.json", "config.json"):
        for section in nested_sections(read_settings(folder, name)):
            if (ids := section.get("eos_token_id")) is not None:
                return ids if isinstance(ids, list) else [ids]
    return []


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Sets the dtype in either spelling, wherever the config or a part of it has one."""
    changed = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            changed[key] = dtype
        elif isinstance(value, dict) and key not in _UNTRAINED:
            changed[key] = _with_dtype(value, dtype)
    return changed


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
        for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
            if "chat_template" in (settings := read_settings(folder, name)):
                write_json(folder / name, settings | {"chat_template": chat_template})
    if trained_stop_ids:
        path = folder / "generation_config.json"
        settings = read_json(path) if path.exists() else {"bos_token_id": config.get("bos_token_id")}
        # Or Transformers may rebuild these settings from config.json.
        settings.pop("_from_model_config", None)
        write_json(
            path, settings | {"eos_token_id": list(dict.fromkeys([*trained_stop_ids, *stop_ids(source)]))}
        )
