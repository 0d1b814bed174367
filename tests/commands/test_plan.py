"""What `plan` recommends, prints and refuses."""

import json
import shlex
import shutil

import pytest

from megatron_ext import InputError, plan
from megatron_ext.cli.main import main
from megatron_ext.families import read_model
from megatron_ext.options.base import flags
from tests.scripts.helpers import ROOT

CONFIGS = ROOT / "examples" / "qwen2_5" / "configs"


def test_the_recommended_command_trains_and_no_weights_were_needed(job, tmp_path, capsys):
    options = job("dpo", output=tmp_path / "run", lora_rank=2, shuffle=False, steps=1)
    del options["nproc"]
    model = shutil.copytree(
        options["model"], tmp_path / "my model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    assert main(["plan", *flags(options | {"model": model, "gpus": 2})]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {tuple(line.split()[:3]) for line in lines[2:7]} == {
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


def test_recomputing_more_layers_of_each_stage_saves_more_memory():
    options = {"task": "sft", "model": CONFIGS / "7B", "max_length": 4096, "gpus": 2, "tp": 1, "pp": 2}
    choices = [{"recompute": False}, *({"recompute_layers": n} for n in (1, 8, 28)), {"recompute": True}]
    plans = [plan(**options, **choice, micro_batch_size=1, gpu_memory=200) for choice in choices]
    none, one, eight, every, whole = (own.estimates[0].ranks[0].step.activations for own in plans)
    assert none > one > eight > every == whole
    assert [len(own.estimates) for own in plans] == [1] * 5
    assert "--recompute-layers 8" in plans[2].command


def test_offloading_lets_7b_train_in_full_on_one_card_and_is_only_a_last_resort():
    options = {"task": "dpo", "model": CONFIGS / "7B", "max_length": 2048, "gpu_memory": 80}
    alone = plan(**options, gpus=1)
    assert "--offload-optimizer" in alone.command and " offload " in str(alone)
    assert alone.estimates[0].memory.state.offloaded == 12 * read_model(CONFIGS / "7B").size
    assert not any(own.offload_optimizer or own.layout.cp > 1 for own in plan(**options, gpus=8).estimates)


def test_7b_can_use_eight_gpus_for_tp_and_long_samples_bring_in_cp():
    options = {
        "task": "sft",
        "model": CONFIGS / "7B",
        "max_length": 65536,
        "gpus": 8,
        "pp": 1,
        "recompute": False,
        "selective_recompute": "off",
    }
    found = {(own.layout.tp, own.layout.cp): own.memory.step for own in plan(**options).estimates}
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
    one, two = (plan(**options, ep=ep).estimates[0].memory.state for ep in (1, 2))
    in_experts = sum(weight.size for weight in read_model(folder).weights if weight.experts)
    assert (one.weights - two.weights, one.gradients - two.gradients) == (in_experts, 2 * in_experts)
    assert "--ep 8" in plan(**options).command


def test_a_tower_that_trains_is_counted():
    folder = ROOT / "examples" / "omni" / "configs" / "7B"
    options = {"task": "sft", "model": folder, "max_length": 512, "gpus": 1, "recompute": False}
    options["offload_optimizer"] = False
    frozen, full = (plan(**options, tower=tuning).estimates[0].memory.state for tuning in ("frozen", "full"))
    size = sum(weight.size for weight in read_model(folder).weights if weight.component == "tower")
    assert size > 1e9 and full.weights == frozen.weights
    assert (full.gradients - frozen.gradients, full.optimizer - frozen.optimizer) == (4 * size, 12 * size)


def test_json_lists_every_layout_and_the_table_the_best_few(capsys):
    words = flags({"task": "dpo", "model": CONFIGS / "7B", "max_length": 2048, "gpus": 8, "show": 3})
    assert main(["plan", *words, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    layouts = found["layouts"]
    assert len(layouts) == 20 and found["recommended"] == layouts[0] and "traced_peak_gb" not in layouts[0]
    for own in layouts:
        assert own["tp"] * own["pp"] * own["cp"] * own["dp"] == 8 and own["ep"] == 1
        assert list(own["phases_gb"]) == ["building", "scoring", "step", "saving", "export"]
        assert own["peak_gb"] == max(own["phases_gb"].values())
        assert own["fits"] == (own["peak_gb"] <= found["usable_gb"])
    times = [own["run_seconds"] for own in layouts if own["fits"]]
    assert times == sorted(times)
    # A checkpoint of weights and two moments in fp32, and the model in bf16.
    assert found["disk_gb"]["output"] == pytest.approx(14 * read_model(CONFIGS / "7B").size / 1e9, rel=1e-3)

    assert main(["plan", *words]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[5].startswith("and 17 more") and lines[-1] == found["command"]
    assert lines[2].split()[5] == f"{layouts[0]['peak_gb']:.1f}"


def test_json_recommends_nothing_if_nothing_fits(capsys):
    words = flags({"task": "sft", "model": CONFIGS / "72B", "max_length": 512, "gpus": 1, "trace": True})
    assert main(["plan", *words, "--json"]) == 2
    found = json.loads(capsys.readouterr().out)
    assert found["recommended"] is found["command"] is None and not found["layouts"][0]["fits"]


@pytest.mark.parametrize(
    ("given", "name", "gigabytes"),
    [
        ({}, "H100", 84.9),
        ({"gpu_memory": 80}, "H100", 84.9),
        ({"gpu_memory": 70}, "H100", 70.0),
        ({"gpu_memory": 24}, "RTX-4090", 25.2),
        ({"gpu_type": "a100", "gpu_memory": 40}, "A100", 42.2),
    ],
)
def test_a_card_has_its_real_size(given, name, gigabytes):
    found = plan(task="sft", model=CONFIGS / "0.5B", max_length=512, gpus=1, **given).as_json()
    assert (found["gpu_type"], round(found["gpu_gb"], 1)) == (name, gigabytes)


def test_the_hosts_memory_limits_offloading():
    options = {"task": "sft", "model": CONFIGS / "7B", "max_length": 2048, "gpus": 1}
    assert 12 * 7.6e9 < plan(**options, host_memory=128).recommended.host_bytes < 100e9
    cramped = plan(**options, host_memory=64)
    assert cramped.command is None and "host needs 9" in cramped.obstacle


def test_a_teacher_is_planned_in_a_layout_of_its_own():
    options = {"task": "distill", "model": CONFIGS / "0.5B", "teacher": CONFIGS / "72B", "max_length": 2048}
    found = plan(**options, gpus=8)
    best = found.recommended
    teacher = best.scoring.layout
    assert best.layout.dp == 8 and teacher.tp * teacher.pp > 1
    assert best.peak >= best.scoring.peak > 2 * 72e9 / teacher.tp / teacher.pp
    assert found.disk_bytes["cache"] > 0
    assert "the second model needs 14" in plan(**options, gpus=1).obstacle
    with pytest.raises(InputError, match="--teacher"):
        plan(**options | {"teacher": "./no/such"}, gpus=8)
    assert "--scoring-layout pp=4" in plan(**options, gpus=8, scoring_layout=["pp=4"]).command


def test_a_schedule_is_not_held_to_the_length_of_a_run_without_data():
    options = {"task": "sft", "model": CONFIGS / "0.5B", "max_length": 512, "gpus": 1}
    assert "--decay-steps 100" in plan(**options, lr_schedule="wsd", decay_steps=100).command


def test_more_gpus_than_samples_get_a_layout_that_train_accepts():
    found = plan(task="sft", model=CONFIGS / "7B", max_length=512, gpus=16, global_batch_size=4)
    assert {own.layout.dp for own in found.estimates} == {1, 2, 4}


def test_sequence_parallel_is_taken_where_tp_is_searched():
    found = plan(task="sft", model=CONFIGS / "7B", max_length=512, gpus=4, sequence_parallel=True)
    assert {(own.layout.tp > 1, own.layout.sequence_parallel) for own in found.estimates} == {
        (True, True),
        (False, False),
    }
