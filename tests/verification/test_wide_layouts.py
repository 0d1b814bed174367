"""Experts, CP, TP that cuts through heads and an offloaded optimizer, on real ranks against Transformers."""

import pytest

from tests.verification.test_parity import assert_parity

pytestmark = pytest.mark.parity

CASES = {
    "one": {"family": "qwen2-moe"},
    "EP2": {"family": "qwen3-moe", "ep": 2, "task": "dpo", "micro_batch_tokens": 120, "balance_loss": 0.5},
    "CP2": {"cp": 2, "task": "dpo"},
    "9": {"family": "9 heads", "tp": 2, "lora_rank": 4},
    "TP2": {"family": "qwen2-moe", "tp": 2, "lora_rank": 4},
    "mixtral": {
        "family": "mixtral",
        "tp": 2,
        "cp": 2,
        "ep": 2,
        "recompute": True,
        "dtype": "bf16",
        "offload_optimizer": True,
    },
}


@pytest.mark.parametrize("name", CASES)
def test_case(job, name):
    assert_parity(job(**CASES[name]))
