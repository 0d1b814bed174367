"""Gated DeltaNet's operations on our Triton kernels. Importing this module imports Triton."""

from torch import Tensor

from megatron_ext.kernels.cuda.convolution import Convolution
from megatron_ext.kernels.cuda.recurrence_backend import CudaRecurrence
from megatron_ext.kernels.runs import Runs


class TritonRecurrence(CudaRecurrence):
    """Adds the fused kernels around the delta rule."""

    def convolution(self, x: Tensor, weight: Tensor, runs: Runs) -> Tensor:
        return Convolution.apply(x.contiguous(), weight.contiguous(), runs.taps)
