"""TP sums through shared memory, forced on for a tiny model."""

import sys

import pytest
import torch

from megatron_ext import RunError, train, verify
from tests import ranks, tiny

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="for CPU ranks on Linux"
)


@pytest.mark.parity
@pytest.mark.parametrize(("dtype", "unreachable"), [("fp32", None), ("bf16", None), ("fp32", 1)])
def test_parity_with_it_and_when_one_rank_cannot_share(job, tmp_path, monkeypatch, dtype, unreachable):
    sizes = {"hidden_size": 48, "intermediate_size": 90, "num_attention_heads": 6, "num_key_value_heads": 3}
    ranks.plant(monkeypatch, "shared_sums", mark=str(tmp_path / "used"), unreachable=unreachable)
    verdict = verify(**job("dpo", model=tiny.write_model(tmp_path / "model", **sizes), tp=3, dtype=dtype))
    assert verdict.passed, str(verdict)
    assert (tmp_path / "used").exists() == (unreachable is None)


def test_a_death_inside_it_ends_the_job(job, tmp_path, monkeypatch):
    ranks.plant(monkeypatch, "shared_sums", mark=str(tmp_path / "used"), dying=1)
    with pytest.raises(RunError, match=r"^rank 1 .*was killed by SIGKILL"):
        train(**job(tp=2), output=tmp_path / "run")
