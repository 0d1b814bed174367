"""Safetensors files, read by slice and written as a stream."""

import json
import struct
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_ext import progress
from megatron_ext.errors import InputError
from megatron_ext.files import read_json, write_json
from megatron_ext.models.weights import Part

FILE_BYTES = 5 * 10**9
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

Entry = tuple[Part, torch.dtype]


class Safetensors:
    """A `TensorSource` over `STEM.safetensors`, or over the files that its index lists."""

    def __init__(self, folder: Path, stem: str = "model") -> None:
        single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        if single.exists():
            self.files = [single]
        elif index.exists():
            names = {Path(str(name)).name for name in read_json(index).get("weight_map", {}).values()}
            self.files = [folder / name for name in sorted(names)]
        else:
            pickled = (
                "; its .bin files are pickles, so save it again as safetensors"
                if any(folder.glob("*.bin"))
                else ""
            )
            raise InputError(f"{folder} has no {single.name} or {index.name}{pickled}")
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._homes: dict[str, Path] = {}
        for path in self.files:
            self._add(path)

    def _add(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    stored = file.get_slice(name)
                    if stored.get_dtype() not in _DTYPES:
                        raise InputError(
                            f"{path}: {name} is stored as {stored.get_dtype()}; use unquantized weights"
                        )
                    self.shapes[name] = tuple(stored.get_shape())
                    self.dtypes[name] = _DTYPES[stored.get_dtype()]
                    self._homes[name] = path
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is missing or damaged ({error}); download or copy it again") from None

    def read(self, name: str, axis: int = 0, start: int = 0, stop: int | None = None) -> Tensor:
        with safe_open(self._homes[name], "pt") as file:  # opened each time, so that no pages stay mapped
            if not self.shapes[name]:
                return file.get_tensor(name)
            return file.get_slice(name)[(*[slice(None)] * axis, slice(start, stop))]


def _bytes(entry: Entry) -> int:
    return prod(entry[0].shape) * entry[1].itemsize


def _write_file(path: Path, entries: Sequence[Entry], tensors: Iterator[Tensor]) -> None:
    # The library's writer wants all of a file's tensors in memory at once.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for part, dtype in entries:
        start, end = end, end + _bytes((part, dtype))
        header[part.name] = {"dtype": _CODES[dtype], "shape": part.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for part, dtype in entries:
            tensor = next(tensors)
            assert tensor.shape == part.shape, part.name
            file.write(tensor.detach().to("cpu", dtype).contiguous().view(-1).view(torch.uint8).numpy().data)
            progress.tick()


def write_safetensors(
    folder: Path,
    entries: Sequence[Entry],
    tensors: Iterator[Tensor],
    stem: str = "model",
    file_bytes: float = FILE_BYTES,
) -> None:
    """`tensors` yields one for each entry, in order; only one is held at a time."""
    groups: list[list[Entry]] = [[]]
    for entry in entries:
        if groups[-1] and sum(map(_bytes, groups[-1])) + _bytes(entry) > file_bytes:
            groups.append([])
        groups[-1].append(entry)
    homes: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        name = (
            f"{stem}-{number:05d}-of-{len(groups):05d}.safetensors"
            if len(groups) > 1
            else f"{stem}.safetensors"
        )
        _write_file(folder / name, group, tensors)
        homes |= {part.name: name for part, _ in group}
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(map(_bytes, entries))}, "weight_map": homes}
        write_json(folder / f"{stem}.safetensors.index.json", index)
