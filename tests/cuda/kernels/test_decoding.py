"""Test which paged attention the CUDA backends choose, and that a job checks the kernels with which it generates."""

import json

import pytest
import torch

from megatron_ext import train
from megatron_ext.kernel_checks.comparison import LIMITS, operation_error
from megatron_ext.kernel_checks.inputs import Sizes
from megatron_ext.kernels import ops
from megatron_ext.kernels.cuda.decoding import backend, paged_flash
from megatron_ext.util.errors import RunError
from tests import pretend_gpu, ranks
from tests.pretend_gpu import marks

GENERATING = {
    "sample_prompts": "Hello",
    "max_new_tokens": 5,
    "steps": 1,
    "save_every": 0,
    "global_batch_size": 2,
}


def _without_pages(
    query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size
):
    """Take what torch 2.11's `varlen_attn` takes."""


def chosen_attention(device, setting, dtype):
    """Return the kinds of attention that the case launches, and its error."""
    if setting == "torch 2.11":
        paged_flash.varlen_attn = _without_pages
    if setting == "FlashAttention 3":
        paged_flash.current_flash_attention_impl = torch.nn.attention.current_flash_attention_impl = lambda: (
            "FA3"
        )
    backend._GATHERED_BYTES = 1 << 16  # so that the plain form takes several slabs of rows
    ops.select(device, only_torch=setting == "only torch")
    marks.launches.clear()
    sizes = Sizes(tokens=40, groups=1, head_dim=264 if setting == "wide heads" else 16)
    error = operation_error("paged attention, in a window", sizes, device, dtype)
    kinds = ("_varlen_attn", "paged_attention_kernel", "scaled_dot_product")
    return {kind for kind in kinds for key in marks.launches if kind in key}, error


CHOICES = {
    "FlashAttention 2": ("bf16", "_varlen_attn" if torch.__version__ >= "2.13" else "paged_attention_kernel"),
    "FlashAttention 3": ("bf16", "_varlen_attn" if torch.__version__ >= "2.12" else "paged_attention_kernel"),
    "torch 2.11": ("bf16", "paged_attention_kernel"),
    "wide heads": ("fp16", "paged_attention_kernel"),
    "only torch": ("fp32", "scaled_dot_product"),
}


@pytest.mark.releases
@pytest.mark.parametrize("setting", CHOICES)
def test_paged_attention_with(pretend, setting):
    dtype, kind = CHOICES[setting]
    kinds, error = pretend_gpu.call(chosen_attention, setting, dtype, page_size=paged_flash.PAGE_SIZE)
    assert kinds == {kind} and error < LIMITS[dtype]


def window_one_too_long(number):
    def attend(real, *arguments):
        *others, window = arguments
        return real(*others, window and window + 1)

    ranks.wrap(backend.CudaDecoding, "paged_attention", attend)


@pytest.mark.slow
def test_wrong_paged_attention_stops_only_a_run_that_generates(job, pretend, monkeypatch, tmp_path):
    pretend()
    ranks.plant(monkeypatch, f"{__name__}:window_one_too_long")
    options = job("sft", "qwen2-window", dtype="bf16", kernels="torch")
    with pytest.raises(RunError, match='"paged attention, in a window" is wrong'):
        train(**options | GENERATING, output=tmp_path / "generating")
    train(**options, steps=1, output=tmp_path / "silent")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tp"), [("qwen3.5", 1), ("gemma3", 2)])
def test_the_check_launches_every_form_of_kernel_that_generation_does(
    job, pretend, monkeypatch, tmp_path, family, tp
):
    pretend()
    ranks.plant(monkeypatch, "tests.cuda.plants:compiled_forms", folder=str(tmp_path))
    train(**job("sft", family, tp=tp, **GENERATING), output=tmp_path / "run")
    forms = json.loads((tmp_path / f"{tp - 1}.json").read_text())
    assert "paged_attention_kernel" in {form[0] for form in forms["checked"]}
    assert forms["unchecked"] == []
