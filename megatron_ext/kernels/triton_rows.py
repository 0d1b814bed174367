"""The head's row kernel for CUDA. Same contract as `exp_rows` in csrc/kernels/rows.h."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit
def exp_rows_kernel(
    logits: tl.tensor, targets: tl.tensor, stats: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * width
    target = tl.load(targets + index)

    top = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        top = tl.maximum(
            top, tl.load(row + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
        )
    shift = tl.max(top, 0)

    total = tl.zeros([BLOCK], tl.float32)
    picked = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
        is_target = (columns == target) & (columns < width)
        picked += tl.where(is_target, values, 0.0)
        exponentials = tl.exp(values - shift)
        total += exponentials
        stored = tl.where(is_target, 0.0, exponentials).to(logits.dtype.element_ty)
        tl.store(row + columns, stored, mask=columns < width)
    tl.store(stats + 3 * index, shift)
    tl.store(stats + 3 * index + 1, tl.sum(total, 0))
    tl.store(stats + 3 * index + 2, tl.sum(picked, 0))


def exp_rows(logits: torch.Tensor, targets: torch.Tensor, stats: torch.Tensor) -> None:
    exp_rows_kernel[(len(logits),)](logits, targets, stats, logits.shape[1], BLOCK=BLOCK, num_warps=8)
