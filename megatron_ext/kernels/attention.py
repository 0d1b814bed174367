"""Rotary embedding and attention for both microbatch forms. The packed form never builds an S x S mask."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from megatron_ext.kernels import _cpu, native
from megatron_ext.kernels.device import to_device


@dataclass(frozen=True)
class VarlenIndex:
    """Segments as flash attention takes them: each has its own run of keys, a borrowed prefix repeated."""

    query_bounds: Tensor  # [segments + 1]
    key_bounds: Tensor  # [segments + 1]
    keys: Tensor | None  # the token behind each key; None where no prefix is borrowed
    longest_query: int
    longest_key: int


@dataclass(frozen=True)
class Geometry:
    """What attention knows of a microbatch."""

    cos: Tensor  # [S, B, width / 2], fp32
    sin: Tensor
    segments: NDArray[np.int64] | None  # packed: see `Microbatch.segments`
    mask: Tensor | None = None  # stacked: [B, 1, S, S]

    @cached_property
    def varlen(self) -> VarlenIndex:
        assert self.segments is not None
        lengths, key_lengths = self.segments[:, 1], self.segments[:, 1] + self.segments[:, 3]
        keys = np.concatenate([np.r_[p : p + m, s : s + n] for s, n, p, m in self.segments])
        query_bounds, key_bounds = (
            to_device(np.r_[0, sizes.cumsum()].astype(np.int32), self.cos.device)
            for sizes in (lengths, key_lengths)
        )
        gather = to_device(keys, self.cos.device) if len(keys) > lengths.sum() else None
        return VarlenIndex(query_bounds, key_bounds, gather, int(lengths.max()), int(key_lengths.max()))


class _NativeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, segments: Tensor) -> Tensor:
        tokens, groups, slots, width = qkv.shape
        out = qkv.new_empty(tokens, groups * (slots - 2), width)
        lse = torch.empty(tokens, groups * (slots - 2))
        native.call(_cpu.attention, qkv, cos, sin, segments, out, lse)
        ctx.save_for_backward(qkv, cos, sin, segments, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None, None]:
        saved = ctx.saved_tensors
        dqkv = torch.empty_like(saved[0])
        native.call(_cpu.attention_backward, *saved, dout.contiguous(), dqkv)
        return dqkv, None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [..., heads, width]; cos and sin are [..., width / 2]."""
    first, second = x.chunk(2, -1)
    cos, sin = cos.unsqueeze(-2).to(x.dtype), sin.unsqueeze(-2).to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _flash(query: Tensor, key: Tensor, value: Tensor, index: VarlenIndex) -> Tensor:
    """All are [tokens, heads, width]. With more keys than queries, flash aligns the causal edge bottom-right."""
    from torch.nn.attention.varlen import varlen_attn

    if index.keys is not None:
        key, value = key[index.keys], value[index.keys]
    bounds = index.query_bounds, index.key_bounds, index.longest_query, index.longest_key
    out = varlen_attn(query, key, value.contiguous(), *bounds, window_size=(-1, 0), enable_gqa=True)
    assert isinstance(out, Tensor)
    return out


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
    """All are [S, B, heads, width]. KV heads are repeated, as the memory-efficient CUDA kernel requires."""
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask).permute(2, 0, 1, 3)


def _by_segment(query: Tensor, key: Tensor, value: Tensor, segments: NDArray[np.int64]) -> Tensor:
    outputs = []
    for start, length, prefix_start, prefix_length in segments.tolist():
        own, prefix = slice(start, start + length), slice(prefix_start, prefix_start + prefix_length)
        keys, values = (torch.cat([x[prefix], x[own]]) for x in (key, value))
        outputs.append(_sdpa(query[own], keys, values, causal_lower_right(length, len(keys))))
    return torch.cat(outputs)


def has_flash(qkv: Tensor) -> bool:
    """The last axis is a head's width, which the variable-length kernel does not pad."""
    accepted = qkv.element_size() == 2 and qkv.shape[-1] % 8 == 0 and qkv.shape[-1] <= 256
    return qkv.is_cuda and accepted and torch.cuda.get_device_capability(qkv.device) >= (8, 0)


def attend(qkv: Tensor, geometry: Geometry) -> Tensor:
    """[S, B, KV groups, query heads per group + 2, width] to [S, B, heads * width]."""
    cos, sin, segments = geometry.cos, geometry.sin, geometry.segments
    if segments is not None and native.supports(qkv):
        out = _NativeAttention.apply(qkv.squeeze(1).contiguous(), cos, sin, torch.from_numpy(segments))
        return out.flatten(1).unsqueeze(1)
    query, key, value = qkv.split([qkv.shape[3] - 2, 1, 1], 3)
    query = rotate(query.flatten(2, 3), cos, sin)
    key = rotate(key.squeeze(3), cos, sin)
    value = value.squeeze(3)
    if segments is None:
        return _sdpa(query, key, value, geometry.mask).flatten(2)
    if has_flash(qkv):
        return (
            _flash(query.squeeze(1), key.squeeze(1), value.squeeze(1), geometry.varlen)
            .flatten(1)
            .unsqueeze(1)
        )
    return _by_segment(query, key, value, segments).flatten(2)
