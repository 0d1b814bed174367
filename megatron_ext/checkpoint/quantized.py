"""A model's weights as `--quantize` leaves them. Each Hugging Face tensor is quantized whole, and then sliced."""

from collections.abc import Iterable
from itertools import groupby

import torch
from torch import Tensor

from megatron_ext.checkpoint.tensors import TensorSource, read_by_rows, stored_codes
from megatron_ext.kernels.packed import PackedWeight
from megatron_ext.kernels.quantization import Codes, quantize, reuse
from megatron_ext.models.quantized import is_quantizable
from megatron_ext.models.spec import ModelSpec
from megatron_ext.models.weights import Slice
from megatron_ext.options.weights import Scheme
from megatron_ext.util import progress

_HOST = torch.device("cpu")


class Quantized:
    """A `TensorSource`. A quantized tensor reads as the fp32 values that its codes stand for."""

    def __init__(self, base: TensorSource, spec: ModelSpec, scheme: Scheme) -> None:
        self.base = base
        self.scheme = scheme
        self.files = base.files
        self.shapes = base.shapes
        self._names = {part.name for weight in filter(is_quantizable, spec.weights) for part in weight.parts}
        self._latest: dict[str, Codes] = {}  # a merge reads one tensor in many ranges of rows

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_latest": {}}

    def _codes(self, name: str, device: torch.device) -> Codes:
        """A checkpoint's own if they suit the scheme, so that nothing is rounded twice."""
        stored = stored_codes(self.base, name)
        kept = reuse(stored, self.scheme) if stored else None
        return kept or quantize(self.base.read(name).to(device), self.scheme)

    def _rows(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._latest:
            self._latest = {name: self._codes(name, _HOST)}
        return self._latest[name].rows(start, stop)

    def read(self, name: str, axis: int = 0, start: int = 0, stop: int | None = None) -> Tensor:
        if name not in self._names:
            return self.base.read(name, axis, start, stop)
        return read_by_rows(lambda *rows: self._rows(name, *rows), self.shapes[name], axis, start, stop)

    def read_shard(self, slices: Iterable[Slice], local: PackedWeight) -> None:
        """Fills one rank's weight. Only one tensor is dense at a time."""
        for part, pieces in groupby(slices, key=lambda piece: piece.part):
            whole = self._codes(part.name, local.codes.device)
            for piece in pieces:
                rows, columns = (
                    range(piece.start, piece.stop) if axis == piece.axis else range(size)
                    for axis, size in enumerate(part.shape)
                )
                cut = PackedWeight.cut(whole, self.scheme, rows, columns, local.dtype)
                for home, values in zip(local.tensors, cut.tensors, strict=True):
                    piece.write(home, values)
            progress.tick()
