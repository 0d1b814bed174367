"""Make the draw's noise, and each of its passes over a tile of logits, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cuda import tiles
from megatron_ext.kernels.plain.drawing import BLOCK, HASH_FACTORS, HASH_STEP, MASS_UNIT, PlainDrawing


@triton.jit
def gumbel_kernel(
    keys: tl.tensor,
    noise: tl.tensor,
    COUNT: tl.constexpr,
    STEP: tl.constexpr,
    FIRST_FACTOR: tl.constexpr,
    SECOND_FACTOR: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(keys + row) + (columns + 1).to(tl.int64) * STEP
    x = (x ^ ((x >> 30) & (2**34 - 1))) * FIRST_FACTOR
    x = (x ^ ((x >> 27) & (2**37 - 1))) * SECOND_FACTOR
    x = (x ^ ((x >> 31) & (2**33 - 1))) & (2**53 - 1)
    uniform = tl.maximum(2 * x, 1).to(tl.float64) * 2.0**-54
    tl.store(noise + row * COUNT + columns, -tl.log(-tl.log(uniform)), mask=columns < COUNT)


@triton.jit(do_not_specialize=["plane"])
def block_masses_kernel(
    logits: tl.tensor,
    floors: tl.tensor | None,
    stats: tl.tensor,
    scale: tl.tensor,
    plane: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    LEAD: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write three numbers for each of `ROWS` blocks of one row of logits, `plane` elements apart."""
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = blocks[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :] - LEAD
    inside = (columns >= 0) & (columns < WIDTH)
    values = tl.load(logits + row * STRIDE + columns, mask=inside, other=float("-inf")).to(tl.float32)
    tops = tl.max(values, 1)
    masses = tl.exp((values - tops[:, None]) * scale)
    ties = tl.zeros([ROWS], tl.float32)
    if floors is not None:
        floor = tl.load(floors + row)
        masses = tl.where(values > floor, masses, 0.0)
        ties = tl.sum((values == floor).to(tl.float32), 1)
    # A GPU's maximum skips a NaN.
    finite = tl.min(tl.where(inside, tl.abs(values) < float("inf"), True).to(tl.int32), 1)
    places = stats + row * BLOCKS + blocks
    tl.store(places, tl.where(finite == 1, tops, float("nan")), mask=blocks < BLOCKS)
    tl.store(places + plane, tl.sum(masses, 1), mask=blocks < BLOCKS)
    tl.store(places + 2 * plane, ties, mask=blocks < BLOCKS)


@triton.jit
def digit_masses_kernel(
    logits: tl.tensor,
    tops: tl.tensor,
    leasts: tl.tensor,
    prefixes: tl.tensor,
    totals: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY_BITS: tl.constexpr,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add part of a row's masses to its histogram. They are integers, so the atomic sums have one result."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    stored = tl.load(logits + row * STRIDE + columns, mask=columns < WIDTH, other=0.0)
    if KEY_BITS == 16:
        bits = stored.to(tl.int16, bitcast=True).to(tl.int64)
    else:
        bits = stored.to(tl.int32, bitcast=True).to(tl.int64)
    keys = tl.where(bits < 0, -1 - bits, bits + 2 ** (KEY_BITS - 1)) >> SHIFT
    values = stored.to(tl.float32)
    counted = (
        (columns < WIDTH) & (values >= tl.load(leasts + row)) & (keys >> BITS == tl.load(prefixes + row))
    )
    masses = (tl.exp((values - tl.load(tops + row)) * scale) * UNIT).to(tl.int64)
    tl.atomic_add(totals + (row << BITS) + (keys & (2**BITS - 1)), masses, mask=counted, sem="relaxed")


class TritonDrawing(PlainDrawing):
    """Only the last axis of the logits must be contiguous."""

    def gumbel(self, row_keys: Tensor, count: int) -> Tensor:
        noise = row_keys.new_empty(len(row_keys), count, dtype=torch.float64)
        columns = min(tiles.power_of_two(count), tiles.ELEMENTS // 16)
        grid = (len(row_keys), tiles.blocks(count, columns))
        gumbel_kernel[grid](row_keys.contiguous(), noise, count, HASH_STEP, *HASH_FACTORS, columns)
        return noise

    def block_masses(self, logits: Tensor, lead: int, scale: float, floor: Tensor | None = None) -> Tensor:
        count, width = logits.shape
        blocks = tiles.blocks(lead + width, BLOCK)
        stats = logits.new_empty(3, count, blocks, dtype=torch.float32)
        floors = None if floor is None else floor.contiguous()
        tile = tiles.tile(BLOCK, min(tiles.power_of_two(blocks) * BLOCK, tiles.ELEMENTS))
        grid = (count, tiles.blocks(blocks, tile["ROWS"]))
        sizes = logits.stride(0), width, lead, blocks
        block_masses_kernel[grid](logits, floors, stats, scale, count * blocks, *sizes, **tile)
        return stats

    def digit_masses(
        self, logits: Tensor, top: Tensor, least: Tensor, scale: float, prefix: Tensor, shift: int, bits: int
    ) -> Tensor:
        count, width = logits.shape
        totals = logits.new_zeros(count, 2**bits, dtype=torch.int64)
        if width:
            of_rows = (each.contiguous() for each in (top, least, prefix))
            columns = min(tiles.power_of_two(width), tiles.ELEMENTS // 4)
            sizes = logits.stride(0), width, 8 * logits.element_size(), shift, bits, MASS_UNIT, columns
            digit_masses_kernel[count, tiles.blocks(width, columns)](logits, *of_rows, totals, scale, *sizes)
        return totals
