"""An expert's SwiGLU times each row's routing weight, in one kernel each way. Only its inputs are kept."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cuda import tiles
from megatron_ext.kernels.cuda.swiglu import load_gate_and_up, store_gradients
from megatron_ext.kernels.gradients import AutogradContext

_WIDEST_TILE = 256  # experts are narrow, and their widths are seldom powers of two


@triton.jit(do_not_specialize=["count"])
def weighted_swiglu_kernel(
    gate_up: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    weight = tl.load(weights + rows, mask=rows < count, other=0.0)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < count) & (columns < WIDTH)
        gate, up = load_gate_and_up(gate_up, rows, columns, inside, WIDTH)
        tl.store(y + rows * WIDTH + columns, weight * gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit(do_not_specialize=["count"])
def weighted_swiglu_backward_kernel(
    gate_up: tl.tensor,
    weights: tl.tensor,
    dy: tl.tensor,
    dgate_up: tl.tensor,
    dweights: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes whole rows, since a weight's gradient is a sum over its row."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    weight = tl.load(weights + rows, mask=rows < count, other=0.0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < count) & (columns < WIDTH)
        gate, up = load_gate_and_up(gate_up, rows, columns, inside, WIDTH)
        upstream = tl.load(dy + rows * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
        total += upstream * gate * tl.sigmoid(gate) * up
        store_gradients(
            dgate_up + rows * (2 * WIDTH) + columns, weight * upstream, gate, up, inside, WIDTH, False
        )
    tl.store(dweights + rows, tl.sum(total, 1)[:, None], mask=rows < count)


def _launch(kernel: triton.JITFunction, gate_up: Tensor, *others: Tensor) -> None:
    count = len(gate_up)
    width = gate_up.shape[1] // 2
    tile = tiles.tile(min(width, _WIDEST_TILE))
    if count:  # a rank's experts may get no token
        kernel[(tiles.blocks(count, tile["ROWS"]),)](gate_up, *others, count, width, **tile)


class WeightedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, gate_up: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up, weights)
        y = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _launch(weighted_swiglu_kernel, gate_up, weights, y)
        return y

    @staticmethod
    def backward(ctx: AutogradContext, dy: Tensor) -> tuple[Tensor, Tensor]:
        gate_up, weights = ctx.saved_tensors
        dgate_up = torch.empty_like(gate_up)
        dweights = torch.empty_like(weights)
        _launch(weighted_swiglu_backward_kernel, gate_up, weights, dy.contiguous(), dgate_up, dweights)
        return dgate_up, dweights
