"""Writes a live model as a Hugging Face folder or a PEFT adapter. The model itself is only read."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from math import inf
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint import peft
from megatron_ext.checkpoint.safetensors_files import FILE_BYTES, write_safetensors
from megatron_ext.checkpoint.transfer import gather
from megatron_ext.files import atomic, write_json
from megatron_ext.models.model import Binding, Model
from megatron_ext.models.spec import EMBEDDING
from megatron_ext.models.weights import Part

Describe = Callable[[Path], None]  # adds the config and tokenizer to a folder


def _write(
    folder: Path,
    parts: list[Part],
    dtype: torch.dtype,
    tensors: Iterator[Tensor],
    describe: Describe,
    stem: str,
) -> None:
    if dist.get_rank() == 0:
        with atomic(folder) as draft:
            draft.mkdir()
            file_bytes = inf if stem == peft.STEM else FILE_BYTES  # PEFT reads no index
            write_safetensors(draft, [(part, dtype) for part in parts], tensors, stem, file_bytes)
            describe(draft)
    deque(tensors, maxlen=0)  # the other ranks send their shards


def export_model(model: Model, folder: Path, describe: Describe) -> None:
    """In the training dtype, with any adapters merged in."""

    def merged(binding: Binding) -> Tensor:
        adapter = model.adapters.get(binding.weight.name)
        return binding.parameter if adapter is None else binding.parameter.float() + adapter.update()

    tensors = gather(model, model.spec.weights, merged, model.dtype)
    _write(folder, model.spec.parts, model.dtype, tensors, describe, "model")


def export_adapter(
    model: Model, folder: Path, describe: Describe, base_model: str, pissa_start: Mapping[str, Tensor]
) -> None:
    """An adapter for the original base model, whichever way it was initialised."""
    assert model.lora is not None
    spec, lora = model.spec, peft.doubled(model.lora) if pissa_start else model.lora

    def factor(binding: Binding) -> Tensor:
        now, start = binding.parameter, pissa_start.get(binding.weight.name)
        if start is None:
            return now
        is_a = binding.weight.parts[0].name.endswith("lora_A.weight")
        return torch.cat([now, start]) if is_a else torch.cat([now, -start], 1)

    weights = lora.trained_weights(spec)
    if spec.decoder.tied and lora.also_train:  # PEFT wants the tied tensor under both names
        embedding = next(weight for weight in weights if weight.name == EMBEDDING)
        weights.append(replace(embedding, parts=(replace(embedding.parts[0], name=spec.head_name),)))

    def describe_adapter(draft: Path) -> None:
        describe(draft)
        (draft / "config.json").unlink()  # or loaders would take the folder for a whole model
        write_json(draft / peft.CONFIG, peft.adapter_config(lora, spec, base_model))

    parts = [peft.stored_part(part) for part in chain.from_iterable(weight.parts for weight in weights)]
    _write(
        folder, parts, model.dtype, gather(model, weights, factor, model.dtype), describe_adapter, peft.STEM
    )
