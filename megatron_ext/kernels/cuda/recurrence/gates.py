"""Compute Gated DeltaNet's decays and write strengths from the channels a and b of the input projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ext.kernels.cuda import tiles
from megatron_ext.kernels.delta_rule import DeltaHeads, DeltaWeights

_TILE_WIDTH = 128  # tiles have no more rows than this width gives, so that few heads still make many programs


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Return log(1 + exp(x)), corrected for rounding in the sum, which would swamp a slowly decaying head's result."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, tl.log(1 + small) * small / rounded)


@triton.jit(do_not_specialize=["count"])
def gates_kernel(
    x: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    tokens: tl.tensor,
    log_decay: tl.tensor,
    strength: tl.tensor,
    dx: tl.tensor,
    dweights: tl.tensor,
    count: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PER_KEY: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write Gated DeltaNet's log-decays and write strengths. Given `dx`, run backward, with those two as gradients.

    Both are 0 for a probe, a row that only reads the state. `x` and `dx` point at the strengths' first channel (b).
    """
    program = tl.program_id(0).to(tl.int64)
    rows = program * ROWS + tl.arange(0, ROWS)[:, None]
    heads = tl.arange(0, COLUMNS)[None, :]
    token = tl.load(tokens + rows, mask=rows < count, other=-1)
    real = (token >= 0) & (heads < HEADS)
    places = token * TOKEN_STRIDE + heads // PER_KEY * HEAD_STRIDE + heads % PER_KEY
    rates = tl.exp(tl.load(log_rates + heads, mask=heads < HEADS, other=0.0).to(tl.float32))
    steps = tl.load(step_bias + heads, mask=heads < HEADS, other=0.0).to(tl.float32)
    steps += tl.load(x + places + PER_KEY, mask=real, other=0.0).to(tl.float32)
    decays = -rates * softplus(steps)
    strengths = tl.sigmoid(tl.load(x + places, mask=real, other=0.0).to(tl.float32))
    offsets = rows * HEADS + heads
    if dx is None:
        inside = (rows < count) & (heads < HEADS)
        tl.store(log_decay + offsets, tl.where(real, decays, 0.0), mask=inside)
        tl.store(strength + offsets, tl.where(real, strengths, 0.0), mask=inside)
    else:
        ddecays = tl.load(log_decay + offsets, mask=real, other=0.0)
        dstrengths = tl.load(strength + offsets, mask=real, other=0.0)
        dsteps = -ddecays * rates * tl.sigmoid(steps)
        tl.store(dx + places, dstrengths * strengths * (1 - strengths), mask=real)
        tl.store(dx + places + PER_KEY, dsteps, mask=real)
        if dweights is not None:
            dweights += program * (2 * HEADS) + heads
            tl.store(dweights, tl.sum(ddecays * decays, 0)[None, :], mask=heads < HEADS)
            tl.store(dweights + HEADS, tl.sum(dsteps, 0)[None, :], mask=heads < HEADS)


class Gates:
    """`Gates` launches the kernel that computes one Gated DeltaNet layer's decays and write strengths."""

    def __init__(self, projected: Tensor, weights: DeltaWeights, heads: DeltaHeads) -> None:
        self.start = sum(heads.projected_widths[:2])
        self.projected = projected[..., self.start :]
        self.weights = weights.log_rates, weights.step_bias
        self.heads = heads
        self.rows = tiles.tile(_TILE_WIDTH)["ROWS"]

    def _launch(self, tokens: Tensor, *tensors: Tensor | None) -> None:
        heads = self.heads
        sizes = *self.projected.stride()[:2], heads.values_per_key, heads.value_heads
        tile = self.rows, tiles.power_of_two(heads.value_heads)
        grid = (tiles.blocks(len(tokens), self.rows),)
        gates_kernel[grid](self.projected, *self.weights, tokens, *tensors, len(tokens), *sizes, *tile)

    def forward(self, tokens: Tensor) -> list[Tensor]:
        """Return the log-decays and write strengths of the tokens of one delta-rule call (`Round.tokens`)."""
        shape = len(tokens), self.heads.value_heads
        results = [self.projected.new_empty(shape, dtype=torch.float32) for _ in range(2)]
        self._launch(tokens, *results, None, None)
        return results

    def backward(
        self, tokens: Tensor, gradients: list[Tensor], dprojected: Tensor, trains: bool
    ) -> Tensor | None:
        """Write decay and strength gradients into `dprojected`. If `trains`, return the weights' partial gradients."""
        dweights = None
        if trains:
            programs = tiles.blocks(len(tokens), self.rows)
            dweights = dprojected.new_empty(programs, 2, self.heads.value_heads, dtype=torch.float32)
        self._launch(tokens, *gradients, dprojected[..., self.start :], dweights)
        return None if dweights is None else dweights.sum(0)
