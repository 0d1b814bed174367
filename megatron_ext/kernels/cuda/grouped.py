"""Experts' matmuls in one launch, for the GPUs and dtypes where torch's `grouped_mm` would loop over the experts.

Programs read `ends` themselves, so the host never waits for it. Widths and strides are not compile-time constants,
and a few compiled forms serve every projection and adapter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cuda import tiles

_SIDE = 128  # of a tile of the result, at most
_DEPTH = 32  # summed at a time


@triton.jit(do_not_specialize=["experts"])
def grouped_matmul_kernel(
    x: tl.tensor,
    matrices: tl.tensor,
    y: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    input_stride: tl.tensor,
    output_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each expert's rows are cut into tiles, and those are numbered through. Neighbouring programs share rows."""
    across = tl.cdiv(outputs, COLUMNS)
    number = tl.program_id(0) // across
    each = tl.arange(0, EXPERTS)
    stops = tl.load(ends + each, mask=each < experts, other=0)
    starts = tl.load(ends + each - 1, mask=(each > 0) & (each < experts), other=0)
    counts = (stops - starts + ROWS - 1) // ROWS
    firsts = tl.cumsum(counts, 0) - counts  # each expert's first tile
    is_own = (firsts <= number) & (number < firsts + counts)
    stop = tl.sum(tl.where(is_own, stops, 0), 0)
    if stop > 0:  # the grid allows for a part-filled tile for every expert
        start = tl.sum(tl.where(is_own, starts + (number - firsts) * ROWS, 0), 0)
        matrix = matrices + tl.sum(tl.where(is_own, each, 0), 0).to(tl.int64) * inputs * outputs
        rows = start.to(tl.int64) + tl.arange(0, ROWS)[:, None]
        columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, inputs, DEPTH):
            depth = first + tl.arange(0, DEPTH)
            inside = depth < inputs
            left = tl.load(
                x + rows * inputs + depth[None, :], mask=(rows < stop) & inside[None, :], other=0.0
            )
            offsets = depth[:, None] * input_stride + columns * output_stride
            right = tl.load(matrix + offsets, mask=inside[:, None] & (columns < outputs), other=0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(y + rows * outputs + columns, total, mask=(rows < stop) & (columns < outputs))


@triton.jit
def grouped_products_kernel(
    a: tl.tensor,
    b: tl.tensor,
    totals: tl.tensor,
    ends: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program owns one tile of one expert's total, so the sum has a fixed order."""
    expert = tl.program_id(2)
    start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    stop = tl.load(ends + expert)
    if stop > start:
        rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(start, stop, DEPTH):
            tokens = (first + tl.arange(0, DEPTH)).to(tl.int64)
            inside = tokens < stop
            left = tl.load(
                a + tokens[None, :] * height + rows, mask=inside[None, :] & (rows < height), other=0.0
            )
            right = tl.load(
                b + tokens[:, None] * width + columns, mask=inside[:, None] & (columns < width), other=0.0
            )
            total = tl.dot(left, right, total, input_precision="ieee")
        own = totals + (expert.to(tl.int64) * height + rows) * width + columns
        in_tile = (rows < height) & (columns < width)
        tl.store(own, tl.load(own, mask=in_tile) + total, mask=in_tile)


def _tile(rows: int, columns: int, dtype: torch.dtype) -> dict[str, int]:
    """`tl.dot` takes sides from 16. fp32 has no tensor cores here, and a smaller tile keeps it in registers."""
    most = _SIDE // 2 if dtype == torch.float32 else _SIDE
    height, width = (min(most, max(16, tiles.power_of_two(side))) for side in (rows, columns))
    return {"ROWS": height, "COLUMNS": width, "DEPTH": _DEPTH, "num_warps": 4, "num_stages": 3}


def matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """`matrices` is contiguous, or the transpose of such a stack."""
    experts, inputs, outputs = matrices.shape
    y = x.new_empty(len(x), outputs)
    tile = _tile(_SIDE, outputs, x.dtype)
    programs = (len(x) // tile["ROWS"] + experts) * tiles.blocks(outputs, tile["COLUMNS"])
    sizes = experts, inputs, outputs, *matrices.stride()[1:]
    grouped_matmul_kernel[(programs,)](
        x, matrices, y, ends, *sizes, max(16, tiles.power_of_two(experts)), **tile
    )
    return y


def add_products(totals: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> None:
    """All are contiguous."""
    experts, height, width = totals.shape
    tile = _tile(height, width, a.dtype)
    grid = tiles.blocks(width, tile["COLUMNS"]), tiles.blocks(height, tile["ROWS"]), experts
    grouped_products_kernel[grid](a, b, totals, ends, height, width, **tile)
