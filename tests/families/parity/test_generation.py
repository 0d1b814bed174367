"""Check that each multimodal family generates on real ranks what Transformers does."""

import pytest

from tests.conftest import slow_unless
from tests.generation.sampling import GREEDY, SAMPLED, Case, assert_parity, run

pytestmark = pytest.mark.parity

LAYOUTS = {
    "TP2 x PP2": ({"tp": 2, "pp": 2}, ["qwen2_5_vl", "thinker"]),
    "TP2 x PP2, cut in the tower": (
        {"tp": 2, "pp": 2, "pipeline_cuts": ["vision.1"]},
        ["qwen2_vl", "qwen3_vl", "llava", "xcomposer"],
    ),
    "CP2 x PP2": ({"cp": 2, "pp": 2}, ["qwen3_5", "llava-dinov2"]),
    "PP2 x DP2, EP2": ({"pp": 2, "ep": 2}, ["qwen3_vl_moe", "qwen3_5_moe", "qwen3_omni"]),
}


@pytest.mark.parametrize("name", slow_unless(LAYOUTS, "TP2 x PP2"))
def test_families(job, name):
    """The second cache is so small that answers lose their pages, and their media pass the towers again."""
    layout, families = LAYOUTS[name]
    cases = [Case.of(job("sft", family, **layout), count=5) for family in families]
    for case in cases:
        longest = max(len(prompt.ids) for prompt in case.prompts.samples)
        crowded = SAMPLED.changed(answers=2, cache_tokens=longest + SAMPLED.max_new_tokens)
        case.samplings = GREEDY.changed(max_new_tokens=8), crowded
    for case in run(cases):
        assert_parity(case)
