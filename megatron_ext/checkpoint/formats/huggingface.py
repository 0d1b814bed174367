"""Hugging Face model folders' weights."""

from pathlib import Path

from megatron_ext.checkpoint.containers.safetensors_files import Safetensors
from megatron_ext.checkpoint.tensors import check_tensors, check_tied
from megatron_ext.models.spec import ModelSpec

_DERIVED = ("rotary_emb.inv_freq", "embeddings.position_ids")  # from the config


def open_safetensors(folder: Path, spec: ModelSpec) -> Safetensors:
    source = Safetensors(folder)
    spare = {name for name in source.shapes if name.endswith(_DERIVED) or spec.carries(name)}
    if stores_head := spec.decoder.tied and spec.head_name in source.shapes:
        spare.add(spec.head_name)
    check_tensors(source, spec.parts, folder, spare)
    if stores_head:
        check_tied(source, spec.head_name, spec.embedding.parts[0], folder)
    return source
