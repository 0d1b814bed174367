"""What torch itself does fast for experts on CUDA."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernels.reference import Reference


def can_use_grouped_mm(device: torch.device) -> bool:
    """Return whether `grouped_mm` is one kernel on this GPU, as it is on Hopper and B200."""
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def _is_aligned(matrix: Tensor) -> bool:
    """`grouped_mm` needs every row to start at a multiple of 16 bytes."""
    widths = matrix.shape[1:]
    return all(size * matrix.element_size() % 16 == 0 for size in (*widths, matrix.storage_offset()))


class CudaExperts(Reference):
    """Runs all of a rank's experts in one grouped matmul, where torch has one."""

    has_grouped_mm: bool

    def sum_rows(self, table: Tensor, ids: Tensor) -> Tensor:
        return F.embedding_bag(ids, table, mode="sum")  # one kernel, which sums in fp32

    def grouped_matmul(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        if not self._can_group(x, matrices):
            return super().grouped_matmul(x, matrices, ends)
        return F.grouped_mm(x, matrices, offs=ends)

    def add_grouped_products(self, total: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> None:
        if self._can_group(a, b):
            # Only this order of operands takes any number of rows, none included. It cannot add into its result.
            total.add_(F.grouped_mm(a.t(), b, offs=ends))
        else:
            super().add_grouped_products(total, a, b, ends)

    def _can_group(self, rows: Tensor, other: Tensor) -> bool:
        """Whether `grouped_mm` would be one kernel. Otherwise it loops over the experts, as the reference does."""
        is_fit = len(rows) > 0 and rows.dtype == torch.bfloat16 and _is_aligned(rows) and _is_aligned(other)
        return self.has_grouped_mm and is_fit
