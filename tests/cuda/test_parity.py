"""The CUDA branch against Transformers: on the GPUs present, or else on pretend ones with Triton interpreted."""

import json
from pathlib import Path

import pytest

from megatron_ext import verify
from megatron_ext.objectives.pair_losses import PAIR_LOSSES
from tests import ranks, tiny
from tests.conftest import slow_unless
from tests.verification import test_wide_layouts as wide
from tests.verification.test_trees import tree_job

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("gpu")]

LORA, BF16 = {"lora_rank": 4}, {"dtype": "bf16", "lr": 1e-4}
FEW = {"global_batch_size": 4}
SEQUENCE = {"tp": 2, "sequence_parallel": True}
# In fp32 the limits are tight, and every Triton kernel runs. Flash attention needs half precision.
CASES = {
    "TP2, DPO": {"task": "dpo", "tp": 2},
    "TP2, sequence parallel, Qwen3, LoRA": {"family": "qwen3", **SEQUENCE, **LORA},
    "PP2, virtual stages, tied": {
        "pp": 2,
        "virtual_stages": 2,
        "family": "qwen2-tied",
        "micro_batch_size": 2,
    },
    "DP2, sharded, tied": {"task": "dpo", "nproc": 2, "family": "qwen2-tied", "micro_batch_size": 2},
    "bf16, DPO, TP2 x PP2": {"task": "dpo", **SEQUENCE, "pp": 2, **BF16},
    "bf16, LoRA, DP2": {"nproc": 2, **LORA, **BF16},
    "bf16, DPO, CP2 x EP2": {"task": "dpo", "family": "qwen2-moe", "cp": 2, "ep": 2, **BF16, **FEW},
    "one rank, stacked": {"task": "dpo", "batch_form": "stacked", "micro_batch_size": 3},
    "PP3": {"pp": 3, "family": "llama3", "micro_batch_tokens": 97},
    "TP2, Qwen3, recomputed": {"task": "dpo", "family": "qwen3", **SEQUENCE, "recompute": True},
    "TP2 x DP2, LoRA": {"task": "dpo", "tp": 2, "nproc": 4, **LORA, "micro_batch_size": 2},
    "DP2 x virtual stages": {"pp": 2, "virtual_stages": 2, "nproc": 4, "micro_batch_size": 2},
    "DP2, whole optimizer": {"nproc": 2, "distributed_optimizer": False, "family": "qwen2-yarn"},
    "PiSSA, recomputed": {**SEQUENCE, **LORA, "lora_init": "pissa", "recompute": True},
    "some targets, tied head": {
        "pp": 2,
        "family": "qwen2-tied",
        **LORA,
        "lora_targets": ["q_proj", "v_proj", "up_proj"],
        "lora_also_train": ["lm_head"],
    },
    "bf16, DP2, Qwen3": {"task": "dpo", "nproc": 2, "family": "qwen3", **BF16},
    "bf16, LoRA, virtual stages": {"task": "dpo", "pp": 2, "virtual_stages": 2, **LORA, **BF16},
    "bf16, plain text, TP2": {"task": "pretrain", "tp": 2, "max_length": 31, **BF16},
    "TP2 x EP2, balanced": {"family": "qwen3-moe", "tp": 2, "ep": 2, "balance_loss": 0.5, **FEW},
    "bf16, LoRA, EP2 x PP2": {"task": "dpo", "family": "mixtral", "ep": 2, "pp": 2, **LORA, **BF16, **FEW},
    "bf16, EP2 x DP4, offloaded": {
        "family": "mixtral",
        "ep": 2,
        "nproc": 4,
        "offload_optimizer": True,
        **BF16,
    },
    "9 heads, TP2 x CP2": {"task": "dpo", "family": "9 heads", "tp": 2, "cp": 2, "recompute": True, **FEW},
    "Qwen3.5, DPO, TP2 x PP2": {"task": "dpo", "family": "qwen3.5", "tp": 2, "pp": 2, **FEW},
    "Qwen3.5-MoE, bf16, CP2 x EP2": {"family": "qwen3.5-moe", "cp": 2, "ep": 2, **BF16, **FEW},
    "Qwen3-Next, LoRA": {"task": "dpo", "family": "qwen3-next", **LORA, **FEW},
    "Mistral, bf16, DPO, TP2": {"task": "dpo", "family": "mistral", "tp": 2, **BF16, **FEW},
    "Gemma 3, TP2 x PP2": {"family": "gemma3", **SEQUENCE, "pp": 2, **FEW},
    "Gemma 3, bf16, DPO, DP2": {"task": "dpo", "family": "gemma3", "nproc": 2, **BF16, **FEW},
    "fp16, PP2": {"dtype": "fp16", "pp": 2},
    "bf16, only torch's kernels": {"task": "dpo", "kernels": "torch", **BF16},
}


def assert_parity(options):
    """On the fewest layers that have an ordinary one and a last one, since interpreting takes a second for each."""
    verdict = verify(**options, layers=max(2, options.get("pp", 1) * options.get("virtual_stages", 1)))
    assert verdict.passed, f"\n{verdict}"


@pytest.mark.parametrize(
    "name",
    slow_unless(
        CASES,
        *list(CASES)[:7],
        releases=[*list(CASES)[1:4], "bf16, DPO, CP2 x EP2", "bf16, DPO, TP2 x PP2", "bf16, plain text, TP2"],
        long=[
            "bf16, LoRA, virtual stages",
            "TP2 x DP2, LoRA",
            "bf16, DP2, Qwen3",
            "TP2, Qwen3, recomputed",
            "PP3",
            "Qwen3-Next, LoRA",
            "Gemma 3, TP2 x PP2",
        ],
    ),
)
def test_case(job, name):
    assert_parity(job(**CASES[name]))


def wide_cases():
    """All that `test_wide_layouts` has on the CPU's kernels."""
    yield from (pytest.param(case.values[0], id=case.id) for case in wide.pairs())
    for name, options in wide.CASES.items():
        if name != "EP2 x virtual stages":  # it needs a deeper model
            yield pytest.param(options, id=name)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("options", list(wide_cases()))
def test_wide_layout(job, options):
    assert_parity(job(**{name: value for name, value in options.items() if name != "layers"} | FEW))


@pytest.mark.slow
def test_a_rank_whose_experts_get_no_token(job, tmp_path):
    model = tiny.write_with_idle_experts(tmp_path / "model")
    assert_parity(job(model=model, ep=2, recompute=True, **BF16, **FEW))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("task", ["dpo", "sft"])
def test_answers_shorter_than_cp(job, tmp_path, task):
    wide.test_answers_shorter_than_cp_and_a_replica_without_samples(job, tmp_path, task)


@pytest.mark.slow
def test_samples_that_share_system_prompts(job, tmp_path):
    system = [{"role": "system", "content": "north of the lamp " * 4}]
    rows = [{"messages": system + row["messages"]} for row in tiny.rows("sft", 24)]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert_parity(job(data=data, **BF16))


TASKS = {
    "kto": {"task": "kto", "tp": 2, "pp": 2},
    "distill": {"task": "distill", "tp": 2, "pp": 2, "top_k": 9, **BF16},
    "reward": {"task": "reward", **SEQUENCE, "pp": 2},
}


@pytest.mark.parametrize("name", slow_unless(TASKS))
def test_task(job, tiny_model, name):
    teacher = {"teacher": tiny_model("qwen3")} if name == "distill" else {}
    assert_parity(job(**TASKS[name], **teacher, global_batch_size=3))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", pytest.param("qwen3.5", marks=pytest.mark.long)])
def test_trees(job, tmp_path, family):
    assert_parity(tree_job(job, tmp_path, family=family, **BF16) | {"global_batch_size": 1})


@pytest.mark.slow
def test_long_answers_in_several_tiles(job, monkeypatch):
    ranks.plant(monkeypatch, "small_tiles")
    assert_parity(job("dpo", "qwen2-tied", tp=2, loss="ipo", global_batch_size=3))


@pytest.mark.slow
def test_a_users_loss_on_long_answers(job, monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "extending" / "dpop.py"
    ranks.plant(monkeypatch, "small_tiles")
    assert_parity(job("dpo", tp=2, loss=f"{example}:dpop", global_batch_size=3))


@pytest.mark.slow
@pytest.mark.parametrize("loss", PAIR_LOSSES)
def test_loss(job, loss):
    """With only torch's kernels, since a loss uses none of ours and interpreting them is slow."""
    smoothing = {"label_smoothing": 0.1} if "label_smoothing" in PAIR_LOSSES[loss].options else {}
    assert_parity(job("dpo", loss=loss, kernels="torch", global_batch_size=3, lr=1e-4, **smoothing))
