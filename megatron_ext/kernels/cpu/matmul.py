"""Run matmuls on the fastest library for the processor and the dtype."""

from functools import cache
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from megatron_ext.kernels import _cpu
from megatron_ext.kernels.cpu import native

Library = Literal["torch", "onednn", "ours", "widened"]
_TEMPORARY_ELEMENTS = 1 << 23  # where a library cannot add into its result, it works this much at a time
_FEW_THREADS = 4  # beyond this, our matmul's threads repeat too much of each other's packing


@cache
def is_fast_in_torch(dtype: torch.dtype) -> bool:
    """Return whether torch's own matmuls in fp32 or bf16 use this processor's instructions for that dtype."""
    # oneDNN also accepts processors on which it emulates bfloat16, at a quarter of our speed.
    in_hardware = any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
    return dtype == torch.float32 or (torch.backends.mkldnn.is_available() and in_hardware)


@cache
def _fastest_library(dtype: torch.dtype, threads: int) -> Library:
    """Choose a matmul library by rule, not by timing, so that a resumed run rounds as it did before."""
    onednn = torch.backends.mkldnn.is_available()
    cpu = Path("/proc/cpuinfo")
    sets = _cpu.instruction_sets()
    few = threads <= _FEW_THREADS
    if dtype == torch.float16:  # without hardware support, torch's half matmuls are up to 100 times slower
        return "widened"
    if dtype == torch.bfloat16:
        if few and sets[0] == "avx512_bf16":  # a quarter faster than oneDNN, and adds in fp32
            return "ours"
        return "torch" if is_fast_in_torch(dtype) else "ours"
    if not (cpu.exists() and "AuthenticAMD" in cpu.read_text()):
        return "ours" if few and "avx512" in sets else "torch"  # MKL is a few percent slower there
    # MKL, torch's default for fp32, leaves AVX-512 unused on AMD, and is an eighth slower than ours on AVX2.
    if onednn and "avx512" in sets:
        return "onednn"
    return "ours" if few and "avx2" in sets else "torch"


def _library(a: Tensor) -> Library:
    usual = a.dtype == torch.float64 or a.numel() == 0
    return "torch" if usual else _fastest_library(a.dtype, torch.get_num_threads())


def matmul(a: Tensor, b: Tensor) -> Tensor:
    match _library(a):
        case "onednn":
            return torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")
        case "ours":
            result = a.new_empty(len(a), b.shape[1])
            native.call(_cpu.product, a, b, result, False)
            return result
        case "widened":
            return matmul(a.float(), b.float()).to(a.dtype)
    return a @ b


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a[M, K] @ b[K, N] to `total`, in fp32 or the operands' dtype, with no temporary as large as `total`."""
    library = _library(a)
    if library == "ours":
        native.call(_cpu.product, a, b, total, True)
    elif library == "torch" and a.dtype == total.dtype:
        total.addmm_(a, b)
    else:
        step = max(1, _TEMPORARY_ELEMENTS // max(b.shape))
        for part, left in zip(total.split(step), a.split(step), strict=True):
            part += matmul(left.float(), b.float()) if library == "widened" else matmul(left, b)
