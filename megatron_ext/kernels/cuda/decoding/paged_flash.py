"""Attend to a paged cache through torch's `varlen_attn`, which runs FlashAttention 2, or 3 once it is activated."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl
from torch.nn.attention.varlen import varlen_attn

from megatron_ext.kernels.cache import KeyPages
from megatron_ext.kernels.cuda import tiles

PAGE_SIZE = 256  # FlashAttention 2 takes only multiples of this


@cache
def _counting(size: int, device: torch.device) -> Tensor:
    """Return the first `size` integers. They are never freed, since a CUDA graph may read them."""
    return torch.arange(size, dtype=torch.int32, device=device)


def attend(
    query: Tensor, pages: KeyPages, table: Tensor, lengths: Tensor, scale: float, window: int | None
) -> Tensor:
    """Attend from each row's one query to the first `lengths` tokens of its pages, or to the last `window` of those."""
    bounds = _counting(tiles.power_of_two(len(query) + 1), query.device)[: len(query) + 1]
    # FlashAttention 2 demands the keys' bounds but goes by `lengths`, and FlashAttention 3 refuses them.
    key_bounds = None if current_flash_attention_impl() == "FA3" else bounds
    most_keys = table.shape[1] * pages.keys.shape[1]
    # Only with no limit on either side does FlashAttention 2 read a KV head once for all its queries.
    reach = (window - 1, 0) if window and window < most_keys else (-1, -1)
    mixed = varlen_attn(
        query.contiguous(),
        *pages,
        bounds,
        key_bounds,
        1,
        most_keys,
        scale=scale,
        window_size=reach,
        enable_gqa=True,
        seqused_k=lengths,
        block_table=table,
        # Some releases leave rows unwritten when they split paged keys. This also keeps torch from choosing cuDNN.
        num_splits=1,
    )
    assert isinstance(mixed, Tensor)
    return mixed


def is_available(device: torch.device) -> bool:
    """Return whether torch takes that call. 2.11 has no pages, and 2.12 has `num_splits` only in FlashAttention 3."""
    pool = torch.zeros(1, PAGE_SIZE, 1, 64, dtype=torch.float16, device=device)
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    try:
        attend(pool.new_zeros(1, 2, 64), KeyPages(pool, pool), table, table.new_ones(1), 1.0, None)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True
