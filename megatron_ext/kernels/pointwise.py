"""RMSNorm and SwiGLU in one pass each. They keep only their input for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernels import _cpu, native

_WEIGHT_GRADIENT_PARTS = 32  # fixed, so that the sum does not depend on the thread count


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, scales = torch.empty_like(x), torch.empty(x.shape[:-1])
        native.call(_cpu.rms_norm, x, weight, y, scales, eps)
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        dx, dweight = torch.empty_like(x), torch.zeros(_WEIGHT_GRADIENT_PARTS, len(weight))
        native.call(_cpu.rms_norm_backward, dy.contiguous(), x, weight, scales, dx, dweight)
        return dx, dweight.sum(0).to(weight.dtype), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if native.supports(x):
        return _RMSNorm.apply(x.contiguous(), weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        if not native.supports(gate_up):
            gate, up = gate_up.chunk(2, -1)
            return F.silu(gate).mul_(up)
        y = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        native.call(_cpu.swiglu, gate_up, y.flatten(0, -2))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        if not native.supports(gate_up):
            gate, up = gate_up.chunk(2, -1)
            return torch.cat([torch.ops.aten.silu_backward(dy * up, gate), dy * F.silu(gate)], -1)
        dgate_up = torch.empty_like(gate_up)
        native.call(_cpu.swiglu_backward, dy.contiguous().flatten(0, -2), gate_up, dgate_up)
        return dgate_up


def swiglu(gate_up: Tensor) -> Tensor:
    """[..., 2F] to [..., F], the gate first."""
    return _SwiGLU.apply(gate_up.contiguous())
