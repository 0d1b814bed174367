"""Matrix products on the fastest back end for the device and dtype."""

from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from megatron_ext.kernels import _cpu, native

Backend = Literal["torch", "onednn", "ours", "widened"]
_TEMPORARY_ELEMENTS = 1 << 23  # where a back end cannot add into its result, it works this much at a time
_FEW_THREADS = 4  # beyond this, our product's threads repeat too much of each other's packing


@cache
def _cpu_backend(dtype: torch.dtype, threads: int) -> Backend:
    """By rule rather than by timing, so that a resumed run rounds as the first did."""
    onednn, cpu = torch.backends.mkldnn.is_available(), Path("/proc/cpuinfo")
    sets, few = _cpu.instruction_sets(), threads <= _FEW_THREADS
    if dtype == torch.float16:  # without hardware support, torch's half products are up to 100 times slower
        return "widened"
    if dtype == torch.bfloat16:
        if few and sets[0] == "avx512_bf16":  # a quarter faster than oneDNN, and adds in fp32
            return "ours"
        # oneDNN also accepts processors on which it emulates bfloat16, at a quarter of our speed.
        in_hardware = any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
        return "torch" if onednn and in_hardware else "ours"
    if not (cpu.exists() and "AuthenticAMD" in cpu.read_text()):
        return "ours" if few and "avx512" in sets else "torch"  # MKL is a few percent slower there
    # MKL, torch's default for fp32, leaves AVX-512 unused on AMD, and is an eighth slower than ours on AVX2.
    if onednn and "avx512" in sets:
        return "onednn"
    return "ours" if few and "avx2" in sets else "torch"


def _backend(a: Tensor) -> Backend:
    usual = a.device.type != "cpu" or a.dtype == torch.float64 or a.numel() == 0
    return "torch" if usual else _cpu_backend(a.dtype, torch.get_num_threads())


def product(a: Tensor, b: Tensor) -> Tensor:
    """a[M, K] @ b[K, N], in their dtype."""
    match _backend(a):
        case "onednn":
            return torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")
        case "ours":
            result = a.new_empty(len(a), b.shape[1])
            native.call(_cpu.product, a, b, result, False)
            return result
        case "widened":
            return product(a.float(), b.float()).to(a.dtype)
    return a @ b


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total[M, N] += a[M, K] @ b[K, N], with total in fp32 and no temporary of its size."""
    backend = _backend(a)
    if backend == "ours":
        native.call(_cpu.product, a, b, total, True)
    elif backend == "torch" and a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        step = max(1, _TEMPORARY_ELEMENTS // max(b.shape))
        for part, left in zip(total.split(step), a.split(step), strict=True):
            part += product(left.float(), b.float()) if backend == "widened" else product(left, b)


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


def _add_in_place(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """total[..., N] += a[M, K] @ b[K, N], all in one dtype."""
    rows = total.view(len(a), -1)
    if total.dtype == torch.float32 or _backend(a) == "ours":
        add_product(rows, a, b)
    elif _backend(a) == "torch":
        rows.addmm_(a, b)
    else:
        rows += product(a, b)
    return total


class _AddLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _add_in_place(y.detach(), x, weight.t())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (x, weight), rows = ctx.saved_tensors, dy.flatten(0, -2)
        return dy, product(rows, weight), product(x.t(), rows).t()


def add_linear(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`y + F.linear(x, weight)`, in the memory of `y`, which the caller gives up."""
    return _AddLinear.apply(y.contiguous(), x.flatten(0, -2), weight)


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        return x.detach(), product(x.flatten(0, -2), weight.t())

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _add_in_place(dx.contiguous(), dy, weight), product(dy.t(), x.flatten(0, -2))


def branch(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and `F.linear(x, weight)`. The first must go to one linear layer, whose input gradient is added to."""
    if not x.requires_grad:
        return x, linear(x, weight)
    passed, y = _Branch.apply(x, weight)
    return passed, y.unflatten(0, x.shape[:-1])
