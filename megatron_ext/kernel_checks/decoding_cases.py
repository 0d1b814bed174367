"""Define the kernel checks of a step of generation. Each gives its results, and then the cache as the step left it."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatron_ext.kernel_checks.inputs import Case, Compute, Draw, Sizes
from megatron_ext.kernel_checks.recurrent_cases import delta_heads
from megatron_ext.kernels import ops
from megatron_ext.kernels.cache import DeltaStates, KeyPages, Step
from megatron_ext.kernels.delta_rule import DeltaWeights
from megatron_ext.kernels.plain import PlainBackend

_PADDING = 2  # rows, which end each step


def _paged_step(sizes: Sizes, draw: Draw, page_size: int) -> tuple[Step, int]:
    """Return a step and the size of its pool. Its pages are in no order, and its rows share their first full one."""
    lengths = np.array([1, 2, page_size, page_size + 1, page_size + sizes.tokens])
    counts = -(-lengths // page_size)
    unused = iter(1 + draw.random.permutation(counts.sum()))
    shared = next(unused)
    table = np.zeros((len(lengths) + _PADDING, counts.max() + 1), np.int32)
    for row, count in enumerate(counts):
        first = [shared] if count > 1 else []
        table[row, :count] = first + [next(unused) for _ in range(count - len(first))]
    lengths = np.pad(lengths, (0, _PADDING), constant_values=1)
    pages, offsets = np.divmod(lengths - 1, page_size)
    places = table[np.arange(len(table)), pages] * page_size + offsets
    unread = draw.array(np.zeros(len(table), np.int64))
    step = Step(
        tokens=unread,
        positions=unread,
        table=draw.array(table),
        lengths=draw.array(lengths.astype(np.int32)),
        places=draw.array(places),
        slots=unread,
    )
    return step, 1 + int(counts.sum())


def _paged_attention(sizes: Sizes, draw: Draw, has_window: bool) -> Compute:
    page_size = ops.backend.page_size
    step, page_count = _paged_step(sizes, draw, page_size)
    rows = len(step.table)
    qkv = draw.normal(rows, 1, sizes.groups, sizes.queries + 2, sizes.head_dim)
    angles = draw.normal(rows, 1, (sizes.head_dim - sizes.unrotated) // 2, dtype=torch.float32, std=2.0)
    pools = [draw.normal(page_count, page_size, sizes.groups, sizes.head_dim) for _ in range(2)]
    scale = 1.5 * sizes.head_dim**-0.5  # few keys then count for much, so a wrong one shows
    # One key more or fewer hardly shows in a long window, and a short one does not cross a kernel's tiles.
    windows = (3, sizes.tokens // 2 + 1) if has_window else (None,)

    def run(backend: PlainBackend) -> list[Tensor]:
        pages = KeyPages(*(pool.clone() for pool in pools))
        attend = partial(backend.cached_attention, qkv, angles.cos(), angles.sin(), pages, step, scale)
        # A long row's results are the smallest, so each row is judged by itself.
        results = [row for window in windows for row in attend(window)[:-_PADDING]]
        return [*results, *(pool[1:] for pool in pages)]

    return run


def _delta_step(sizes: Sizes, draw: Draw) -> Compute:
    """Check two steps with a slow decay, so that the second shows what the first left in each slot."""
    heads = delta_heads(sizes)
    slots = draw.array(np.array([4, 1, 3] + [0] * _PADDING))
    width = sizes.key_heads * sum(heads.projected_widths)
    strides = width, width + -width % ops.backend.alignment  # as `_projections` of the recurrent cases
    steps = [draw.normal(len(slots), n)[:, :width].unflatten(1, (sizes.key_heads, -1)) for n in strides]
    channels = sizes.key_heads * sum(heads.qkv_widths)
    weights = DeltaWeights(
        convolution=draw.normal(channels, 1, sizes.conv_width),
        log_rates=-draw.normal(heads.value_heads, std=2.0).abs(),
        step_bias=draw.normal(heads.value_heads),
    )
    gain = draw.normal(sizes.value_dim)
    tails = draw.normal(5, sizes.conv_width - 1, channels)
    states = draw.normal(5, heads.value_heads, sizes.key_dim, sizes.value_dim, dtype=torch.float32)

    def run(backend: PlainBackend) -> list[Tensor]:
        cache = DeltaStates(tails.clone(), states.clone())
        results = [backend.delta_step(x, weights, heads, cache, slots, gain, sizes.eps) for x in steps]
        return [*(result[:-_PADDING] for result in results), *(kept[1:] for kept in cache)]

    return run


DECODING_CASES: dict[str, Case] = {
    "paged attention": partial(_paged_attention, has_window=False),
    "paged attention, in a window": partial(_paged_attention, has_window=True),
    "DeltaNet's step": _delta_step,
}
