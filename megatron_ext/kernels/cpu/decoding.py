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

_CHUNK_BYTES = 1 << 20  # of a chunk's keys
_ALIGNMENT = 16  # of a chunk's tokens, so that the matmul library meets few shapes


class _Chunk(NamedTuple):
    heads: Tensor  # [rows * KV heads]: which of the step's it has
    places: Tensor  # [rows * KV heads * tokens], in a pool that is flattened to [places * KV heads, head_dim]
    mask: Tensor  # [rows * KV heads, 1, tokens]: 0 at a token that is seen, and otherwise -inf


_chunks: WeakKeyDictionary[Step, dict[object, list[_Chunk]]] = WeakKeyDictionary()


def _divide(step: Step, keys: Tensor, window: int | None) -> list[_Chunk]:
    _, page_size, kv_heads, head_dim = keys.shape
    lengths = step.lengths.numpy()
    table = step.table.numpy()
    seen = np.minimum(lengths, window or lengths)
    left = np.argsort(-seen, kind="stable")
    heads = np.arange(kv_heads)
    chunks = []
    while len(left):
        width = int(seen[left[0]] + -seen[left[0]] % _ALIGNMENT)
        rows, left = np.split(left, [max(1, _CHUNK_BYTES // (width * kv_heads * head_dim * keys.itemsize))])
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
    return chunks


def paged_attention(query: Tensor, pages: KeyPages, step: Step, scale: float, window: int | None) -> Tensor:
    """Compute `PlainBackend.paged_attention`."""
    rows, _, head_dim = query.shape
    kind = pages.keys.shape[1:], window
    known = _chunks.setdefault(step, {})
    if kind not in known:
        known[kind] = _divide(step, pages.keys, window)
    queries = query.reshape(rows * pages.keys.shape[2], -1, head_dim)
    keys = pages.keys.view(-1, head_dim)
    values = pages.values.view(-1, head_dim)
    mixed = torch.empty_like(queries)
    for heads, places, mask in known[kind]:
        grouped = queries.index_select(0, heads)
        key = keys.index_select(0, places).view(len(heads), -1, head_dim).mT
        scores = torch.baddbmm(mask, grouped, key, alpha=scale)
        if query.itemsize < 4:
            # Large scores have lost digits. Less their maximum, which the matmul subtracts in fp32, they keep them.
            scores = torch.baddbmm(mask - scores.amax(2, keepdim=True), grouped, key, alpha=scale)
        del key
        value = values.index_select(0, places).view(len(heads), -1, head_dim)
        mixed.index_copy_(0, heads, torch.bmm(scores.softmax(2), value))
    return mixed.view(query.shape)
