"""Attend to a paged cache where flash attention cannot: in fp32, for odd or wide heads, or with an older torch.

A program takes one KV head of one row, and reads each of its keys and values once for all its queries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cache import KeyPages
from megatron_ext.kernels.cuda import tiles

_TILE_BYTES = 16 << 10  # of keys, so that they and the values fit in shared memory


@triton.jit(do_not_specialize=["table_stride", "window"])
def paged_attention_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    y: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    PAGE: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write softmax(q K^T) V, a tile of tokens at a time. The sums are rescaled whenever the highest score rises."""
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    heads = tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    in_query = ((row * GROUPS + group) * QUERIES + heads) * WIDTH + columns
    is_query = (heads < QUERIES) & (columns < WIDTH)
    queries = tl.load(query + in_query, mask=is_query, other=0.0)

    length = tl.load(lengths + row)
    highest = tl.full([HEADS], float("-inf"), tl.float32)
    mass = tl.zeros([HEADS], tl.float32)
    total = tl.zeros([HEADS, COLUMNS], tl.float32)
    for start in range(tl.maximum(length - window, 0), length, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        is_seen = tokens < length
        pages = tl.load(table + row * table_stride + tokens // PAGE, mask=is_seen, other=0).to(tl.int64)
        in_pool = ((pages * PAGE + tokens % PAGE)[:, None] * GROUPS + group) * WIDTH + columns
        is_read = is_seen[:, None] & (columns < WIDTH)
        key = tl.load(keys + in_pool, mask=is_read, other=0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        kept = tl.exp(highest - raised)
        weights = tl.exp(scores - raised[:, None])
        value = tl.load(values + in_pool, mask=is_read, other=0.0)
        total = total * kept[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        mass = mass * kept + tl.sum(weights, 1)
        highest = raised
    tl.store(y + in_query, total / mass[:, None], mask=is_query)


def attend(
    query: Tensor, pages: KeyPages, table: Tensor, lengths: Tensor, scale: float, window: int | None
) -> Tensor:
    """Attend from each row's one query to the first `lengths` tokens of its pages, or to the last `window` of those."""
    _, page_size, groups, width = pages.keys.shape
    queries = query.shape[1] // groups
    heads, columns = (max(16, tiles.power_of_two(size)) for size in (queries, width))
    tokens = tiles.dot_side(_TILE_BYTES // (columns * query.element_size()), 64)
    query = query.contiguous()
    y = torch.empty_like(query)
    tensors = query, *pages, table, lengths, y
    window = window or table.shape[1] * page_size
    sizes = page_size, groups, queries, width, heads, tokens, columns
    paged_attention_kernel[len(query), groups](*tensors, table.stride(0), scale, window, *sizes, num_stages=2)
    return y
