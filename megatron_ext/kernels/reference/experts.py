"""The operations of a mixture of experts, in plain PyTorch."""

from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from megatron_ext.kernels.reference.dense import DenseReference, widened


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and those rows."""
    bounds = enumerate(pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, stop)) for expert, (start, stop) in bounds if stop > start)


class ExpertReference(DenseReference):
    """Defines how tokens reach their experts, and the experts' grouped matmuls."""

    def sum_rows(self, table: Tensor, ids: Tensor) -> Tensor:
        """For ids [rows, n], each row's sum of n rows of the table, which is formed in fp32."""
        return widened(table[ids]).sum(1).to(table.dtype)

    def weighted_swiglu(self, gate_up: Tensor, weights: Tensor) -> Tensor:
        """SwiGLU of [rows, 2F], times each row's fp32 weight."""
        return (self.swiglu(gate_up) * weights[:, None]).to(gate_up.dtype)

    # Experts' matmuls. Rows come expert by expert, and `ends` [experts] has where each one's stop, in int32.

    def grouped_matmul(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        """Each expert's rows of x[rows, K] @ its own of matrices[experts, K, N]."""
        y = x.new_empty(len(x), matrices.shape[2])
        for expert, rows in _runs(ends):
            y[rows] = self.matmul(x[rows], matrices[expert])
        return y

    def add_grouped_products(self, total: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> None:
        """total[expert] += the transpose of its rows of a[rows, M] @ its rows of b[rows, N]. `total` is in fp32."""
        for expert, rows in _runs(ends):
            self.add_matmul(total[expert], a[rows].t(), b[rows])
