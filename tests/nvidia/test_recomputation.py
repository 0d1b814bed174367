"""Selective recomputation over Transformer Engine's layers, which save FP8 tensors of their own class."""

import pytest

from megatron_ext import verify
from tests import ranks, tiny

pytestmark = [pytest.mark.parity, pytest.mark.slow]

FP8 = {"transformer_engine": True, "fp8": True, "dtype": "bf16", "kernels": "torch"}


def test_it_changes_no_figure_in_fp8(job, library, monkeypatch, tmp_path):
    library("transformer_engine")
    model = tiny.write_model(tmp_path / "model", num_hidden_layers=2, intermediate_size=96)
    ranks.plant(monkeypatch, "tests.nvidia.plants:fp8_weights_must_be_fresh")
    options = job(model=model, tp=2, sequence_parallel=True, global_batch_size=3, **FP8)
    off, on = (verify(**options, selective_recompute=choice).comparisons for choice in ("off", "on"))
    assert [own.error for own in on] == [own.error for own in off]
