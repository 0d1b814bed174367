"""Add our Triton kernels to the CUDA backend. Importing this module imports Triton."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from megatron_ext.kernels.cuda import dropout, key_copies, lora_glu, softmax
from megatron_ext.kernels.cuda.backend import CudaBackend
from megatron_ext.kernels.cuda.decoding.triton_backend import TritonDecoding
from megatron_ext.kernels.cuda.dequantize import dequantize
from megatron_ext.kernels.cuda.drawing import TritonDrawing
from megatron_ext.kernels.cuda.experts.triton_backend import TritonExperts
from megatron_ext.kernels.cuda.head_norm import HeadNorm
from megatron_ext.kernels.cuda.norm import AddRMSNorm
from megatron_ext.kernels.cuda.recurrence.delta_inputs import FusedDeltaInputs
from megatron_ext.kernels.cuda.recurrence.gated_norm import GatedNorm
from megatron_ext.kernels.cuda.rope import SplitRotated
from megatron_ext.kernels.cuda.swiglu import SwiGLU
from megatron_ext.kernels.delta_rule import DeltaInputs, DeltaWeights
from megatron_ext.kernels.dropout import Masks
from megatron_ext.kernels.geometry import SharedKeys
from megatron_ext.kernels.glu_factors import GluFactors
from megatron_ext.kernels.packed import PackedWeight
from megatron_ext.kernels.runs import Runs


class TritonBackend(TritonDecoding, TritonDrawing, TritonExperts, CudaBackend):
    pointwise = "Triton kernels"

    @cached_property
    def fuses_lora_glu(self) -> bool:  # type: ignore[override]
        """Fuse LoRA into the activation only with tensor cores, since the kernels spill registers without them."""
        return self.has_triton_matmuls

    def exp_rows(self, logits: Tensor, targets: Tensor) -> Tensor:
        return softmax.exp_rows(logits, targets)

    def dequantize(self, weight: PackedWeight) -> Tensor:
        return dequantize(weight)

    def dropped_matmul(self, x: Tensor, a: Tensor, masks: Masks) -> Tensor:
        return dropout.matmul(x.contiguous(), a, masks)

    def dropped_input_gradient(self, dlow: Tensor, a: Tensor, masks: Masks, scale: float) -> Tensor:
        return dropout.input_gradient(dlow.contiguous(), a, masks, scale)

    def dropped_factor_gradient(self, dlow: Tensor, x: Tensor, masks: Masks) -> Tensor:
        return dropout.factor_gradients(dlow.contiguous(), x.contiguous(), masks).sum(0)

    def lora_glu(self, gate_up: Tensor, low: Tensor, factors: GluFactors) -> tuple[Tensor, Tensor]:
        return lora_glu.forward(gate_up, low, factors)

    def lora_glu_gradients(
        self, gate_up: Tensor, low: Tensor, dy: Tensor, dlow: Tensor, factors: GluFactors
    ) -> tuple[Tensor, Tensor]:
        return lora_glu.backward(gate_up, low, dy, dlow, factors)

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

    def split_rotated(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return SplitRotated.apply(qkv.contiguous(), cos.contiguous(), sin.contiguous())

    def copy_keys(self, key: Tensor, value: Tensor, shared: SharedKeys) -> Tensor:
        return key_copies.copy_keys(key, value, shared)

    def add_key_copies(self, total: Tensor, dkey: Tensor, dvalue: Tensor, shared: SharedKeys) -> None:
        key_copies.sum_copies(total, dkey, dvalue, shared, adds=True)

    def sum_key_copies(self, dkey: Tensor, dvalue: Tensor, shared: SharedKeys) -> Tensor:
        total = dkey.new_empty(2, shared.token_count, *dkey.shape[1:])
        key_copies.sum_copies(total, dkey, dvalue, shared, adds=False)
        return total

    def delta_inputs(
        self, projected: Tensor, weights: DeltaWeights, runs: Runs
    ) -> tuple[list[DeltaInputs], Tensor]:
        gate, *tensors = FusedDeltaInputs.apply(projected, *weights, runs)
        return DeltaInputs.of_rounds(tensors), gate

    def gated_norm(
        self, mixed: Sequence[Tensor], gate: Tensor, gain: Tensor, eps: float, runs: Runs
    ) -> Tensor:
        return GatedNorm.apply(gate, gain, eps, runs, *(x.contiguous() for x in mixed))
