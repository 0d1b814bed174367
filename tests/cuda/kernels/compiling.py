"""Compile every Triton kernel for a GPU that is not there, at Qwen2.5-7B's widths, and print their names.

    python -m tests.cuda.kernels.compiling 90 bf16

Triton is given a driver that only names the target. Each launch goes through its real handling of arguments, and
stops before it would run.
"""

import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from megatron_ext.kernel_checks import comparison
from megatron_ext.kernel_checks.inputs import Draw, Sizes
from megatron_ext.kernels import ops
from megatron_ext.kernels.cuda.triton_backend import TritonBackend
from megatron_ext.kernels.glu_factors import HIGHEST_RANK
from megatron_ext.kernels.plain import PlainBackend
from megatron_ext.weights.tensors import DTYPES

SIZES = Sizes(
    19, 3584, 18944, 4, 7, 128, vocab_size=152064, targets=5, lora_rank=128, eps=1e-6, expert_size=768
)
SHARED_BYTES = 99 << 10  # the most that a program can have on every GPU from Ampere on
CASES = (
    "softmax rows",
    "drawing tokens",
    "residual and norm",
    "query and key norm",
    "SwiGLU",
    "GeGLU",
    "convolution",
    "gated norm",
    "weighted SwiGLU",
    "expert matmuls",
    "expert rows",
    "RoPE and shared keys",
    "attention, packed",
    "paged attention",
    "paged attention, in a window",
    "DeltaNet's step",
    "LoRA dropout",
    "LoRA around SwiGLU",
    "NF4 weights",
    "double-quantized NF4 weights",
    "int8 weights",
)


def only_compile(architecture, report):
    """Make every later launch of a Triton kernel only compile it, and pass the result to `report`."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **keywords):
        compiled = run(kernel, *arguments, warmup=True, **keywords)
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{architecture}" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= SHARED_BYTES, kernel.__name__
        report(compiled)

    triton.JITFunction.run = compile_only
    ops.backend = TritonBackend(None)
    ops.backend.has_triton_matmuls = True
    ops.backend.wide_matmul = PlainBackend().wide_matmul  # the tensors are a CPU's
    ops.backend.add_matmul = PlainBackend().add_matmul


def main(architecture, dtypes):
    only_compile(architecture, lambda compiled: print(compiled.name))
    for dtype in dtypes:
        for name in CASES:
            comparison._prepared(name, SIZES, Draw(torch.device("cpu"), DTYPES[dtype]), ops.backend)()
        partial_rope = replace(SIZES, head_dim=256, unrotated=192)  # Qwen3.5's
        draw = Draw(torch.device("cpu"), DTYPES[dtype])
        comparison._prepared("RoPE and shared keys", partial_rope, draw, ops.backend)()
        hybrid = replace(partial_rope, key_heads=16, key_dim=128, value_dim=128)
        for name in ("paged attention", "DeltaNet's step"):
            comparison._prepared(name, hybrid, draw, ops.backend)()
        fused_rank = replace(SIZES, lora_rank=HIGHEST_RANK)
        comparison._prepared("LoRA on experts", fused_rank, draw, ops.backend)()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
