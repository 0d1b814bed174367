"""Compare attention to a paged cache with attention to the same keys laid end to end, in fp64."""

import pytest
import torch

from megatron_ext.kernels.cache import KeyPages, Step
from megatron_ext.kernels.cpu import decoding
from megatron_ext.kernels.cpu.backend import CpuBackend
from megatron_ext.kernels.plain import PlainBackend

LENGTHS = [1, 16, 17, 90, 33, 5, 64]


@pytest.mark.parametrize("backend", [PlainBackend(), CpuBackend()], ids=["plain", "cpu"])
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_paged_attention(monkeypatch, backend, window, dtype, tolerance):
    """All keys share a large part, as Qwen2's biases make them, so that scores rounded to bf16 would be far off."""
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 30_000)
    keys = (torch.randn(50, 16, 2, 32) + 40 * torch.randn(32)).to(dtype)
    values = torch.randn(50, 16, 2, 32).to(dtype)
    query = torch.randn(len(LENGTHS), 6, 32).to(dtype)
    table = torch.randperm(50)[:42].view(7, 6).int()
    unused = torch.zeros(7, dtype=torch.int64)
    step = Step(unused, unused.float(), table, torch.tensor(LENGTHS).int(), unused, unused)
    mixed = backend.paged_attention(query, KeyPages(keys, values), step, 0.2, window)
    for row, length in enumerate(LENGTHS):
        seen = slice(max(0, length - (window or length)), length)
        key, value = (
            pool[table[row]].flatten(0, 1)[seen].double().repeat_interleave(3, 1) for pool in (keys, values)
        )
        weights = (0.2 * torch.einsum("hd,thd->ht", query[row].double(), key)).softmax(1)
        expected = torch.einsum("ht,thd->hd", weights, value)
        torch.testing.assert_close(mixed[row].double(), expected, atol=tolerance, rtol=0)
