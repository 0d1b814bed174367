"""From the fused QKV to what flash attention takes, in one kernel each way: split, rotate, repeat shared keys.

A program takes some tokens of one KV group, and holds each head as its two halves. Backward writes the whole
gradient of the fused QKV, and sums the copies of a shared key in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cuda import tiles
from megatron_ext.kernels.geometry import SharedKeys
from megatron_ext.kernels.gradients import AutogradContext


@triton.jit
def _pairing(pairs: tl.tensor, HALF: tl.constexpr, TURNING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's first channel, and the gap to its second. Channels that do not turn are paired among themselves."""
    first = pairs
    gap = HALF
    if TURNING < HALF:
        first = tl.where(pairs < TURNING, pairs, pairs + TURNING)
        gap = tl.where(pairs < TURNING, TURNING, HALF - TURNING)
    return first, gap


@triton.jit
def _load_angles(
    cosines: tl.tensor,
    sines: tl.tensor,
    tokens: tl.tensor,
    pairs: tl.tensor,
    inside: tl.tensor,
    TURNING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    turns = inside & (pairs < TURNING)
    cos = tl.load(cosines + tokens * TURNING + pairs, mask=turns, other=1.0)
    return cos, tl.load(sines + tokens * TURNING + pairs, mask=turns, other=0.0)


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


@triton.jit(do_not_specialize=["token_count", "key_count"])
def rope_kernel(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    key_tokens: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    token_count: tl.tensor,
    key_count: tl.tensor,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    TURNING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    group = tl.program_id(1)
    pairs = tl.arange(0, COLUMNS)[None, :]
    columns, gap = _pairing(pairs, HALF, TURNING)

    inside = (rows < token_count) & (pairs < HALF)
    cos, sin = _load_angles(cosines, sines, rows, pairs, inside, TURNING)
    source = qkv + (rows * GROUPS + group) * ((QUERIES + 2) * 2 * HALF) + columns
    target = query + (rows * GROUPS + group) * (QUERIES * 2 * HALF) + columns
    for head in range(QUERIES):
        first, second = _load_halves(source + head * 2 * HALF, inside, gap)
        _store_rotated(target + head * 2 * HALF, first, second, cos, sin, inside, gap)

    if key_tokens is not None:  # the same rows of the keys then belong to other tokens
        inside = (rows < key_count) & (pairs < HALF)
        tokens = tl.load(key_tokens + rows, mask=rows < key_count, other=0).to(tl.int64)
        cos, sin = _load_angles(cosines, sines, tokens, pairs, inside, TURNING)
        source = qkv + (tokens * GROUPS + group) * ((QUERIES + 2) * 2 * HALF) + columns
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
    copy_rows: tl.tensor,
    copy_starts: tl.tensor,
    dquery: tl.tensor,
    dkey: tl.tensor,
    dvalue: tl.tensor,
    token_count: tl.tensor,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    TURNING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    group = tl.program_id(1)
    pairs = tl.arange(0, COLUMNS)[None, :]
    columns, gap = _pairing(pairs, HALF, TURNING)

    inside = (rows < token_count) & (pairs < HALF)
    cos, sin = _load_angles(cosines, sines, rows, pairs, inside, TURNING)
    sin = -sin  # a rotation's transpose turns back
    source = dquery + (rows * GROUPS + group) * (QUERIES * 2 * HALF) + columns
    target = dqkv + (rows * GROUPS + group) * ((QUERIES + 2) * 2 * HALF) + columns
    for head in range(QUERIES):
        first, second = _load_halves(source + head * 2 * HALF, inside, gap)
        _store_rotated(target + head * 2 * HALF, first, second, cos, sin, inside, gap)

    if copy_rows is None:
        offsets = (rows * GROUPS + group) * (2 * HALF) + columns
        key_first, key_second = _load_halves(dkey + offsets, inside, gap)
        value_first, value_second = _load_halves(dvalue + offsets, inside, gap)
    else:
        key_first = tl.zeros([ROWS, COLUMNS], tl.float32)
        key_second = tl.zeros([ROWS, COLUMNS], tl.float32)
        value_first = tl.zeros([ROWS, COLUMNS], tl.float32)
        value_second = tl.zeros([ROWS, COLUMNS], tl.float32)
        start = tl.load(copy_starts + rows, mask=rows < token_count, other=0)
        copies = tl.load(copy_starts + rows + 1, mask=rows < token_count, other=0) - start
        left = tl.max(copies)
        while left > 0:
            left -= 1
            row = tl.load(copy_rows + start + left, mask=left < copies, other=0).to(tl.int64)
            copy = (row * GROUPS + group) * (2 * HALF) + columns
            first, second = _load_halves(dkey + copy, inside & (left < copies), gap)
            key_first += first
            key_second += second
            first, second = _load_halves(dvalue + copy, inside & (left < copies), gap)
            value_first += first
            value_second += second
    _store_rotated(target + QUERIES * 2 * HALF, key_first, key_second, cos, sin, inside, gap)
    tl.store(target + (QUERIES + 1) * 2 * HALF, value_first, mask=inside)
    tl.store(target + (QUERIES + 1) * 2 * HALF + gap, value_second, mask=inside)


def _launch(
    kernel: triton.JITFunction, rows: int, qkv: Tensor, cos: Tensor, *others: Tensor | int | None
) -> None:
    groups, slots, width = qkv.shape[-3:]
    tile = tiles.tile(width // 2, tiles.ELEMENTS // 4)  # a program holds several such tiles at once
    sizes = groups, slots - 2, width // 2, cos.shape[-1]
    kernel[tiles.blocks(rows, tile["ROWS"]), groups](qkv, cos, *others, *sizes, **tile)


class SplitRotated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext, qkv: Tensor, cos: Tensor, sin: Tensor, shared: SharedKeys | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        length, batch, groups, slots, width = qkv.shape
        tokens = length * batch
        key_rows = len(shared.tokens) if shared else tokens
        query = qkv.new_empty(tokens, groups * (slots - 2), width)
        key = qkv.new_empty(key_rows, groups, width)
        value = torch.empty_like(key)
        index = shared.tokens if shared else None
        _launch(rope_kernel, key_rows, qkv, cos, sin, index, query, key, value, tokens, key_rows)
        ctx.save_for_backward(cos, sin)
        ctx.shared = shared
        ctx.shape = qkv.shape
        return query, key, value

    @staticmethod
    def backward(ctx: AutogradContext, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        dquery, dkey, dvalue = (gradient.contiguous() for gradient in gradients)
        dqkv = dquery.new_empty(ctx.shape)
        index = (ctx.shared.rows, ctx.shared.starts) if ctx.shared else (None, None)
        tokens = len(dquery)
        tensors = dqkv, *ctx.saved_tensors, *index, dquery, dkey, dvalue
        _launch(rope_backward_kernel, tokens, *tensors, tokens)
        return dqkv, None, None, None
