"""Attend to a paged cache with torch's batched matmuls, which on a CPU are several times as fast as its attention.

Rows of about the same length form a chunk, so that little is padding and its copy of the keys stays in the processor's
cache. Values are summed where they lie. The indices are made once for all the layers of a step.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernels.cache import KeyPages, Step

_CHUNK_BYTES = 1 << 20  # of a chunk's keys, for each thread
_LARGE_SCORE = 16.0  # below it, bf16 is off by at most 1/32


class _Chunk(NamedTuple):
    rows: Tensor  # [rows]: which of the step's it has
    pages: Tensor  # [rows * width]
    mask: Tensor  # [rows, 1, tokens]: 0 at a token that is seen, and otherwise -inf
    # For each row and query head, its tokens' places in a pool that is flattened to [places * KV heads, head_dim].
    places: Tensor
    starts: Tensor  # [rows * heads]: where each one's places begin


class _Division(NamedTuple):
    chunks: list[_Chunk]
    original_order: Tensor  # where each of the step's rows lies among the chunks'
    diagonal: Tensor  # [KV heads, 1, KV heads, 1]: an identity matrix


_divisions: WeakKeyDictionary[Step, dict[object, _Division]] = WeakKeyDictionary()


def _divide(step: Step, keys: Tensor, heads: int, window: int | None) -> _Division:
    _, page_size, kv_heads, _ = keys.shape
    lengths = step.lengths.numpy()
    first_seen = np.maximum(lengths - (window or lengths), 0)
    first_page = first_seen // page_size
    last_page = (lengths - 1) // page_size
    widths = last_page - first_page + 1
    chunk_pages = _CHUNK_BYTES * torch.get_num_threads() // keys[0].nbytes
    index_type = torch.int32 if keys[..., 0].numel() < 2**31 else torch.int64
    kv_head_of = torch.arange(heads, dtype=index_type)[:, None] // (heads // kv_heads)
    left = np.argsort(-widths, kind="stable")
    chunks = []
    while len(left):
        width = int(widths[left[0]])
        rows, left = np.split(left, [max(1, chunk_pages // width)])
        columns = np.minimum(first_page[rows, None] + np.arange(width), last_page[rows, None])
        pages = torch.from_numpy(step.table.numpy()[rows[:, None], columns]).to(index_type)
        tokens = first_page[rows, None] * page_size + np.arange(width * page_size)
        is_seen = (tokens >= first_seen[rows, None]) & (tokens < lengths[rows, None])
        mask = torch.from_numpy(np.where(is_seen, 0, -np.inf)[:, None]).to(keys.dtype)
        by_token = pages[..., None] * page_size + torch.arange(page_size, dtype=index_type)
        places = (by_token.view(len(rows), 1, -1) * kv_heads + kv_head_of).flatten()
        starts = torch.arange(0, len(places), width * page_size, dtype=index_type)
        chunks.append(_Chunk(torch.from_numpy(rows), pages.flatten(), mask, places, starts))
    original_order = torch.cat([chunk.rows for chunk in chunks]).argsort()
    return _Division(chunks, original_order, torch.eye(kv_heads, dtype=keys.dtype)[:, None, :, None])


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
    rows, heads, head_dim = query.shape
    kind = pages.keys.shape, heads, window
    known = _divisions.setdefault(step, {})
    if kind not in known:
        known[kind] = _divide(step, pages.keys, heads, window)
    chunks, original_order, diagonal = known[kind]
    # With zeros in the other KV heads' channels, a query can meet whole pages, which are quick to copy.
    spread = (query.reshape(rows, len(diagonal), -1, 1, head_dim) * diagonal).view(rows, heads, -1)
    values = pages.values.view(-1, head_dim)
    mixed = []
    for chunk in chunks:
        key = pages.keys.index_select(0, chunk.pages).view(len(chunk.rows), -1, spread.shape[2]).mT
        weights = _scores(spread.index_select(0, chunk.rows), key, chunk.mask, scale).softmax(2).view(-1)
        mixed.append(
            F.embedding_bag(chunk.places, values, chunk.starts, mode="sum", per_sample_weights=weights)
        )
    return torch.cat(mixed).view(query.shape).index_select(0, original_order)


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
