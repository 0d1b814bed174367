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
from megatron_ext.checkpoint.tensors import TensorSource
from megatron_ext.checkpoint.transfer import gather
from megatron_ext.files import atomic, write_json
from megatron_ext.models.model import Binding, Model
from megatron_ext.models.weights import Part

Describe = Callable[[Path], None]  # adds the config and tokenizer to a folder


def _write(
    folder: Path,
    parts: list[Part],
    dtype: torch.dtype,
    tensors: Iterator[Tensor],
    describe: Describe,
    stem: str,
    base: TensorSource,
    carried: Mapping[str, str],
) -> None:
    """`carried` maps names in `base` to the names under which those tensors are written unchanged."""
    if dist.get_rank() == 0:
        entries = [(part, dtype) for part in parts]
        dtypes = {name: base.read(name, 0, 0, 0).dtype for name in carried}
        names = sorted(carried, key=lambda name: -dtypes[name].itemsize)  # so that each stays aligned
        entries += [(Part(carried[name], base.shapes[name]), dtypes[name]) for name in names]
        with atomic(folder) as draft:
            draft.mkdir()
            file_bytes = inf if stem == peft.STEM else FILE_BYTES  # PEFT reads no index
            write_safetensors(draft, entries, chain(tensors, map(base.read, names)), stem, file_bytes)
            describe(draft)
    deque(tensors, maxlen=0)  # the other ranks send their shards


def export_model(model: Model, folder: Path, describe: Describe, base: TensorSource) -> None:
    """In the training dtype, with any adapters merged in. Tensors that training never read come from `base`."""

    def merged(binding: Binding) -> Tensor:
        adapter = model.adapters.get(binding.weight.name)
        return binding.parameter if adapter is None else binding.parameter.float() + adapter.update()

    tensors = gather(model, model.spec.weights, merged, model.dtype)
    carried = {name: name for name in base.shapes if model.spec.carries(name)}
    _write(folder, model.spec.parts, model.dtype, tensors, describe, "model", base, carried)


def export_adapter(
    model: Model,
    folder: Path,
    describe: Describe,
    base: TensorSource,
    base_model: str,
    pissa_start: Mapping[str, Tensor],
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
    if peft.ties_trained_embedding(lora, spec):
        head = Part(spec.loaded_head_name, spec.embedding.parts[0].shape)
        weights.append(replace(spec.embedding, parts=(head,)))

    def describe_adapter(draft: Path) -> None:
        describe(draft)
        (draft / "config.json").unlink()  # or loaders would take the folder for a whole model
        write_json(draft / peft.CONFIG, peft.adapter_config(lora, spec, base_model))

    parts = [peft.stored_part(part, spec) for weight in weights for part in weight.parts]
    inside = tuple(f"{module}." for module in peft.whole_modules(lora, spec))  # PEFT wants these complete
    idle = (part for part in spec.idle if part.loaded_name.startswith(inside) and part.name in base.shapes)
    carried = {part.name: peft.stored_part(part, spec).name for part in idle}
    tensors = gather(model, weights, factor, model.dtype)
    _write(folder, parts, model.dtype, tensors, describe_adapter, peft.STEM, base, carried)
