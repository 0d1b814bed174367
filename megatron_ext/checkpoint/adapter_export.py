"""Writes a live model's adapters as a PEFT folder."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.checkpoint.export import Contents, write_folder
from megatron_ext.checkpoint.formats import peft
from megatron_ext.checkpoint.formats.description import Description
from megatron_ext.checkpoint.tensors import TensorSource
from megatron_ext.models.model import Binding, Model
from megatron_ext.models.weights import Part
from megatron_ext.util import progress
from megatron_ext.util.files import write_json


def export_adapter(
    model: Model,
    folder: Path,
    description: Description,
    base: TensorSource,
    base_model: tuple[str, str | None],
    pissa_start: Mapping[str, Tensor],
) -> None:
    """An adapter for the original base model, whichever way it was initialised.

    `base_model` is its folder or repository, and any revision.
    """
    assert model.lora is not None
    spec = model.spec
    lora = peft.doubled(model.lora) if pissa_start else model.lora

    def factor(binding: Binding) -> Tensor:
        now = binding.parameter
        start = pissa_start.get(binding.weight.name)
        if start is None:
            return now
        is_a = binding.weight.parts[0].name.endswith("lora_A.weight")
        return torch.cat([now, start]) if is_a else torch.cat([now, -start], 1)

    weights = lora.trained_weights(spec)
    if peft.ties_trained_embedding(lora, spec):
        head = Part(spec.loaded_head_name, spec.embedding.parts[0].shape)
        weights.append(replace(spec.embedding, parts=(head,)))

    def describe_adapter(draft: Path) -> None:
        description.write(draft)
        (draft / "config.json").unlink()  # or loaders would take the folder for a whole model
        write_json(draft / peft.CONFIG, peft.adapter_config(lora, spec, *base_model))

    inside = tuple(f"{module}." for module in peft.whole_modules(lora, spec))  # PEFT wants these complete
    idle = (part for part in spec.idle if part.loaded_name.startswith(inside) and part.name in base.shapes)
    contents = Contents(
        weights=weights,
        value=factor,
        names=lambda part: peft.stored_names(part, spec),
        base=base,
        carried={part.name: peft.stored_part(part, spec).name for part in idle},
        stem=peft.STEM,
        file_bytes=inf,  # PEFT reads no index
    )
    write_folder(model, folder, contents, describe_adapter, able=[0])
    for note in peft.serving_notes(lora, spec):
        progress.warn(note)
