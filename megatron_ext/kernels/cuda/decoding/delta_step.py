"""Run one token of Gated DeltaNet in one kernel, from its convolution to its gated norm.

A program takes one key head of one row. It reads and writes that sequence's slot in place, so each state crosses
memory once in each direction. Rows that pad a step leave the cache alone.
"""

import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cache import DeltaStates
from megatron_ext.kernels.cuda import tiles
from megatron_ext.kernels.cuda.recurrence.gates import softplus
from megatron_ext.kernels.delta_rule import UNIT_EPS, DeltaHeads, DeltaWeights

_STATE_PER_WARP = 2048  # elements, which are 64 registers of each thread


@triton.jit
def _convolve(
    x: tl.tensor,
    tail: tl.tensor,
    weight: tl.tensor,
    start: tl.tensor,
    is_real: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return SiLU of the convolution of WIDTH channels from `start`, and move their last inputs on by one token."""
    taps = tl.arange(0, TAP_ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (taps < TAPS) & (columns < WIDTH)
    channels = start + columns
    earlier = tl.load(tail + taps * CHANNELS + channels, mask=inside & is_real & (taps < TAPS - 1), other=0.0)
    newest = tl.load(x + channels, mask=columns < WIDTH, other=0.0)
    inputs = tl.where(taps == TAPS - 1, newest, earlier).to(tl.float32)
    gains = tl.load(weight + channels * TAPS + taps, mask=inside, other=0.0).to(tl.float32)
    total = tl.sum(inputs * gains, 0)
    tl.debug_barrier()  # one thread overwrites what another reads
    tl.store(tail + (taps - 1) * CHANNELS + channels, inputs, mask=inside & is_real & (taps > 0))
    return total * tl.sigmoid(total)


@triton.jit
def delta_step_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    gain: tl.tensor,
    tails: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    y: tl.tensor,
    EPS: tl.constexpr,
    LENGTH_EPS: tl.constexpr,
    QUERY_LENGTH: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PER_KEY: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    key_head = tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    is_real = slot > 0
    CONVOLVED: tl.constexpr = 2 * KEY_DIM + PER_KEY * VALUE_DIM
    CHANNELS: tl.constexpr = KEY_HEADS * CONVOLVED
    x += row * TOKEN_STRIDE + key_head * HEAD_STRIDE
    tail = tails + slot * ((TAPS - 1) * CHANNELS) + key_head * CONVOLVED
    weight += key_head * (CONVOLVED * TAPS)

    query = _convolve(x, tail, weight, 0, is_real, CHANNELS, TAPS, TAP_ROWS, KEY_DIM, ROWS)
    key = _convolve(x, tail, weight, KEY_DIM, is_real, CHANNELS, TAPS, TAP_ROWS, KEY_DIM, ROWS)
    query = (query * QUERY_LENGTH / tl.sqrt(tl.sum(query * query) + LENGTH_EPS))[:, None]
    key = (key / tl.sqrt(tl.sum(key * key) + LENGTH_EPS))[:, None]

    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)
    in_value = columns < VALUE_DIM
    in_state = (rows < KEY_DIM) & in_value[None, :] & is_real
    gains = tl.load(gain + columns, mask=in_value, other=0.0).to(tl.float32)
    for within in range(PER_KEY):
        head = key_head * PER_KEY + within
        start = 2 * KEY_DIM + within * VALUE_DIM
        value = _convolve(x, tail, weight, start, is_real, CHANNELS, TAPS, TAP_ROWS, VALUE_DIM, COLUMNS)
        strengths = x + CONVOLVED + PER_KEY * VALUE_DIM  # the decays follow
        strength = tl.sigmoid(tl.load(strengths + within).to(tl.float32))
        step = tl.load(strengths + PER_KEY + within).to(tl.float32) + tl.load(step_bias + head).to(tl.float32)
        decay = tl.exp(-tl.exp(tl.load(log_rates + head).to(tl.float32)) * softplus(step))

        matrix = states + (slot * (KEY_HEADS * PER_KEY) + head) * (KEY_DIM * VALUE_DIM)
        elements = matrix + rows * VALUE_DIM + columns[None, :]
        state = tl.load(elements, mask=in_state, other=0.0) * decay
        state += key * (strength * (value - tl.sum(key * state, 0)))[None, :]
        tl.debug_barrier()  # several threads hold each element of a small state
        tl.store(elements, state, mask=in_state)

        mixed = tl.sum(query * state, 0)
        normed = mixed / tl.sqrt(tl.sum(mixed * mixed) / VALUE_DIM + EPS)
        gate = tl.load(x + CONVOLVED + within * VALUE_DIM + columns, mask=in_value, other=0.0).to(tl.float32)
        target = y + (row * (KEY_HEADS * PER_KEY) + head) * VALUE_DIM + columns
        tl.store(target, normed * gains * gate * tl.sigmoid(gate), mask=in_value)


def delta_step(
    projected: Tensor,
    weights: DeltaWeights,
    heads: DeltaHeads,
    cache: DeltaStates,
    slots: Tensor,
    gain: Tensor,
    eps: float,
) -> Tensor:
    assert projected.stride(2) == 1
    y = projected.new_empty(len(projected), heads.value_heads * heads.value_dim)
    taps = weights.convolution.shape[2]
    tap_rows, rows, columns = map(tiles.power_of_two, (taps, heads.key_dim, heads.value_dim))
    tensors = projected, *(weight.contiguous() for weight in weights), gain, *cache, slots, y
    numbers = eps, UNIT_EPS, heads.key_dim**-0.5
    sizes = *projected.stride()[:2], *heads, taps, tap_rows, rows, columns
    warps = min(16, max(4, rows * columns // _STATE_PER_WARP))
    # With one stage, the compiler moves no load of a later head ahead of a barrier.
    delta_step_kernel[len(projected), heads.key_heads](
        *tensors, *numbers, *sizes, num_warps=warps, num_stages=1
    )
    return y
