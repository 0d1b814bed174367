"""Describe rotary position embedding (RoPE), and compute its tables."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Rotary:
    """A rotary spec says which channels of a head turn, how fast, and with which of a token's positions.

    With n frequencies, channel i pairs with channel i + n, and any after the first 2n do not turn.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0  # YaRN's attention factor, which multiplies cos and sin as in Transformers
    axes: tuple[int, ...] = ()  # M-RoPE: whether each frequency follows time, height or width

    def tables(self, positions: NDArray[np.number], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return RoPE's cos and sin as [S, B, n] in fp32, for a microbatch's positions."""
        from megatron_ext.parallel.transfers import to_device

        return self.tables_at(to_device(positions.T.copy(), device).float())

    def tables_at(self, by_token: Tensor) -> tuple[Tensor, Tensor]:
        """Return those tables for fp32 positions that are on the device, as [S, B] or [S, B, 3]."""
        frequencies, axes = _on_device(self, by_token.device)
        angles = (by_token[..., axes] if by_token.ndim == 3 else by_token[..., None]) * frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale

    def plain(self, x: Tensor) -> Tensor:
        """Apply RoPE in plain PyTorch to x [heads, tokens, head_dim], for a text that starts at position 0."""
        import torch

        pairs = len(self.frequencies)
        angles = torch.arange(x.shape[1])[:, None] * torch.tensor(self.frequencies)
        turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * (1j * angles).exp() * self.scale
        return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)


@cache
def _on_device(rotary: Rotary, device: torch.device) -> tuple[Tensor, Tensor]:
    from megatron_ext.parallel.transfers import to_device

    frequencies = np.array(rotary.frequencies, np.float32)
    return to_device(frequencies, device), to_device(np.array(rotary.axes, np.int64), device)
