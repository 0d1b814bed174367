"""Run operations on torch's fast CUDA kernels. The Triton backend adds our kernels to these."""

from functools import partial

import torch
from torch import Tensor

from megatron_ext.kernels.cuda import flash
from megatron_ext.kernels.cuda.decoding.backend import CudaDecoding
from megatron_ext.kernels.cuda.experts.backend import CudaExperts
from megatron_ext.kernels.delta_rule import DeltaInputs
from megatron_ext.kernels.geometry import Geometry, Segments
from megatron_ext.kernels.runs import Round
from megatron_ext.kernels.shared_keys import attend_in_calls


class CudaBackend(CudaDecoding, CudaExperts):
    """The CUDA backend uses cuBLAS with fp32 accumulation, flash attention, and sums in a fixed order."""

    alignment = 8
    pointwise = "PyTorch's pointwise operations"

    def __init__(
        self,
        flash_name: str | None,
        has_grouped_mm: bool = False,
        has_fla: bool = False,
        has_paged_flash: bool = False,
    ) -> None:
        """Record which libraries work. `flash_name` is None before Ampere, which has no flash attention."""
        self.has_grouped_mm = has_grouped_mm
        self.has_flash = flash_name is not None
        self.has_fla = has_fla
        self.has_paged_flash = has_paged_flash
        self.description = f"{self.pointwise}, {flash_name or 'attention by segment'}"
        if has_fla:
            self.description += ", flash-linear-attention"

    def scaled_matmul(self, a: Tensor, b: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
        if bias is None:  # with beta at 0, the first argument is not read
            return torch.addmm(a.new_empty(()), a, b, beta=0, alpha=scale)
        return torch.addmm(bias, a, b, alpha=scale)

    def wide_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b if a.dtype == torch.float32 else torch.mm(a, b, out_dtype=torch.float32)

    def add_matmul(self, total: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
        if a.dtype == total.dtype:
            total.addmm_(a, b, alpha=scale)
        else:
            torch.addmm(total, a, b, out_dtype=total.dtype, alpha=scale, out=total)

    def add_rows(self, table: Tensor, ids: Tensor, rows: Tensor) -> None:
        table.index_put_((ids,), rows, accumulate=True)  # it sorts, where `index_add_` uses atomic adds

    def take_rows(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[ids]  # its backward sorts too

    def segment_sums(self, values: Tensor, lengths: Tensor) -> Tensor:
        return torch.segment_reduce(values, "sum", lengths=lengths, unsafe=True)  # its checks would wait

    def square_sum(self, tensors: list[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(tensors)).double().square().sum()

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, geometry: Geometry, scale: float
    ) -> Tensor:
        value_width = value.shape[-1]
        width = max(query.shape[-1], value_width)
        if geometry.segments is None or not (self.has_flash and flash.accepts(query.dtype, width)):
            return super().attention(query, key, value, geometry, scale)
        query, key, value = (flash.padded(x, width) for x in (query, key, value))
        attend = partial(flash.attend, causal=True, window=geometry.window, scale=scale)
        if geometry.calls[0].shared is None:
            mixed = attend(query, key, value, geometry.calls[0])
        else:
            mixed = attend_in_calls(self, attend, query, key, value, geometry.calls)
        if value_width < width:
            mixed = mixed[..., :value_width]
        return mixed.flatten(1).unsqueeze(1)

    def encoder_attention(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
        if not (self.has_flash and flash.accepts(query.dtype, query.shape[-1])):
            return super().encoder_attention(query, key, value, segments)
        return flash.attend(query, key, value, segments.varlen, causal=False)

    def delta_rule(
        self, inputs: DeltaInputs, state: Tensor | None, runs: Round
    ) -> tuple[Tensor, Tensor | None]:
        if not (self.has_fla and inputs.query.element_size() == 2):  # its fp32 matmuls round to TF32
            return super().delta_rule(inputs, state, runs)
        from megatron_ext.kernels.cuda.recurrence import linear_attention

        return linear_attention.delta_rule(inputs, state, runs)
