"""LoRA's dropout in one kernel. The mask is a hash, so it is made again wherever it is needed, and never stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cuda import tiles
from megatron_ext.kernels.reference import HASH_FACTORS, drop_threshold

_WIDEST_TILE = 1024


@triton.jit(do_not_specialize=["count", "threshold"])
def drop_kernel(
    x: tl.tensor,
    token_keys: tl.tensor,
    channel_keys: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    FIRST_FACTOR: tl.constexpr,
    SECOND_FACTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    tokens = tl.load(token_keys + rows, mask=rows < count, other=0)
    channels = tl.load(channel_keys + columns, mask=columns < WIDTH, other=0)
    mixed = (tokens ^ channels) * FIRST_FACTOR  # int32 products wrap, as in the reference
    mixed = (mixed ^ (mixed >> 15)) * SECOND_FACTOR
    values = tl.load(x + rows * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(y + rows * WIDTH + columns, tl.where(mixed >= threshold, values, 0.0), mask=inside)


def drop(x: Tensor, token_keys: Tensor, channel_keys: Tensor, probability: float) -> Tensor:
    count, width = x.shape
    y = torch.empty_like(x)
    tile = tiles.tile(min(width, _WIDEST_TILE))
    grid = tiles.blocks(count, tile["ROWS"]), tiles.blocks(width, tile["COLUMNS"])
    drop_kernel[grid](
        x, token_keys, channel_keys, y, count, drop_threshold(probability), *HASH_FACTORS, width, **tile
    )
    return y
