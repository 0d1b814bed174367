"""The CUDA row kernel without a GPU: run in Triton's interpreter, and compiled for real targets."""

import os
import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton", reason="needs the triton package")


LIMITS = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
RUN_KERNEL = """
import sys, torch
from megatron_ext.kernels.triton_rows import exp_rows
cases = torch.load(sys.argv[1], map_location="cuda" if torch.cuda.is_available() else "cpu")
for case in cases:
    exp_rows(*case)
torch.save(cases, sys.argv[1])
"""


@pytest.mark.parity
def test_against_fp64(tmp_path):
    """In a process of its own, since Triton picks its mode when it is first imported."""
    torch.manual_seed(0)
    cases = [
        ((5 * torch.randn(5, width)).to(dtype), torch.tensor([0, width - 1, 3, -2, width]), torch.empty(5, 3))
        for width in (5, 4096, 9001)
        for dtype in LIMITS
    ]
    torch.save(cases, path := tmp_path / "cases.pt")
    mode = {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
    subprocess.run([sys.executable, "-c", RUN_KERNEL, path], env=os.environ | mode, check=True)

    for (logits, targets, _), (changed, _, stats) in zip(cases, torch.load(path, "cpu"), strict=True):
        exact, is_target = logits.double(), torch.arange(logits.shape[1]) == targets[:, None]
        exponentials = (exact - exact.amax(1, keepdim=True)).exp()
        expected = torch.stack([exact.amax(1), exponentials.sum(1), (exact * is_target).sum(1)], 1)
        torch.testing.assert_close(stats.double(), expected, rtol=1e-5, atol=0)
        torch.testing.assert_close(
            changed.double(), exponentials * ~is_target, rtol=0, atol=LIMITS[logits.dtype]
        )


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_compiles(monkeypatch, tmp_path, architecture, dtype):
    from triton.backends.compiler import GPUTarget

    from megatron_ext.kernels import triton_rows as kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = {
        "logits": f"*{dtype}",
        "targets": "*i64",
        "stats": "*fp32",
        "width": "i32",
        "BLOCK": "constexpr",
    }
    source = triton.compiler.ASTSource(kernels.exp_rows_kernel, signature, {"BLOCK": kernels.BLOCK})
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options={"num_warps": 8})
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
