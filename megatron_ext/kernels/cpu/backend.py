"""Speed operations up with the C++ kernels, which take fp32 and bf16. Other dtypes run in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernels import _cpu
from megatron_ext.kernels.cache import KeyPages, Step
from megatron_ext.kernels.cpu import decoding, matmul, native
from megatron_ext.kernels.cpu.drawing import CpuDrawing
from megatron_ext.kernels.geometry import Geometry
from megatron_ext.kernels.gradients import AutogradContext
from megatron_ext.kernels.plain import PlainBackend
from megatron_ext.kernels.plain.experts import with_zero_row

_WEIGHT_GRADIENT_PARTS = 32  # fixed, so that the sum does not depend on the thread count
_NORM_BLOCK = 1 << 16  # a CPU sums fp32 squares in order, which loses digits over a whole embedding


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    y = torch.empty_like(x)
    scales = torch.empty(x.shape[:-1])
    native.call(_cpu.rms_norm, x, weight.float(), y, scales, eps)
    return y, scales


def _swiglu(gate_up: Tensor) -> Tensor:
    y = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    native.call(_cpu.swiglu, gate_up, y.flatten(0, -2))
    return y


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, scales = _rms_norm(x, weight, eps)
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx: AutogradContext, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        dx = torch.empty_like(x)
        dweight = torch.zeros(_WEIGHT_GRADIENT_PARTS, len(weight))
        native.call(_cpu.rms_norm_backward, dy.contiguous(), x, weight.float(), scales, dx, dweight)
        return dx, dweight.sum(0).to(weight.dtype), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _swiglu(gate_up)

    @staticmethod
    def backward(ctx: AutogradContext, dy: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        dgate_up = torch.empty_like(gate_up)
        native.call(_cpu.swiglu_backward, dy.contiguous().flatten(0, -2), gate_up, dgate_up)
        return dgate_up


def _scaled(table: Tensor, factor: float) -> Tensor:
    return table if factor == 1 else table * factor


class RotaryAttention(torch.autograd.Function):
    """Rotary attention applies RoPE, with `factor` on cos and sin, and attends within packed segments."""

    @staticmethod
    def forward(
        ctx: AutogradContext, qkv: Tensor, cos: Tensor, sin: Tensor, segments: Tensor, factor: float
    ) -> Tensor:
        tokens, groups, slots, head_dim = qkv.shape
        out = qkv.new_empty(tokens, groups * (slots - 2), head_dim)
        lse = torch.empty(tokens, groups * (slots - 2))
        native.call(_cpu.attention, qkv, _scaled(cos, factor), _scaled(sin, factor), segments, out, lse)
        ctx.save_for_backward(qkv, cos, sin, segments, out, lse)  # all layers share the unscaled tables
        ctx.factor = factor
        return out

    @staticmethod
    def backward(ctx: AutogradContext, dout: Tensor) -> tuple[Tensor, None, None, None, None]:
        qkv, cos, sin, segments, out, lse = ctx.saved_tensors
        tables = _scaled(cos, ctx.factor), _scaled(sin, ctx.factor)
        dqkv = torch.empty_like(qkv)
        native.call(_cpu.attention_backward, qkv, *tables, segments, out, lse, dout.contiguous(), dqkv)
        return dqkv, None, None, None, None


class CpuBackend(CpuDrawing, PlainBackend):
    description = "C++ kernels"

    def matmul(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        result = matmul.matmul(a, b)
        return result if bias is None else result.add_(bias)

    def wide_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        total = torch.zeros(len(a), b.shape[1])
        matmul.add_matmul(total, a, b)
        return total

    def add_matmul(self, total: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
        if scale != 1 and a.numel() < b.numel():
            a = a * scale
        elif scale != 1:
            b = b * scale
        matmul.add_matmul(total, a, b)

    def sum_rows(self, table: Tensor, ids: Tensor) -> Tensor:
        if table.dtype != torch.float32:
            return super().sum_rows(table, ids)
        table, ids = with_zero_row(table, ids)
        return F.embedding_bag(ids, table, mode="sum")

    def square_sum(self, tensors: list[Tensor]) -> Tensor:
        blocks = [block for tensor in tensors for block in tensor.view(-1).split(_NORM_BLOCK)]
        return torch.stack(torch._foreach_norm(blocks)).double().square().sum()

    def exp_rows(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not native.supports(logits):
            return super().exp_rows(logits, targets)
        stats = torch.empty(len(logits), 3)
        native.call(_cpu.exp_rows, logits, targets, stats)
        return stats

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not native.supports(x):
            return super().rms_norm(x, weight, eps)
        if not torch.is_grad_enabled():
            return _rms_norm(x.contiguous(), weight, eps)[0]
        return _RMSNorm.apply(x.contiguous(), weight, eps)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        if not (native.supports(gate_up) and len(gate_up)):
            return super().swiglu(gate_up)
        if not torch.is_grad_enabled():
            return _swiglu(gate_up.contiguous())
        return _SwiGLU.apply(gate_up.contiguous())

    def weighted_swiglu(self, gate_up: Tensor, weights: Tensor) -> Tensor:
        if not (native.supports(gate_up) and len(gate_up)):
            return super().weighted_swiglu(gate_up, weights)
        return self.swiglu(gate_up).mul_(weights[:, None])

    def weighted_swiglu_backward(self, gate_up: Tensor, weights: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
        if not (native.supports(gate_up) and len(gate_up)):
            return super().weighted_swiglu_backward(gate_up, weights, dy)
        dweights = self.swiglu(gate_up).mul_(dy).sum(1, dtype=torch.float32)
        dgate_up = torch.empty_like(gate_up)
        native.call(_cpu.swiglu_backward, dy, gate_up, dgate_up)
        return dgate_up.mul_(weights[:, None]), dweights

    def split_rotated(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if torch.is_grad_enabled():
            return super().split_rotated(qkv, cos, sin)
        return decoding.split_rotated(qkv, cos, sin)

    def paged_attention(
        self, query: Tensor, pages: KeyPages, step: Step, scale: float, window: int | None
    ) -> Tensor:
        if not (native.supports(query) and matmul.is_fast_in_torch(query.dtype)):
            return super().paged_attention(query, pages, step, scale, window)
        return decoding.paged_attention(query, pages, step, scale, window)

    def rotary_attention(self, qkv: Tensor, geometry: Geometry, scale: float) -> Tensor:
        # The C++ kernel always scales scores by head_dim ** -0.5. A factor on cos and sin multiplies both the query
        # and the key, so it gives any other scale, provided that RoPE rotates every channel.
        head_dim = qkv.shape[-1]
        factor = (scale / head_dim**-0.5) ** 0.5
        can_scale = factor == 1 or 2 * geometry.cos.shape[-1] == head_dim
        if geometry.segments is None or geometry.window or not (can_scale and native.supports(qkv)):
            return super().rotary_attention(qkv, geometry, scale)
        segments = torch.from_numpy(geometry.segments)
        fused = qkv.squeeze(1).contiguous()
        out = RotaryAttention.apply(fused, geometry.cos, geometry.sin, segments, factor)
        return out.flatten(1).unsqueeze(1)
