"""The experts' operations on our Triton kernels. Importing this module imports Triton."""

from torch import Tensor

from megatron_ext.kernels.cuda import grouped
from megatron_ext.kernels.cuda.expert_backend import CudaExperts
from megatron_ext.kernels.cuda.weighted_swiglu import WeightedSwiGLU


class TritonExperts(CudaExperts):
    """Adds grouped matmuls for the cases that `grouped_mm` does not take, and the fused activation."""

    def grouped_matmul(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        if self._can_group(x, matrices) or not len(x):
            return super().grouped_matmul(x, matrices, ends)
        return grouped.matmul(x.contiguous(), matrices, ends)

    def add_grouped_products(self, total: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> None:
        if self._can_group(a, b) or not len(a):
            super().add_grouped_products(total, a, b, ends)
        else:
            grouped.add_products(total, a.contiguous(), b.contiguous(), ends)

    def weighted_swiglu(self, gate_up: Tensor, weights: Tensor) -> Tensor:
        return WeightedSwiGLU.apply(gate_up.contiguous(), weights.contiguous())
