"""A short depthwise convolution and SiLU. An index gives each row's tokens, so a branch reads its prefix's tail.

Only the input is kept for backward, which sums over the rows that read a token in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cuda import tiles
from megatron_ext.kernels.gradients import AutogradContext
from megatron_ext.kernels.runs import Taps

_WIDEST_TILE = 64  # so that a tile has many rows, and the weight's gradient few partial sums


@triton.jit
def _load_tap(
    x: tl.tensor, tokens: tl.tensor, columns: tl.tensor, real: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """`tokens` points at one tap of each row."""
    token = tl.load(tokens, mask=real, other=-1).to(tl.int64)
    inside = (token >= 0) & (columns < CHANNELS)
    return tl.load(x + token * CHANNELS + columns, mask=inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def convolution_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    y: tl.tensor,
    dy: tl.tensor,
    dweights: tl.tensor,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Given `dy`, it writes to `y` the gradient of the sums before SiLU."""
    program = tl.program_id(0).to(tl.int64)
    rows = program * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < CHANNELS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in range(TAPS):
        gains = tl.load(weight + columns * TAPS + tap, mask=columns < CHANNELS, other=0.0).to(tl.float32)
        sums += gains * _load_tap(x, sources + rows * TAPS + tap, columns, rows < count, CHANNELS)
    sigmoid = tl.sigmoid(sums)
    if dy is None:
        result = sums * sigmoid
    else:
        upstream = tl.load(dy + rows * CHANNELS + columns, mask=inside, other=0.0).to(tl.float32)
        result = upstream * sigmoid * (1 + sums * (1 - sigmoid))
    tl.store(y + rows * CHANNELS + columns, result, mask=inside)
    if dweights is not None:
        for tap in range(TAPS):
            products = result * _load_tap(x, sources + rows * TAPS + tap, columns, rows < count, CHANNELS)
            own = dweights + (program * CHANNELS + columns) * TAPS + tap
            tl.store(own, tl.sum(products, 0)[None, :], mask=columns < CHANNELS)


@triton.jit(do_not_specialize=["count"])
def convolution_input_gradient_kernel(
    dsums: tl.tensor,
    weight: tl.tensor,
    places: tl.tensor,
    starts: tl.tensor,
    dx: tl.tensor,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = tl.load(starts + tokens, mask=tokens < count, other=0)
    readers = tl.load(starts + tokens + 1, mask=tokens < count, other=0) - start
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    left = tl.max(readers)
    while left > 0:
        left -= 1
        place = tl.load(places + start + left, mask=left < readers, other=0).to(tl.int64)
        reads = (left < readers) & (columns < CHANNELS)
        gains = tl.load(weight + columns * TAPS + place % TAPS, mask=reads, other=0.0).to(tl.float32)
        total += gains * tl.load(dsums + place // TAPS * CHANNELS + columns, mask=reads, other=0.0).to(
            tl.float32
        )
    tl.store(dx + tokens * CHANNELS + columns, total, mask=(tokens < count) & (columns < CHANNELS))


def _launch(kernel: triton.JITFunction, x: Tensor, weight: Tensor, *others: Tensor | None) -> None:
    count, channels = x.shape
    tile = tiles.tile(_WIDEST_TILE)
    grid = tiles.blocks(count, tile["ROWS"]), tiles.blocks(channels, tile["COLUMNS"])
    kernel[grid](x, weight, *others, count, channels, weight.shape[1], **tile)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, taps: Taps) -> Tensor:
        y = torch.empty_like(x)
        _launch(convolution_kernel, x, weight, taps.sources, y, None, None)
        ctx.save_for_backward(x, weight)
        ctx.taps = taps
        return y

    @staticmethod
    def backward(ctx: AutogradContext, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        taps = ctx.taps
        programs = tiles.blocks(len(x), tiles.tile(_WIDEST_TILE)["ROWS"])
        dweights = (
            x.new_empty(programs, *weight.shape, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        )
        dsums = torch.empty_like(x)
        dx = torch.empty_like(x)
        _launch(convolution_kernel, x, weight, taps.sources, dsums, dy.contiguous(), dweights)
        _launch(convolution_input_gradient_kernel, dsums, weight, taps.places, taps.starts, dx)
        return dx, None if dweights is None else dweights.sum(0).to(weight.dtype), None
