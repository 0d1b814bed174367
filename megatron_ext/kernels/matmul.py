"""Matrix products on the fastest back end for the device and dtype."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_ext.kernels import _cpu

_WIDENED_ELEMENTS = 1 << 23  # an fp32 copy of a half-precision operand is made this much at a time


@cache
def _is_native(dtype: torch.dtype) -> bool:
    """Without hardware support, torch's half-precision CPU product is up to 100 times slower than fp32."""
    if dtype == torch.bfloat16:
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype != torch.float16


@cache
def _prefers_onednn() -> bool:
    """MKL, torch's default for fp32, leaves AVX-512 unused on AMD processors; oneDNN does not."""
    cpu = Path("/proc/cpuinfo")
    wide = "avx512" in _cpu.instruction_sets() and torch.backends.mkldnn.is_available()
    return wide and cpu.exists() and "AuthenticAMD" in cpu.read_text()


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")


def product(a: Tensor, b: Tensor) -> Tensor:
    """a[M, K] @ b[K, N], where b may be a whole weight."""
    if a.is_cuda:
        return a @ b
    if _is_native(a.dtype):
        return _onednn(a, b) if a.dtype == torch.float32 and _prefers_onednn() else a @ b
    (depth, columns), wide = b.shape, a.float()
    if depth > columns:
        total, step = wide.new_zeros(len(a), columns), max(1, _WIDENED_ELEMENTS // columns)
        for left, right in zip(wide.split(step, 1), b.split(step), strict=True):
            total.addmm_(left, right.float())
        return total.to(a.dtype)
    result, step = a.new_empty(len(a), columns), max(1, _WIDENED_ELEMENTS // depth)
    for part, right in zip(result.split(step, 1), b.split(step, 1), strict=True):
        part.copy_(wide @ right.float())
    return result


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total[M, N] += a[M, K] @ b[K, N], with total in fp32 and no temporary of its size."""
    if a.dtype == total.dtype and (a.is_cuda or not _prefers_onednn()):
        total.addmm_(a, b)
        return
    if a.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
        return
    native, step = _is_native(a.dtype), max(1, _WIDENED_ELEMENTS // max(b.shape))
    right = b if native else b.float()
    for part, left in zip(total.split(step), a.split(step), strict=True):
        if native:
            part += product(left, right)
        else:
            part.addmm_(left.float(), right)


def gradient_placeholder(weight: Tensor) -> Tensor | None:
    """What backward returns for a weight whose gradient is already in `main_grad`.

    Overlapped reduction counts a weight as ready only once autograd has delivered a gradient for it.
    """
    return weight.new_zeros(()).expand_as(weight) if getattr(weight, "reduces_early", False) else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight = weight
        return product(x, weight.t())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x,), weight = ctx.saved_tensors, ctx.weight
        dx = product(dy, weight) if ctx.needs_input_grad[0] else None
        if x is None:
            return dx, None
        if not hasattr(weight, "main_grad"):
            return dx, product(dy.t(), x)
        add_product(weight.main_grad, dy.t(), x)
        return dx, gradient_placeholder(weight)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, adding the weight's gradient straight into megatron-core's `main_grad` buffer."""
    y = _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return y if bias is None else y + bias
