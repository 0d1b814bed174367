"""Real ranks against one process running Transformers, with plain PyTorch losses and AdamW."""

import json

import pytest

from megatron_ext import verify
from tests import tiny
from tests.conftest import slow_unless

pytestmark = pytest.mark.parity

LAYOUTS = {
    "one rank": {},
    "TP2": {"tp": 2},
    "PP2": {"pp": 2},
    "PP3": {"pp": 3},
    "TP2 x PP2": {"tp": 2, "pp": 2},
    "DP2 x PP2, tied": {"pp": 2, "nproc": 4, "family": "qwen2-tied"},
    "TP2, sequence parallel": {"tp": 2, "sequence_parallel": True},
    "PP2, virtual stages": {"pp": 2, "virtual_stages": 2, "family": "qwen2-tied"},
}
BATCHING = {
    "packed, 1": {"micro_batch_size": 1},
    "packed, 3": {"micro_batch_size": 3},
    "stacked, 1": {"micro_batch_size": 1, "batch_form": "stacked"},
    "stacked, 3": {"micro_batch_size": 3, "batch_form": "stacked"},
}


def assert_parity(options):
    verdict = verify(**options)
    assert verdict.passed, f"\n{verdict}"


def cases():
    """Every pair of a layout, a task and a batching. In `make test`, a layout meets both tasks, forms and sizes."""
    for row, layout in enumerate(LAYOUTS):
        for column, batching in enumerate(BATCHING):
            task = ("sft", "dpo")[(row // 2 + column) % 2]
            quick = (column in (0, 3)) == (row % 2 == 0)
            marks = [pytest.mark.slow] * (not quick) + [pytest.mark.releases] * (column == row % 4)
            yield pytest.param(layout, task, batching, marks=marks)


@pytest.mark.parametrize(("layout", "task", "batching"), list(cases()))
def test_layout(job, layout, task, batching):
    assert_parity(job(task, **LAYOUTS[layout], **BATCHING[batching]))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "tp", "pp"), [("sft", 1, 1), ("dpo", 2, 1), ("dpo", 1, 2), ("sft", 2, 2)])
def test_micro_batches_of_two(job, task, tp, pp):
    assert_parity(job(task, tp=tp, pp=pp, micro_batch_size=2))


@pytest.mark.releases
@pytest.mark.parametrize("family", ["qwen2-tied", "qwen2-yarn", "qwen3", "llama3"])
def test_family(job, family):
    assert_parity(job("dpo", family, tp=2))


VARIANTS = {
    "Qwen3 norms under sequence parallelism": {"family": "qwen3", "tp": 2, "sequence_parallel": True},
    "TP2 x PP3": {"tp": 2, "pp": 3, "micro_batch_tokens": 97},
    "recomputation": {"task": "dpo", "tp": 2, "pp": 2, "recompute": True, "sequence_parallel": True},
    "chosen cuts": {"pp": 3, "pipeline_cuts": [3, 4]},
    "one microbatch": {"micro_batch_size": 8},
    "DP2, whole optimizer": {"nproc": 2, "distributed_optimizer": False, "micro_batch_size": 4},
    "DP2, overlapped": {
        "task": "dpo",
        "family": "qwen2-tied",
        "nproc": 2,
        "overlap_grad_reduce": "on",
        "micro_batch_size": 2,
    },
    "DP2 x virtual stages, overlapped": {
        "pp": 2,
        "virtual_stages": 2,
        "nproc": 4,
        "overlap_grad_reduce": "on",
        "micro_batch_size": 1,
    },
    "a replica without samples": {"task": "dpo", "nproc": 2, "global_batch_size": 9},
    "plain text": {"task": "pretrain", "pp": 2, "max_length": 31},
    "mean over samples": {"loss_average": "sample", "nproc": 2},
    "warm-up, no clipping": {"warmup_steps": 2, "clip_grad": 0, "lr_schedule": "linear", "steps": 5},
    "bf16": {"task": "dpo", "dtype": "bf16", "tp": 2, "pp": 2, "lr": 1e-4},
    "bf16, one rank": {"task": "dpo", "dtype": "bf16", "lr": 1e-4},
    "bf16 LoRA, one rank": {"dtype": "bf16", "lora_rank": 4},
    "bf16, DP2": {"dtype": "bf16", "nproc": 2, "family": "qwen2-tied"},
    "fp16": {"dtype": "fp16", "pp": 2},
}


@pytest.mark.parametrize(
    "name",
    slow_unless(VARIANTS, *VARIANTS, releases=["recomputation", "DP2 x virtual stages, overlapped", "fp16"]),
)
def test_variant(job, name):
    assert_parity(job(**VARIANTS[name]))


@pytest.mark.parametrize(
    "lora", [{"recompute_layers": 1}, {"lora_rank": 4, "recompute": True}], ids=["full", "LoRA"]
)
def test_samples_that_share_system_prompts(job, tmp_path, lora):
    systems = [[], *([{"role": "system", "content": f"{word} the lamp " * 4}] for word in ("north", "quiet"))]
    rows = [{"messages": systems[n % 3] + row["messages"]} for n, row in enumerate(tiny.rows("sft", 24))]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert_parity(job(data=data, tp=2, pp=2, sequence_parallel=True, micro_batch_size=6, **lora))


OBJECTIVES = {
    "smoothed": {"label_smoothing": 0.2},
    "ipo": {"loss": "ipo"},
    "hinge": {"loss": "hinge", "beta": 0.5},
    "with sft": {"sft_weight": 0.3},
    "simpo": {"loss": "simpo", "simpo_margin": 0.7},
    "orpo": {"loss": "orpo"},
}


@pytest.mark.parametrize("name", slow_unless(OBJECTIVES, "with sft", "simpo"))
def test_objective(job, name):
    assert_parity(job("dpo", tp=2, micro_batch_size=3, **OBJECTIVES[name]))


LORA = {
    "TP2 x PP2": {"tp": 2, "pp": 2},
    "TP2 x PP2, sequence parallel": {"tp": 2, "pp": 2, "sequence_parallel": True},
    "PiSSA, recomputed": {
        "tp": 2,
        "sequence_parallel": True,
        "lora_init": "pissa",
        "rslora": True,
        "recompute": True,
    },
    "some targets, DP2": {
        "nproc": 2,
        "lora_targets": ["q_proj", "v_proj", "up_proj"],
        "batch_form": "stacked",
    },
    "tied embeddings too": {"pp": 2, "family": "qwen2-tied", "lora_also_train": ["lm_head"]},
    "a stage with nothing to train": {
        "pp": 3,
        "lora_targets": ["layers.2.mlp.down_proj"],
        "pipeline_cuts": [2, 3],
    },
}


@pytest.mark.parametrize("task", slow_unless(["sft", "dpo"], "dpo"))
@pytest.mark.parametrize("name", slow_unless(LORA, *list(LORA)[1:4]))
def test_lora_matches_peft(job, name, task):
    assert_parity(job(task, lora_rank=4, **LORA[name]))
