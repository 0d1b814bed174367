"""Keep a linear layer's matmuls fast at any width.

cuBLAS takes its fast half-precision kernels only if every row of every matrix starts at a multiple of 16 bytes. A
rank's share of a vision MLP may be 538 channels wide. Such operands are padded with zeros for the one call, so the
weights keep their shapes everywhere else.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernels import ops


def _needs_padding(weight: Tensor, dtype: torch.dtype, start: int = 0) -> bool:
    """Return whether a matrix at byte offset `start` is misaligned. fp32 and thin matrices gain nothing by padding."""
    alignment = ops.backend.alignment
    if alignment == 1 or dtype.itemsize > 2 or min(weight.shape) < alignment:
        return False
    return any(size % alignment for size in (*weight.shape, start // dtype.itemsize))


def _padded(tensor: Tensor, rows_too: bool = False) -> Tensor:
    extra = [-side % ops.backend.alignment for side in tensor.shape]
    sides = [0, extra[-1], 0, extra[0]] if rows_too else [0, extra[-1]]
    return F.pad(tensor, sides) if any(sides) else tensor


def _padded_factor(b: Tensor) -> Tensor:
    """Zero-pad both axes of a matmul operand to alignment. A transposed one stays so, for a copy of whole rows."""
    if b.is_contiguous():
        return _padded(b, rows_too=True)
    return _padded(b.t(), rows_too=True).t()


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return a[tokens, K] @ b[K, N] + bias[N]. The result may have gaps between its rows."""
    if not _needs_padding(b, a.dtype):
        return ops.backend.matmul(a, b, bias)
    result = ops.backend.matmul(_padded(a), _padded_factor(b), None if bias is None else _padded(bias))
    return result[:, : b.shape[1]]


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a[tokens, K] @ b[K, N] to `total`, which has the operands' dtype."""
    if not _needs_padding(b, a.dtype):
        ops.backend.add_matmul(total, a, b)
    else:
        total.add_(product(a, b))


def add_weight_gradient(total: Tensor, dy: Tensor, x: Tensor) -> None:
    """Add dy^T @ x to the fp32 `total`, which may start at any offset of the gradient buffer."""
    if not _needs_padding(total, dy.dtype, int(total.storage_offset()) * total.element_size()):
        ops.backend.add_matmul(total, dy.t(), x)
    else:
        total.add_(ops.backend.wide_matmul(_padded(dy).t(), _padded(x))[: len(total), : total.shape[1]])
