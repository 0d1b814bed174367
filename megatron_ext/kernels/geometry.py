"""Who attends to whom in a microbatch, in the forms that attention kernels take. Each is built once for all layers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ext.parallel.transfers import to_device


@dataclass(frozen=True)
class SharedKeys:
    """Flash attention gives each segment its own run of key rows, so a shared prefix is repeated."""

    tokens: Tensor  # [key rows]: the token that each row copies
    # The inverse, for backward: token t was copied to rows[starts[t] : starts[t + 1]].
    rows: Tensor  # [key rows]
    starts: Tensor  # [tokens + 1]


@dataclass(frozen=True)
class VarlenIndex:
    """Segments as flash attention takes them."""

    query_bounds: Tensor  # [segments + 1], int32
    key_bounds: Tensor  # the same tensor where no prefix is shared, which lets torch take cuDNN
    longest_query: int
    longest_key: int
    shared: SharedKeys | None = None  # None where no prefix is shared


def _bounds(lengths: NDArray[np.int64], device: torch.device) -> Tensor:
    return to_device(np.r_[0, lengths.cumsum()].astype(np.int32), device)


@dataclass(frozen=True)
class Geometry:
    """What the decoder's attention knows of a microbatch."""

    cos: Tensor  # [S, B, pairs of channels that rotate], fp32
    sin: Tensor
    segments: NDArray[np.int64] | None  # packed: see `Microbatch.segments`
    mask: Tensor | None = None  # stacked: [B, 1, S, S]
    window: int | None = None  # packed: a query sees this many tokens of its conversation, itself included

    @cached_property
    def varlen(self) -> VarlenIndex:
        assert self.segments is not None
        device = self.cos.device
        lengths = self.segments[:, 1]
        key_lengths = lengths + self.segments[:, 3]
        if not self.segments[:, 3].any():
            return Segments(lengths.tolist(), device).varlen
        tokens = np.concatenate([np.r_[p : p + m, s : s + n] for s, n, p, m in self.segments])
        rows = np.argsort(tokens, kind="stable")
        shared = SharedKeys(
            to_device(tokens.astype(np.int32), device),
            to_device(rows.astype(np.int32), device),
            _bounds(np.bincount(tokens), device),
        )
        bounds = _bounds(lengths, device), _bounds(key_lengths, device)
        return VarlenIndex(*bounds, int(lengths.max()), int(key_lengths.max()), shared)


@dataclass(frozen=True)
class Segments:
    """Runs of rows that attend only within themselves, as an encoder's do."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def varlen(self) -> VarlenIndex:
        bounds = _bounds(np.array(self.lengths), self.device)
        return VarlenIndex(bounds, bounds, max(self.lengths), max(self.lengths))
