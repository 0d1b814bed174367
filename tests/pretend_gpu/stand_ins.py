"""Provide CPU versions of the operators that only CUDA has, with the real ones' rules for their arguments."""

from itertools import pairwise
from typing import NamedTuple

import torch

_library = []  # the registrations last as long as this does
page_multiple = 256  # FlashAttention 2's


class _Settings(NamedTuple):
    """`_Settings` says which keys a query sees, and how its scores are scaled."""

    causal: bool
    bottom_right: (
        bool  # flash puts the last query at the last key, and cuDNN the first query at the first key
    )
    left: int | None  # the keys that a query sees before its position; None is all
    scale: float


def _segments(query, key, value, query_bounds, key_bounds, settings):
    """Yield each segment's query rows and key rows, its Q, K and V as [heads, rows, width], and its probabilities."""
    assert query.dtype == key.dtype == value.dtype and query.element_size() == 2
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert all(tensor.stride(-1) == 1 for tensor in (query, key, value)) and query.shape[-1] % 8 == 0
    assert query.shape[-1] == key.shape[-1] == value.shape[-1]
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    repeats = query.shape[1] // key.shape[1]
    for rows, columns in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        rows, columns = slice(*rows), slice(*columns)
        q = query[rows].transpose(0, 1).float()
        k, v = (x[columns].transpose(0, 1).float().repeat_interleave(repeats, 0) for x in (key, value))
        scores = q @ k.mT * settings.scale
        hidden = torch.full(scores.shape[1:], -torch.inf)
        diagonal = k.shape[1] - q.shape[1] if settings.bottom_right else 0
        if settings.causal:
            scores += hidden.triu(diagonal + 1)
        if settings.left is not None:
            scores += hidden.tril(diagonal - settings.left - 1)
        yield rows, columns, q, k, v, scores.softmax(-1)


def _forward(query, key, value, query_bounds, key_bounds, most_queries, most_keys, settings):
    assert query_bounds.diff().max() <= most_queries and key_bounds.diff().max() <= most_keys
    out = query.new_zeros(query.shape)
    for rows, _, _, _, v, p in _segments(query, key, value, query_bounds, key_bounds, settings):
        out[rows] = (p @ v).transpose(0, 1)
    return out, torch.zeros(query.shape[1], len(query))


def _backward(dy, query, key, value, query_bounds, key_bounds, settings):
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (query, key, value))
    for rows, columns, q, k, v, p in _segments(query, key, value, query_bounds, key_bounds, settings):
        upstream = dy[rows].transpose(0, 1).float()
        dp = upstream @ v.mT
        dscores = p * (dp - (dp * p).sum(-1, keepdim=True)) * settings.scale
        dq[rows] = (dscores @ k).transpose(0, 1)
        for total, part in ((dk, dscores.mT @ q), (dv, p.mT @ upstream)):
            total[columns] = part.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


def _flash_settings(query, causal, scale=None, window_size_left=None, window_size_right=None, **_):
    assert window_size_right in (None, -1, 0)
    left = None if window_size_left == -1 else window_size_left
    return _Settings(causal or window_size_right == 0, True, left, scale or query.shape[-1] ** -0.5)


def _cudnn_settings(query, causal, scale=None, **_):
    return _Settings(causal, False, None, scale or query.shape[-1] ** -0.5)


def _out_of_pages(key, value, query_bounds, key_bounds, seqused_k, block_table, num_splits=None, **_):
    """Return the keys and values that a paged call reads, one row's after another, and their bounds."""
    if torch.nn.attention.current_flash_attention_impl() == "FA3":
        assert key_bounds is None, "FlashAttention 3 takes no bounds with pages"
    else:
        if num_splits is not None and torch.__version__ < "2.13":
            raise RuntimeError("num_splits requires FA3")
        assert key_bounds.dtype == torch.int32 and key_bounds.shape == query_bounds.shape
        assert key.shape[1] % page_multiple == 0
        assert num_splits == 1, "FlashAttention 2 may leave rows unwritten when it splits paged keys"
    assert seqused_k.dtype == block_table.dtype == torch.int32 and key.shape == value.shape
    assert seqused_k.is_contiguous() and block_table.stride(1) == 1 and query_bounds.is_contiguous()
    assert len(seqused_k) == len(block_table) == len(query_bounds) - 1 > 0 and key.shape[3] <= 256
    is_read = torch.arange(block_table.shape[1] * key.shape[1]) < seqused_k[:, None]
    key, value = (pool[block_table].flatten(1, 2)[is_read] for pool in (key, value))
    return key, value, torch.cat([seqused_k.new_zeros(1), seqused_k.cumsum(0, dtype=torch.int32)])


def _flash(query, key, value, query_bounds, key_bounds, most_queries, most_keys, _dropout, causal, *_, **kw):
    settings = _flash_settings(query, causal, **kw)
    if kw.get("block_table") is not None:
        key, value, key_bounds = _out_of_pages(key, value, query_bounds, key_bounds, **kw)
    results = _forward(query, key, value, query_bounds, key_bounds, most_queries, most_keys, settings)
    return *results, torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _cudnn(query, key, value, _bias, query_bounds, key_bounds, most_queries, most_keys, *flags, **kw):
    causal = len(flags) > 2 and flags[2]  # arguments at their defaults are left out
    settings = _cudnn_settings(query, causal, **kw)
    results = _forward(query, key, value, query_bounds, key_bounds, most_queries, most_keys, settings)
    return *results, query_bounds, key_bounds, most_queries, most_keys, *(torch.zeros(()) for _ in range(3))


def _flash_backward(
    dy, query, key, value, _out, _lse, query_bounds, key_bounds, _q, _k, _dropout, causal, *_, **kw
):
    return _backward(dy, query, key, value, query_bounds, key_bounds, _flash_settings(query, causal, **kw))


def _cudnn_backward(dy, query, key, value, _out, _lse, _seed, _offset, _bias, *rest, **kw):
    query_bounds, key_bounds, _, _, _, causal = rest
    return _backward(dy, query, key, value, query_bounds, key_bounds, _cudnn_settings(query, causal, **kw))


def _wide_mm(a, b, out_dtype):
    assert a.dtype == b.dtype and a.element_size() == 2 and out_dtype == torch.float32
    return a.float() @ b.float()


def _wide_addmm(total, a, b, out_dtype, *, beta=1, alpha=1, out):
    assert total.dtype == out.dtype == out_dtype
    return out.copy_(beta * total + alpha * _wide_mm(a, b, out_dtype))


def install():
    library = torch.library.Library("aten", "IMPL")
    _library.append(library)
    library.impl("_flash_attention_forward", _flash, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    library.impl("_cudnn_attention_forward", _cudnn, "CPU")
    library.impl("_cudnn_attention_backward", _cudnn_backward, "CPU")
    library.impl("mm.dtype", _wide_mm, "CPU")
    library.impl("addmm.dtype_out", _wide_addmm, "CPU")
