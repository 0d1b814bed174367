"""The CUDA backend with our Triton kernels. Importing this module imports Triton."""

from torch import Tensor

from megatron_ext.kernels.cuda import dropout, grouped, softmax
from megatron_ext.kernels.cuda.backend import CudaBackend
from megatron_ext.kernels.cuda.convolution import Convolution
from megatron_ext.kernels.cuda.dequantize import dequantize
from megatron_ext.kernels.cuda.head_norm import HeadNorm
from megatron_ext.kernels.cuda.norm import AddRMSNorm
from megatron_ext.kernels.cuda.rope import SplitRotated
from megatron_ext.kernels.cuda.swiglu import SwiGLU
from megatron_ext.kernels.cuda.weighted_swiglu import WeightedSwiGLU
from megatron_ext.kernels.dropout import Masks
from megatron_ext.kernels.geometry import SharedKeys
from megatron_ext.kernels.packed import PackedWeight
from megatron_ext.kernels.runs import Runs


class TritonBackend(CudaBackend):
    pointwise = "Triton kernels"

    def exp_rows(self, logits: Tensor, targets: Tensor) -> Tensor:
        return softmax.exp_rows(logits, targets)

    def dequantize(self, weight: PackedWeight) -> Tensor:
        return dequantize(weight)

    def grouped_matmul(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        if self._can_group(x, matrices) or not len(x):
            return super().grouped_matmul(x, matrices, ends)
        return grouped.matmul(x.contiguous(), matrices, ends)

    def add_grouped_products(self, total: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> None:
        if self._can_group(a, b) or not len(a):
            super().add_grouped_products(total, a, b, ends)
        else:
            grouped.add_products(total, a.contiguous(), b.contiguous(), ends)

    def dropped_matmul(self, x: Tensor, a: Tensor, masks: Masks) -> Tensor:
        return dropout.matmul(x.contiguous(), a, masks)

    def add_dropped_input_gradient(
        self, dx: Tensor, dlow: Tensor, a: Tensor, masks: Masks, scale: float
    ) -> None:
        dropout.add_input_gradient(dx, dlow.contiguous(), a, masks, scale)

    def dropped_factor_gradient(self, dlow: Tensor, x: Tensor, masks: Masks) -> Tensor:
        return dropout.factor_gradients(dlow.contiguous(), x.contiguous(), masks).sum(0)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.add_rms_norm(x, None, weight, eps)[1]

    def add_rms_norm(
        self, x: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return AddRMSNorm.apply(x.contiguous(), None if update is None else update.contiguous(), weight, eps)

    def head_norm(self, qkv: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float) -> Tensor:
        return HeadNorm.apply(qkv.contiguous(), query_weight, key_weight, eps)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return SwiGLU.apply(gate_up.contiguous(), False)

    def geglu(self, gate_up: Tensor) -> Tensor:
        return SwiGLU.apply(gate_up.contiguous(), True)

    def convolution(self, x: Tensor, weight: Tensor, runs: Runs) -> Tensor:
        return Convolution.apply(x.contiguous(), weight.contiguous(), runs.taps)

    def weighted_swiglu(self, gate_up: Tensor, weights: Tensor) -> Tensor:
        return WeightedSwiGLU.apply(gate_up.contiguous(), weights.contiguous())

    def split_rotated(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, shared: SharedKeys | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return SplitRotated.apply(qkv.contiguous(), cos.contiguous(), sin.contiguous(), shared)
