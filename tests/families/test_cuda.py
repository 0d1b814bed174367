"""Each family through the CUDA branch: on the GPUs present, or else on pretend ones."""

import pytest

from tests.cuda.conftest import gpu, pretend  # noqa: F401
from tests.families.test_parity import assert_parity

pytestmark = [pytest.mark.parity, pytest.mark.slow, pytest.mark.usefixtures("gpu")]

CASES = {
    "omni": (
        "dpo",
        {"tp": 2, "sequence_parallel": True, "lora_rank": 4, "tower": "lora", "projector": "lora"},
    ),
    "qwen2_5_vl": ("dpo", {"cp": 2, "dtype": "bf16", "lr": 1e-4, "tower": "full"}),
    "qwen2_vl": ("sft", {"pp": 2, "pipeline_cuts": ["vision.2"], "tower": "full"}),
    "llava": ("sft", {"dtype": "bf16", "lr": 1e-4, "nproc": 2, "tower": "full"}),
    "llava-dinov2": ("dpo", {"tower": "full", "recompute": True}),
}


@pytest.mark.parametrize("family", CASES)
def test_family(job, family):
    task, options = CASES[family]
    assert_parity(job(task, family, **options))
