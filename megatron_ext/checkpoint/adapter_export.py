"""Writes a stored adapter, or a checkpoint's, as the PEFT folder that a run would export. One process does it."""

from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.checkpoint.containers.safetensors_files import write_file
from megatron_ext.checkpoint.formats import peft
from megatron_ext.checkpoint.formats.merged import Merged
from megatron_ext.checkpoint.tensors import TensorSource
from megatron_ext.models.weights import Part
from megatron_ext.util.digests import file_digest, file_digests

FILE = f"{peft.STEM}.safetensors"


class AdapterFile:
    """A `TensorSource` of what the file of `model`'s adapter holds, under PEFT's names and in the file's order."""

    def __init__(self, model: Merged, dtype: torch.dtype) -> None:
        adapter = model.adapter
        assert adapter is not None
        spec = model.spec
        self.files = model.files
        self.dtypes: dict[str, torch.dtype] = {}
        self._homes: dict[str, tuple[TensorSource, str]] = {}
        for weight in peft.stored_weights(adapter.lora, spec):
            for part in weight.parts:
                is_embedding = weight.name == spec.embedding.name  # under either name, if it is tied
                own = spec.embedding.parts[0] if is_embedding else part
                for name in peft.stored_names(part, spec):
                    self._homes[name] = adapter, own.name
                    self.dtypes[name] = dtype
        carried = peft.carried_names(adapter.lora, spec, model.base.shapes)
        stored = {name: model.base.read(name, 0, 0, 0).dtype for name in carried}
        for name in sorted(carried, key=lambda name: -stored[name].itemsize):  # so that each stays aligned
            self._homes[carried[name]] = model.base, name
            self.dtypes[carried[name]] = stored[name]
        self.shapes = {name: source.shapes[own] for name, (source, own) in self._homes.items()}

    def read(self, name: str, axis: int = 0, start: int = 0, stop: int | None = None) -> Tensor:
        source, own = self._homes[name]
        return source.read(own, axis, start, stop)

    def write(self, folder: Path) -> None:
        entries = [(Part(name, self.shapes[name]), dtype) for name, dtype in self.dtypes.items()]
        write_file(folder / FILE, entries, map(self.read, self.dtypes))


def write_merged_mark(model: Merged, folder: Path) -> None:
    """So that a later run does not apply the adapter a second time. A checkpoint's is the one its run exports."""
    if isinstance(model.adapter, peft.StoredAdapter):
        mark = file_digests(model.adapter.files[:1])[0]
    else:
        assert model.adapter and model.adapter.origin
        AdapterFile(model, model.adapter.origin.torch_dtype).write(folder)
        mark = file_digest(folder / FILE)
        (folder / FILE).unlink()
    (folder / peft.MERGED_MARK).write_text(mark + "\n")
