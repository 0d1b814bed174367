"""Which heads each rank of TP x CP attends with. Any number of ranks can share any number of heads."""

from math import gcd
from typing import NamedTuple

from megatron_ext.parallel.layout import Layout


class HeadShare(NamedTuple):
    """One rank's query heads, grouped as in a fused QKV."""

    groups: list[range]  # all of one length, so a KV head may be repeated
    kv_heads: list[int]  # one for each group
    is_spare: bool  # with more ranks than heads, a rank repeats another's head, and its result is not used


def head_share(heads: int, kv_heads: int, layout: Layout, rank: int) -> HeadShare:
    """Of a rank of `Groups.tp_cp`. CP ranks divide the heads of their own TP rank, so few channels cross TP."""
    cp_rank, tp_rank = divmod(rank, layout.tp)
    turn = tp_rank * layout.cp + cp_rank
    ranks = layout.tp * layout.cp
    start = heads * turn // ranks
    stop = heads * (turn + 1) // ranks
    own = range(start, max(stop, start + 1))
    keys = [head * kv_heads // heads for head in own]
    size = gcd(*map(keys.count, keys))
    return HeadShare([range(first, first + size) for first in own[::size]], keys[::size], start == stop)
