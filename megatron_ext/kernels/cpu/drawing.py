"""Make the draw's passes over logits on a CPU: a few rows at a time, so that they stay in the processor's cache."""

import numpy as np
import torch
from torch import Tensor

from megatron_ext.kernels import _cpu
from megatron_ext.kernels.cpu import native
from megatron_ext.kernels.plain.drawing import BLOCK, PlainDrawing, digits_and_masses, padded_blocks

_ELEMENTS_PER_THREAD = 1 << 18


def _row_runs(logits: Tensor) -> list[slice]:
    size = max(1, _ELEMENTS_PER_THREAD * torch.get_num_threads() // max(1, logits.shape[1]))
    return [slice(first, first + size) for first in range(0, len(logits), size)]


def _block_masses(logits: Tensor, lead: int, scale: float, floor: Tensor | None) -> Tensor:
    blocks = padded_blocks(logits, lead)
    tops = blocks.amax(2)
    finite = tops.isfinite() & logits.amin(1, keepdim=True).isfinite()
    sides = (
        None if floor is None else (blocks - floor[:, None, None]).sign_()
    )  # masks of bools are far slower
    if scale != 1:
        blocks.sub_(tops[..., None]).mul_(scale)
    # This kernel is faster than torch's exp, above all on the values that underflow at a low temperature.
    stats = torch.empty(*tops.shape, 3)
    native.call(_cpu.exp_rows, blocks.view(-1, BLOCK), torch.full((tops.numel(),), -1), stats)
    sums = stats[..., 1]
    ties = torch.zeros_like(tops)
    if sides is not None:
        ties = BLOCK - sides.abs().sum(2)
        sums = blocks.mul_(sides.relu_()).sum(2)
    return torch.stack([tops.where(finite, torch.nan), sums, ties])


class CpuDrawing(PlainDrawing):
    def block_masses(self, logits: Tensor, lead: int, scale: float, floor: Tensor | None = None) -> Tensor:
        runs = [
            _block_masses(logits[rows], lead, scale, None if floor is None else floor[rows])
            for rows in _row_runs(logits)
        ]
        return torch.cat(runs, 1)

    def digit_masses(
        self, logits: Tensor, top: Tensor, least: Tensor, scale: float, prefix: Tensor, shift: int, bits: int
    ) -> Tensor:
        """Weigh only the logits that reach `least`, which are usually few. A CPU loses nothing by counting them."""
        totals = torch.zeros(len(logits), 2**bits, dtype=torch.int64)
        for rows in _row_runs(logits):
            reaching = logits[rows].float().numpy() >= least[rows, None].numpy()
            places = torch.from_numpy(np.flatnonzero(reaching))
            row = places // logits.shape[1]
            values = logits[rows].reshape(-1).index_select(0, places)
            row_top, row_prefix = (of_row[rows].index_select(0, row) for of_row in (top, prefix))
            digits, masses = digits_and_masses(values, row_top, scale, row_prefix, shift, bits)
            totals[rows].view(-1).scatter_add_(0, digits.add_(row << bits), masses)
        return totals
