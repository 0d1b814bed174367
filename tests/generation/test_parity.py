"""Check that each text family generates on real ranks what Transformers does, under every axis of a layout."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.conftest import ON_CPU, ON_CUDA, slow_unless
from tests.generation.sampling import GREEDY, SAMPLED, Case, assert_parity, run

pytestmark = [pytest.mark.parity, ON_CUDA]

LAYOUTS = {
    "TP2 x PP2": ({"tp": 2, "pp": 2}, ["qwen2-tied", "gemma3", "qwen3.5", "9 heads"]),
    "PP2 x DP2, EP2": ({"pp": 2, "ep": 2}, ["qwen3.5-moe", "mixtral", "qwen3-moe-window"]),
    "TP2 x CP2, EP4": ({"tp": 2, "cp": 2, "ep": 4}, ["qwen3-next", "qwen2-moe", "qwen3-moe"]),
    "CP2 x DP2": ({"cp": 2, "nproc": 4}, ["mistral", "qwen2-yarn", "qwen3"]),
    "TP2 x PP2, virtual stages": (
        {"tp": 2, "pp": 2, "virtual_stages": 2, "sequence_parallel": True},
        ["qwen2", "llama3"],
    ),
    "PP3": ({"pp": 3}, ["qwen2-window", "qwen3.5"]),
}


@pytest.mark.parametrize("name", slow_unless(LAYOUTS, "TP2 x PP2", "PP2 x DP2, EP2", releases=["TP2 x PP2"]))
def test_families(job, name):
    layout, families = LAYOUTS[name]
    for case in run([Case.of(job("sft", family, **layout)) for family in families]):
        assert_parity(case)


@ON_CPU
def test_the_cpu_kernels_with_cut_distributions(job):
    samplings = GREEDY, SAMPLED.changed(top_k=20, top_p=0.7)
    families = "qwen2", "gemma3", "qwen3.5-moe"
    layout = {"tp": 2, "sequence_parallel": True}
    for case in run([Case.of(job("sft", family, **layout), samplings) for family in families]):
        assert_parity(case)


@pytest.mark.slow
def test_adapters_and_quantized_bases(job, tiny_model, tmp_path):
    def adapter(family):
        config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        torch.manual_seed(1)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model(family)), config)
        model.save_pretrained(tmp_path / family)
        return tmp_path / family

    jobs = [
        job("sft", "qwen3.5", tp=2, pp=2, adapter=adapter("qwen3.5")),
        job("sft", "qwen2", tp=2, pp=2, adapter=adapter("qwen2"), quantize="nf4"),
    ]
    for case in run([Case.of(options) for options in jobs]):
        assert_parity(case)
