"""Split a fused QKV and apply RoPE, in one kernel each way. The results are what flash attention takes.

A program takes some tokens of one KV group, and holds each head as its two halves. Backward writes the whole
gradient of the fused QKV.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cache import KeyPages
from megatron_ext.kernels.cuda import tiles
from megatron_ext.kernels.gradients import AutogradContext


@triton.jit
def _pairing(pairs: tl.tensor, HALF: tl.constexpr, ROTATED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each RoPE pair's first channel and the offset to its second. Unrotated channels pair among themselves."""
    first = pairs
    gap = HALF
    if ROTATED < HALF:
        first = tl.where(pairs < ROTATED, pairs, pairs + ROTATED)
        gap = tl.where(pairs < ROTATED, ROTATED, HALF - ROTATED)
    return first, gap


@triton.jit
def _load_angles(
    cosines: tl.tensor,
    sines: tl.tensor,
    tokens: tl.tensor,
    pairs: tl.tensor,
    inside: tl.tensor,
    ROTATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    rotates = inside & (pairs < ROTATED)
    cos = tl.load(cosines + tokens * ROTATED + pairs, mask=rotates, other=1.0)
    return cos, tl.load(sines + tokens * ROTATED + pairs, mask=rotates, other=0.0)


@triton.jit
def _load_halves(head: tl.tensor, inside: tl.tensor, gap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.load(head, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(head + gap, mask=inside, other=0.0).to(tl.float32)
    return first, second


@triton.jit
def _store_rotated(
    head: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    inside: tl.tensor,
    gap: tl.tensor,
) -> None:
    tl.store(head, first * cos - second * sin, mask=inside)
    tl.store(head + gap, second * cos + first * sin, mask=inside)


@triton.jit(do_not_specialize=["token_count"])
def rope_kernel(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    places: tl.tensor,
    token_count: tl.tensor,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write a fused QKV's queries, keys and values apart, with RoPE on the first ROTATED pairs of Q and K.

    Given `places`, those are the rows to which the keys and values go.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    group = tl.program_id(1)
    pairs = tl.arange(0, COLUMNS)[None, :]
    columns, gap = _pairing(pairs, HALF, ROTATED)

    inside = (rows < token_count) & (pairs < HALF)
    cos, sin = _load_angles(cosines, sines, rows, pairs, inside, ROTATED)
    source = qkv + (rows * GROUPS + group) * ((QUERIES + 2) * 2 * HALF) + columns
    target = query + (rows * GROUPS + group) * (QUERIES * 2 * HALF) + columns
    for head in range(QUERIES):
        first, second = _load_halves(source + head * 2 * HALF, inside, gap)
        _store_rotated(target + head * 2 * HALF, first, second, cos, sin, inside, gap)

    if places is not None:
        rows = tl.load(places + rows, mask=rows < token_count, other=0).to(tl.int64)
    offsets = (rows * GROUPS + group) * (2 * HALF) + columns
    first, second = _load_halves(source + QUERIES * 2 * HALF, inside, gap)
    _store_rotated(key + offsets, first, second, cos, sin, inside, gap)
    first, second = _load_halves(source + (QUERIES + 1) * 2 * HALF, inside, gap)
    tl.store(value + offsets, first, mask=inside)
    tl.store(value + offsets + gap, second, mask=inside)


@triton.jit(do_not_specialize=["token_count"])
def rope_backward_kernel(
    dqkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    dquery: tl.tensor,
    dkey: tl.tensor,
    dvalue: tl.tensor,
    token_count: tl.tensor,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    group = tl.program_id(1)
    pairs = tl.arange(0, COLUMNS)[None, :]
    columns, gap = _pairing(pairs, HALF, ROTATED)

    inside = (rows < token_count) & (pairs < HALF)
    cos, sin = _load_angles(cosines, sines, rows, pairs, inside, ROTATED)
    sin = -sin  # a rotation's transpose is its inverse
    source = dquery + (rows * GROUPS + group) * (QUERIES * 2 * HALF) + columns
    target = dqkv + (rows * GROUPS + group) * ((QUERIES + 2) * 2 * HALF) + columns
    for head in range(QUERIES):
        first, second = _load_halves(source + head * 2 * HALF, inside, gap)
        _store_rotated(target + head * 2 * HALF, first, second, cos, sin, inside, gap)

    offsets = (rows * GROUPS + group) * (2 * HALF) + columns
    key_first, key_second = _load_halves(dkey + offsets, inside, gap)
    value_first, value_second = _load_halves(dvalue + offsets, inside, gap)
    _store_rotated(target + QUERIES * 2 * HALF, key_first, key_second, cos, sin, inside, gap)
    tl.store(target + (QUERIES + 1) * 2 * HALF, value_first, mask=inside)
    tl.store(target + (QUERIES + 1) * 2 * HALF + gap, value_second, mask=inside)


def _launch(kernel: triton.JITFunction, qkv: Tensor, cos: Tensor, *others: Tensor | None) -> None:
    length, batch, groups, slots, width = qkv.shape
    rows = length * batch
    tile = tiles.tile(width // 2, tiles.ELEMENTS // 4)  # a program holds several such tiles at once
    sizes = groups, slots - 2, width // 2, cos.shape[-1]
    kernel[tiles.blocks(rows, tile["ROWS"]), groups](qkv, cos, *others, rows, *sizes, **tile)


def rotate_and_store(qkv: Tensor, cos: Tensor, sin: Tensor, pages: KeyPages, places: Tensor) -> Tensor:
    """Return a step's queries, and write its keys and values straight to their places in the cache."""
    rows, _, groups, slots, width = qkv.shape
    query = qkv.new_empty(rows, groups * (slots - 2), width)
    _launch(rope_kernel, qkv, cos, sin, query, *pages, places)
    return query


class SplitRotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        length, batch, groups, slots, width = qkv.shape
        tokens = length * batch
        query = qkv.new_empty(tokens, groups * (slots - 2), width)
        key = qkv.new_empty(tokens, groups, width)
        value = torch.empty_like(key)
        _launch(rope_kernel, qkv, cos, sin, query, key, value, None)
        ctx.save_for_backward(cos, sin)
        ctx.shape = qkv.shape
        return query, key, value

    @staticmethod
    def backward(ctx: AutogradContext, *gradients: Tensor) -> tuple[Tensor, None, None]:
        dquery, dkey, dvalue = (gradient.contiguous() for gradient in gradients)
        dqkv = dquery.new_empty(ctx.shape)
        cos, sin = ctx.saved_tensors
        _launch(rope_backward_kernel, dqkv, cos, sin, dquery, dkey, dvalue)
        return dqkv, None, None
