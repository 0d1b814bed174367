"""megatron-core's `torch_dist` container: PyTorch's distributed checkpoint, `metadata.json` and `common.pt`.

Written and read here a block at a time. The stock saver holds the whole state and starts helper processes
that outlive a kill; the stock loader unpickles whatever the folder holds.
"""

import io
import os
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megatron_ext import progress
from megatron_ext.checkpoint.pickles import Unpickler
from megatron_ext.errors import InputError
from megatron_ext.files import write_json

METADATA = ".metadata"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """A box within a named tensor, and where its bytes are."""

    name: str
    whole: Shape
    dtype: torch.dtype
    offsets: Shape
    sizes: Shape
    file: str
    position: int
    length: int


def write_blocks(folder: Path, rank: int, boxes: Iterable[tuple[str, Shape, Shape, Tensor]]) -> list[Block]:
    """Writes one rank's (name, whole shape, offsets, values) boxes."""
    blocks = []
    path = folder / f"__{rank}_0.distcp"
    with path.open("wb") as file:
        for name, whole, offsets, values in boxes:
            stream = io.BytesIO()
            # A copy, or torch would save all of the storage that the box is a view of.
            torch.save(values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format), stream)
            place = path.name, file.tell(), file.write(stream.getbuffer())
            blocks.append(Block(name, whole, values.dtype, offsets, tuple(values.shape), *place))
            progress.tick()
        file.flush()
        os.fsync(file.fileno())
    return blocks


def write_index(folder: Path, blocks: Iterable[Block], common: Mapping[str, Any]) -> None:
    """Completes a checkpoint from the blocks of all ranks."""
    tensors: dict[str, Any] = {}
    storage = {}
    for block in blocks:
        empty = dcp.TensorStorageMetadata(dcp.TensorProperties(block.dtype), torch.Size(block.whole), [])
        chunks = tensors.setdefault(block.name, empty).chunks
        place = _StorageInfo(block.file, block.position, block.length)
        storage[dcp.MetadataIndex(block.name, block.offsets, len(chunks))] = place
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(block.offsets), torch.Size(block.sizes)))
    (folder / METADATA).write_bytes(pickle.dumps(dcp.Metadata(tensors, {}, storage)))
    stream = io.BytesIO()
    torch.save(dict(common), stream)
    (folder / "common.pt").write_bytes(stream.getbuffer())
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    write_json(folder / "metadata.json", backends | {"common_backend": "torch", "common_backend_version": 1})


def _read_index(folder: Path) -> dict[str, list[Block]]:
    with (folder / METADATA).open("rb") as file:
        metadata = Unpickler(file).load()
    places = {
        (index.fqn, tuple(getattr(index, "offset", None) or ())): place
        for index, place in metadata.storage_data.items()
    }
    blocks: dict[str, list[Block]] = {}
    for name, tensor in metadata.state_dict_metadata.items():
        for chunk in getattr(tensor, "chunks", ()):  # entries without chunks are pickled objects, not tensors
            place, dtype = places[name, tuple(chunk.offsets)], tensor.properties.state[0]
            box = tuple(tensor.size), dtype, tuple(chunk.offsets), tuple(chunk.sizes)
            stored = Path(place.relative_path).name, place.offset, place.length
            blocks.setdefault(name, []).append(Block(name, *box, *stored))
    return blocks


class TorchDist:
    """A `TensorSource` over the stored names, whatever layout wrote them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.blocks = _read_index(folder)
        except Exception as error:  # a damaged pickle can fail in any way
            raise InputError(
                f"{folder / METADATA} is missing or damaged ({error!r}); use another checkpoint"
            ) from None
        self.shapes = {name: blocks[0].whole for name, blocks in self.blocks.items()}
        ends: dict[str, int] = {}
        for block in (block for blocks in self.blocks.values() for block in blocks):
            ends[block.file] = max(ends.get(block.file, 0), block.position + block.length)
        for name, end in ends.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size < end:
                raise InputError(f"{folder / name} is missing or cut short; use another checkpoint")
        self.files = [folder / name for name in [METADATA, *sorted(ends)]]

    def _values(self, block: Block) -> Tensor:
        with (self.folder / block.file).open("rb") as file:
            file.seek(block.position)
            stream = io.BytesIO(file.read(block.length))
        try:
            return torch.load(stream, map_location="cpu", weights_only=True).reshape(block.sizes)
        except Exception:
            raise InputError(
                f"{self.folder / block.file}: {block.name} is damaged; use another checkpoint"
            ) from None

    def read_box(self, name: str, ranges: Mapping[int, tuple[int, int]]) -> Tensor:
        """`ranges` maps an axis to [start, stop); other axes are read whole."""
        box = [ranges.get(axis, (0, size)) for axis, size in enumerate(self.shapes[name])]
        result, filled = (
            torch.empty([stop - start for start, stop in box], dtype=self.blocks[name][0].dtype),
            0,
        )
        for block in self.blocks[name]:
            edges = list(zip(box, block.offsets, block.sizes, strict=True))
            common = [(max(start, at), min(stop, at + size), start, at) for (start, stop), at, size in edges]
            if all(low < high for low, high, _, _ in common):
                target = result[tuple(slice(low - start, high - start) for low, high, start, _ in common)]
                target.copy_(
                    self._values(block)[tuple(slice(low - at, high - at) for low, high, _, at in common)]
                )
                filled += target.numel()
        if filled != result.numel():
            raise InputError(f"{self.folder} holds only a part of {name}; use another checkpoint")
        return result

    def read(self, name: str, axis: int = 0, start: int = 0, stop: int | None = None) -> Tensor:
        return self.read_box(name, {axis: (start, self.shapes[name][axis] if stop is None else stop)})
