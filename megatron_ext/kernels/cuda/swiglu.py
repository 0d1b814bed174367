"""SwiGLU in one kernel each way. Only its input is kept for backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cuda import tiles
from megatron_ext.kernels.gradients import AutogradContext

_WIDEST_TILE = 1024  # wider ones would leave much of a row's last tile empty


@triton.jit(do_not_specialize=["count"])
def swiglu_kernel(
    gate_up: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    gates = rows * (2 * WIDTH) + columns
    gate = tl.load(gate_up + gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + gates + WIDTH, mask=inside, other=0.0).to(tl.float32)
    tl.store(y + rows * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit(do_not_specialize=["count"])
def swiglu_backward_kernel(
    gate_up: tl.tensor,
    dy: tl.tensor,
    dgate_up: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    gates = rows * (2 * WIDTH) + columns
    gate = tl.load(gate_up + gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + gates + WIDTH, mask=inside, other=0.0).to(tl.float32)
    upstream = tl.load(dy + rows * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(dgate_up + gates, upstream * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=inside)
    tl.store(dgate_up + gates + WIDTH, upstream * gate * sigmoid, mask=inside)


def _launch(kernel: triton.JITFunction, gate_up: Tensor, *others: Tensor) -> None:
    width = gate_up.shape[-1] // 2
    count = gate_up.numel() // (2 * width)
    tile = tiles.tile(min(width, _WIDEST_TILE))
    grid = tiles.blocks(count, tile["ROWS"]), tiles.blocks(width, tile["COLUMNS"])
    kernel[grid](gate_up, *others, count, width, **tile)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        y = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        _launch(swiglu_kernel, gate_up, y)
        return y

    @staticmethod
    def backward(ctx: AutogradContext, dy: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        dgate_up = torch.empty_like(gate_up)
        _launch(swiglu_backward_kernel, gate_up, dy.contiguous(), dgate_up)
        return dgate_up
