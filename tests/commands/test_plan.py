"""`plan` against measured memory, the real model's parameters, and the launch scripts."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from benchmarks.tensor_memory import peak_of
from megatron_ext import plan, train
from megatron_ext.cli.main import main
from megatron_ext.commands.plan import read_workload
from megatron_ext.families import read_model
from megatron_ext.options.base import flags
from megatron_ext.options.plan import PlanOptions
from megatron_ext.parallel.hardware import Cpu, Cuda
from megatron_ext.parallel.layout import Layout
from megatron_ext.training.layouts import check_layout
from megatron_ext.training.planning.search import estimate
from tests import ranks, tiny
from tests.conftest import slow_unless
from tests.scripts.helpers import ROOT, job_options, printed
from tests.scripts.test_launch import NODE

SCRIPTS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("examples/*/*B.sh"))
CONFIGS = ROOT / "examples" / "qwen2_5" / "configs"


def test_the_recommended_command_trains_and_no_weights_were_needed(job, tmp_path, capsys):
    options = job("dpo", output=tmp_path / "run", lora_rank=2, shuffle=False, steps=1)
    del options["nproc"]
    model = shutil.copytree(
        options["model"], tmp_path / "my model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    assert main(["plan", *flags(options | {"model": model, "gpus": 2})]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {tuple(line.split()[:3]) for line in lines[2:8]} == {
        ("1", "1", "2"),
        ("2", "1", "1"),
        ("1", "2", "1"),
    }
    shutil.copy(options["model"] / "model.safetensors", model)
    assert main(shlex.split(lines[-1])[1:]) == 0
    assert json.loads((tmp_path / "run" / "run.json").read_text())["options"]["shuffle"] is False


def test_what_cannot_run_is_explained(capsys):
    common = ["plan", "--task", "sft", "--model", str(CONFIGS / "72B"), "--max-length", "4096"]
    assert main([*common, "--gpus", "4"]) == 2
    assert "no layout fits" in capsys.readouterr().err
    assert main([*common, "--gpus", "8", "--tp", "3"]) == 2
    assert "--tp 3 cannot split" in capsys.readouterr().err
    assert main([*common, "--gpus", "8", "--lora-rank", "16"]) == 0


def test_the_bubble_of_equal_stages_and_microbatches_is_the_textbook_one():
    values = {
        "task": "sft",
        "model": CONFIGS / "72B",
        "max_length": 512,
        "global_batch_size": 12,
        "micro_batch_size": 1,
    }
    work = read_workload(PlanOptions.parse(values), Cuda())
    vars(work)["costs"] = [1.0] * 80
    assert estimate(work, Layout(pp=4)).bubble == pytest.approx(3 / (12 + 3))
    assert estimate(work, Layout(pp=4, virtual_stages=2)).bubble == pytest.approx(1.5 / (12 + 1.5))


@pytest.mark.parametrize("task", ["sft", "dpo"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_each_scripts_layout_fits_80_gb_in_the_worst_case(script, task):
    path = ROOT / script
    options = job_options(printed(script, task, DATA="data.jsonl", **NODE)).model_dump(exclude_unset=True)
    del options["data"]
    gpus = int(re.search(r"(\d+) or more GPUs", path.read_text())[1])
    fixed = (
        {"recompute": False, "cp": 1, "ep": 1, "offload_optimizer": False}
        | options
        | {"model": path.parent / "configs" / path.stem}
    )
    result = plan(**fixed, gpus=gpus, gpu_memory=80)
    assert len(result.estimates) == 1 and result.command, str(result)


def test_recomputing_more_layers_of_each_stage_saves_more_memory():
    options = {"task": "sft", "model": CONFIGS / "7B", "max_length": 4096, "gpus": 2, "tp": 1, "pp": 2}
    choices = [{"recompute": False}, *({"recompute_layers": n} for n in (1, 8, 28)), {"recompute": True}]
    plans = [plan(**options, **choice, gpu_memory=200) for choice in choices]
    none, one, eight, every, whole = (own.estimates[0].ranks[0].activations for own in plans)
    assert none > one > eight > every == whole
    assert [len(own.estimates) for own in plans] == [1] * 5
    assert "--recompute-layers 8" in plans[2].command


def test_offloading_lets_7b_train_in_full_on_one_card_and_is_only_a_last_resort():
    options = {"task": "dpo", "model": CONFIGS / "7B", "max_length": 2048, "gpu_memory": 80}
    alone = plan(**options, gpus=1)
    assert "--offload-optimizer" in alone.command and " host " in str(alone)
    assert alone.estimates[0].memory.host == 12 * read_model(CONFIGS / "7B").size
    assert not any(own.offload_optimizer or own.layout.cp > 1 for own in plan(**options, gpus=8).estimates)


def test_7b_can_use_eight_gpus_for_tp_and_long_samples_bring_in_cp():
    options = {
        "task": "sft",
        "model": CONFIGS / "7B",
        "max_length": 65536,
        "gpus": 8,
        "pp": 1,
        "recompute": False,
    }
    found = {(own.layout.tp, own.layout.cp): own.memory for own in plan(**options).estimates}
    assert {(8, 1), (4, 2), (1, 8)} <= found.keys()
    assert 0.5 < found[1, 2].activations / found[1, 1].activations < 0.55


def test_ep_divides_the_experts_memory_and_is_chosen_for_the_user():
    folder = ROOT / "examples" / "qwen3" / "configs" / "30B-A3B"
    options = {
        "task": "sft",
        "model": folder,
        "max_length": 2048,
        "gpus": 16,
        "tp": 1,
        "pp": 1,
        "recompute": True,
    }
    one, two = (plan(**options, ep=ep).estimates[0].memory for ep in (1, 2))
    in_experts = sum(weight.size for weight in read_model(folder).weights if weight.experts)
    assert (one.weights - two.weights, one.gradients - two.gradients) == (in_experts, 2 * in_experts)
    assert "--ep 8" in plan(**options).command


def test_a_tower_that_trains_is_counted():
    folder = ROOT / "examples" / "omni" / "configs" / "7B"
    options = {"task": "sft", "model": folder, "max_length": 512, "gpus": 1, "recompute": False}
    options["offload_optimizer"] = False
    frozen, full = (plan(**options, tower=tuning).estimates[0].memory for tuning in ("frozen", "full"))
    size = sum(weight.size for weight in read_model(folder).weights if weight.component == "tower")
    assert size > 1e9 and full.weights == frozen.weights
    assert (full.gradients - frozen.gradients, full.optimizer - frozen.optimizer) == (4 * size, 12 * size)


ONE_RANK_OF_64 = """
import json, sys, torch
from pathlib import Path
from torch.testing._internal.distributed.fake_pg import FakeStore
from megatron_ext.models.cuts import stage_layers
from megatron_ext.models.model import Model
from megatron_ext.models.config import PrecisionSettings
from megatron_ext.parallel import mcore
from megatron_ext.parallel.mcore import on_cpu
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.hardware import Cpu
from megatron_ext.parallel.layout import Layout
from megatron_ext.options.plan import PlanOptions
from megatron_ext.commands.plan import read_workload

work = read_workload(PlanOptions.parse(json.loads(sys.argv[1])), Cpu())
on_cpu.adapt_megatron_core()
torch.distributed.init_process_group("fake", store=FakeStore(), rank=63, world_size=64)
mcore.parallel_state.initialize_model_parallel(8, 4, create_gloo_process_groups=False)
groups = Groups(Layout(8, 4, 2), Cpu(), torch.device("meta"), mcore.ProcessGroupCollection.use_mpu_process_groups())
with torch.device("meta"):
    model = Model(work.spec, groups, stage_layers(work.costs, 4), PrecisionSettings(torch.bfloat16))
print(sum(parameter.numel() for stage in model.stages for parameter in stage.parameters()))
"""


@pytest.mark.slow
def test_one_rank_of_72b_has_the_predicted_parameters():
    options = {"task": "sft", "model": str(CONFIGS / "72B"), "max_length": 4096}
    built = subprocess.run(
        [sys.executable, "-c", ONE_RANK_OF_64, json.dumps(options)], capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    predicted = plan(**options, gpus=64, tp=8, pp=4, recompute=False).estimates[0]
    assert int(built.stdout) == predicted.ranks[-1].weights / 2
    assert sum(rank.weights for rank in predicted.ranks) * 8 / 2 == pytest.approx(72.71e9, rel=1e-3)


def test_the_measured_peak_survives_a_missed_free():
    events = [(0, 100, 50), (1, 150, 30), (2, 120, 20), (3, 150, -30), (4, 200, 70)]
    assert peak_of(events) == 90  # the first block was gone by the third event


SETTINGS = {
    "one rank": {"task": "dpo"},
    "LoRA": {"task": "dpo", "lora_rank": 16},
    "LoRA, recomputed": {"lora_rank": 16, "recompute": True},
    "LoRA, half recomputed": {"lora_rank": 16, "recompute_layers": 15},
    "PP2, LoRA": {"pp": 2, "lora_rank": 8},
    "DP2, recomputed": {"nproc": 2, "recompute": True},
    "TP3, sequence parallel": {"tp": 3, "sequence_parallel": True},
}


@pytest.mark.parametrize(
    "name", slow_unless(SETTINGS, long=["one rank", "LoRA", "LoRA, half recomputed", "LoRA, recomputed"])
)
def test_memory_is_within_15_percent_on_smollm2(job, smollm2_name, tmp_path, monkeypatch, name):
    options = job(
        model=smollm2_name,
        steps=1,
        save_every=0,
        micro_batch_size=1,
        **SETTINGS[name],
    )
    assert_within_15_percent(options, tmp_path, monkeypatch, name)


WIDE = {"hidden_size": 256, "num_hidden_layers": 4, "head_dim": 64, "intermediate_size": 1024}
MIXTURE = WIDE | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
WIDE_SETTINGS = {
    "EP2": ("qwen3-moe", MIXTURE, {"task": "dpo", "ep": 2}),
    "TP2, shared experts, LoRA": ("qwen2-moe", MIXTURE, {"tp": 2, "ep": 2, "lora_rank": 8}),
    "CP2": ("qwen2", WIDE, {"task": "dpo", "cp": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDE_SETTINGS)
def test_memory_is_within_15_percent_with_experts_and_cp(job, tmp_path, monkeypatch, name):
    """On samples so long that activations are most of it."""
    family, sizes, settings = WIDE_SETTINGS[name]
    model = tiny.write_model(tmp_path / "model", family, max_position_embeddings=8192, **sizes)
    options = job(model=model, steps=1, save_every=0, micro_batch_size=1, max_length=8192, **settings)
    assert_within_15_percent(options, tmp_path, monkeypatch, name, repeats=70)


def assert_within_15_percent(options, tmp_path, monkeypatch, name, repeats=12):
    copies = max(options["nproc"] // options.get("tp", 1) // options.get("cp", 1), 1)
    text, answer = " ".join(tiny.WORDS * repeats), "chosen" if options["task"] == "dpo" else "response"
    row = {"prompt": text, answer: text} | ({"rejected": "No."} if options["task"] == "dpo" else {})
    (data := tmp_path / "rows.jsonl").write_text((json.dumps(row) + "\n") * copies)
    options |= {"data": data, "global_batch_size": copies}
    ranks.plant(monkeypatch, "trace_memory", folder=str(tmp_path))
    train(**options, output=tmp_path / "run")

    work = read_workload(PlanOptions.parse(options), Cpu())
    layout = check_layout(work.options, work.spec, options["nproc"])
    predicted = estimate(work, layout)
    for rank in range(layout.ranks):
        measured = int((tmp_path / f"{rank}.peak").read_text())
        expected = predicted.ranks[rank * layout.pp // layout.ranks]
        print(
            f"{name}, rank {rank}: measured {measured / 1e6:.0f} MB, predicted {expected.total / 1e6:.0f} MB"
        )
        assert expected.total == pytest.approx(measured, rel=0.15)
