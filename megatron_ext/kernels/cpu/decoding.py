"""Attend to a paged cache with torch's batched matmuls, which on a CPU are several times as fast as its attention.

Rows of about the same length are gathered together, so that little is padding and the copies stay in the processor's
cache. The indices are made once for all the layers of a step.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from megatron_ext.kernels.cache import KeyPages, Step

_CHUNK_BYTES = 1 << 21  # of a chunk's keys, for each thread
_LARGE_SCORE = 16.0
_ALIGNMENT = 16  # of a chunk's tokens, so that the matmul library meets few shapes


class _Chunk(NamedTuple):
    heads: Tensor  # [rows * KV heads]: which of the step's it has
    places: Tensor  # [rows * KV heads * tokens], in a pool that is flattened to [places * KV heads, head_dim]
    mask: Tensor  # [rows * KV heads, 1, tokens]: 0 at a token that is seen, and otherwise -inf


class _Division(NamedTuple):
    chunks: list[_Chunk]
    original_order: Tensor  # where each of the step's heads lies among the chunks'


_divisions: WeakKeyDictionary[Step, dict[object, _Division]] = WeakKeyDictionary()


def _divide(step: Step, keys: Tensor, window: int | None) -> _Division:
    _, page_size, kv_heads, head_dim = keys.shape
    lengths = step.lengths.numpy()
    table = step.table.numpy()
    seen = np.minimum(lengths, window or lengths)
    left = np.argsort(-seen, kind="stable")
    heads = np.arange(kv_heads)
    chunk_tokens = _CHUNK_BYTES * torch.get_num_threads() // (kv_heads * head_dim * keys.itemsize)
    chunks = []
    while len(left):
        width = int(seen[left[0]] + -seen[left[0]] % _ALIGNMENT)
        rows, left = np.split(left, [max(1, chunk_tokens // width)])
        back = np.minimum(np.arange(width), seen[rows, None] - 1)  # padding repeats the last token
        pages, offsets = np.divmod((lengths - seen)[rows, None] + back, page_size)
        places = table[rows[:, None], pages].astype(np.int64) * page_size + offsets
        mask = np.where(np.arange(width) < seen[rows, None], 0, -np.inf).repeat(kv_heads, 0)
        chunks.append(
            _Chunk(
                torch.from_numpy((rows[:, None] * kv_heads + heads).ravel()),
                torch.from_numpy((places[:, None] * kv_heads + heads[:, None]).ravel()),
                torch.from_numpy(mask[:, None]).to(keys.dtype),
            )
        )
    return _Division(chunks, torch.cat([chunk.heads for chunk in chunks]).argsort())


def _scores(query: Tensor, key: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Return masked scores, up to a constant for each query.

    Large ones lose digits in bf16. They are then formed again less their maximum, which the matmul subtracts in fp32.
    """
    scores = torch.baddbmm(mask, query, key, alpha=scale)
    if scores.dtype == torch.float32:
        return scores
    highest = scores.float().amax(2, keepdim=True)
    if np.abs(highest.numpy()).max() < _LARGE_SCORE:
        return scores
    return torch.baddbmm(mask - highest.to(mask.dtype), query, key, alpha=scale)


def paged_attention(query: Tensor, pages: KeyPages, step: Step, scale: float, window: int | None) -> Tensor:
    """Compute `PlainBackend.paged_attention`."""
    rows, _, head_dim = query.shape
    kind = pages.keys.shape[1:], window
    known = _divisions.setdefault(step, {})
    if kind not in known:
        known[kind] = _divide(step, pages.keys, window)
    queries = query.reshape(rows * pages.keys.shape[2], -1, head_dim)
    keys = pages.keys.view(-1, head_dim)
    values = pages.values.view(-1, head_dim)
    chunks, original_order = known[kind]
    mixed = []
    for heads, places, mask in chunks:
        grouped = queries.index_select(0, heads)
        key = keys.index_select(0, places).view(len(heads), -1, head_dim).mT
        scores = _scores(grouped, key, mask, scale)
        del key
        value = values.index_select(0, places).view(len(heads), -1, head_dim)
        mixed.append(torch.bmm(scores.softmax(2), value))
    return torch.cat(mixed).index_select(0, original_order).view(query.shape)


def split_rotated(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `PlainBackend.split_rotated` without gradients: in place, and for queries and keys at once."""
    pairs = cos.shape[-1]
    cos = cos.reshape(-1, 1, 1, pairs)
    sin = sin.reshape(-1, 1, 1, pairs)
    qkv = qkv.flatten(0, 1)
    turned = qkv[:, :, :-1].to(torch.promote_types(qkv.dtype, torch.float32), copy=True)
    first = turned[..., :pairs]
    second = turned[..., pairs : 2 * pairs]
    moved = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    torch.addcmul(moved, second, cos, out=second)
    query = turned[:, :, :-1].to(qkv.dtype).flatten(1, 2)
    return query, turned[:, :, -1].to(qkv.dtype), qkv[:, :, -1]
