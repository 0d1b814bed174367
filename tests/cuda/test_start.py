"""Test what a rank sets up and decides when it starts on a GPU, and what it says when it stalls there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_ext import InputError, RunError, train, verify
from megatron_ext.parallel import hardware
from megatron_ext.parallel.launch.environment import cuda_environment
from megatron_ext.planning.sizing import BUDGETS
from tests import pretend_gpu, ranks, tiny
from tests.conftest import read_metrics, slow_unless


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("small"), num_hidden_layers=2)


@pytest.fixture
def small(job, model):
    return lambda task="sft", **options: job(
        task,
        **{"model": model, "dtype": "bf16", "steps": 1, "global_batch_size": 2, "save_every": 0} | options,
    )


@pytest.mark.releases
def test_settings_of_a_rank(small, pretend, monkeypatch, tmp_path):
    pretend(memory=60 << 20)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun does
    ranks.plant(monkeypatch, "tests.cuda.plants:watch_settings", folder=str(tmp_path))
    options = small(tp=2, dtype=None)
    output = train(**options, output=tmp_path / "run")
    assert json.loads((output / "run.json").read_text())["options"]["dtype"] == "bf16"
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    expected = {
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    }
    assert expected.items() <= second["environment"].items()
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in os.environ
    assert not any(second["loose"]) and not second["gloo group"]
    assert BUDGETS[-1] < first["tokens"] == second["tokens"] < BUDGETS[0]


@pytest.mark.parametrize(
    ("tp", "capability", "given", "expected"),
    [(2, "9.0", None, "1"), (2, "10.0", None, None), (1, "9.0", None, None), (2, "8.0", "8", None)],
)
def test_one_connection_for_tp_before_blackwell(monkeypatch, tmp_path, tp, capability, given, expected):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\necho {capability}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    if given:
        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", given)
    assert cuda_environment(tp).get("CUDA_DEVICE_MAX_CONNECTIONS") == expected


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [("6.8.0-51-generic", "expandable_segments:True"), ("6.6.87.2-microsoft-standard-WSL2", None)],
)
def test_segments_expand_except_on_wsl(monkeypatch, kernel, expected):
    monkeypatch.setattr("platform.release", lambda: kernel)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    assert cuda_environment(1).get("PYTORCH_ALLOC_CONF") == expected


@pytest.mark.parametrize(
    ("plant", "named"), [("wrong_kernel", "SwiGLU"), ("top_left_flash", "shared prefix")]
)
def test_a_wrong_kernel_stops_the_run_before_step_1(small, pretend, monkeypatch, tmp_path, plant, named):
    pretend()
    ranks.plant(monkeypatch, f"tests.cuda.plants:{plant}")
    with pytest.raises(RunError, match=f'{named}" is wrong on pretend GPU in bf16.*--kernels torch'):
        train(**small(), output=tmp_path / "run")
    assert read_metrics(tmp_path / "run") == []
    if plant == "wrong_kernel":
        assert len(read_metrics(train(**small(kernels="torch"), output=tmp_path / "run"))) == 1


RUNS = {
    "in full": {"task": "dpo"},
    "LoRA with dropout, TP2": {"tp": 2, "sequence_parallel": True, "lora_rank": 4, "lora_dropout": 0.1},
    "LoRA on experts, EP2": {"ep": 2, "lora_rank": 4, "selective_recompute": "on"},
}


@pytest.mark.parametrize("name", slow_unless(RUNS))
def test_the_check_launches_every_form_of_kernel_that_the_run_does(
    small, pretend, monkeypatch, tmp_path, name
):
    """Use a model whose layers' inputs have three widths, and whose vocabulary TP2 splits unevenly."""
    pretend()
    ranks.plant(monkeypatch, "tests.cuda.plants:compiled_forms", folder=str(tmp_path))
    family = "qwen3-moe" if "experts" in name else "qwen3"
    model = tiny.write_model(tmp_path / "model", family, num_hidden_layers=2)
    options = small(model=model, **RUNS[name])
    train(**options, output=tmp_path / "run")
    for rank in range(options["nproc"]):
        forms = json.loads((tmp_path / f"{rank}.json").read_text())
        assert forms["checked"]
        assert forms["unchecked"] == []


def test_without_triton_on_one_rank_all_take_plain_kernels_and_say_so_once(
    small, pretend, monkeypatch, tmp_path
):
    pretend(may_fall_back=True)
    ranks.plant(monkeypatch, "tests.cuda.plants:no_compiler", rank=1, log=str(tmp_path / "log"))
    assert verify(**small("dpo", tp=2, dtype="fp32", steps=2)).passed
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert line.startswith("Triton cannot launch (on another rank), so slower PyTorch operations are used")


def selected(device, broken, log):
    from megatron_ext.kernels import ops
    from tests.cuda import plants

    plants.flash_3(0, broken, log)
    return ops.select(device).description


@pytest.mark.parametrize(
    ("capability", "broken", "expected"),
    [
        ((9, 0), False, "FlashAttention 3"),
        ((9, 0), True, "torch's flash attention"),
        ((8, 0), False, "torch's flash attention"),
        ((7, 5), False, "attention by segment"),
    ],
)
def test_the_choice_of_attention(pretend, tmp_path, capability, broken, expected):
    log = tmp_path / "log"
    found = pretend_gpu.call(selected, broken, log, capability=capability, may_fall_back=True)
    assert found == f"Triton kernels, {expected}"
    assert ("undefined symbol" in log.read_text()) if broken else not log.exists()


@pytest.mark.slow
@pytest.mark.releases
def test_ranks_share_one_gpu_only_on_request(small, pretend, tmp_path):
    options = small("dpo", tp=2, pp=2, nproc=8, dtype="fp32", steps=2, sequence_parallel=True)
    pretend(count=1)
    with pytest.raises(InputError, match="8 ranks need a GPU each"):
        verify(**options)
    pretend(count=1, sharing="gloo")
    assert verify(**options).passed


def test_fp8_dpo_warns_and_keeps_its_reference_scores_to_itself(
    small, pretend, monkeypatch, tmp_path, capsys
):
    """Run the ranks without Transformer Engine, which is not here. Only the job's options say FP8."""
    monkeypatch.setattr(hardware.Hardware, "check_options", lambda *_: None)
    pretend()
    ranks.plant(monkeypatch, "tests.cuda.plants:without_transformer_engine")
    aligned = tiny.write_model(tmp_path / "model", num_hidden_layers=2, intermediate_size=96)
    train(**small("dpo", model=aligned, transformer_engine=True, fp8=True), output=tmp_path / "run")
    assert "adds noise to the margins" in capsys.readouterr().err
    assert any((tmp_path / "run" / "reference").iterdir())
    assert not Path(os.environ["MEGATRON_EXT_CACHE"], "reference").exists()


@pytest.mark.deadline
@pytest.mark.slow
def test_a_stall_is_put_where_the_gpu_stands(small, pretend, monkeypatch, tmp_path):
    pretend()
    ranks.plant(monkeypatch, "tests.cuda.plants:stuck_gpu", rank=0, phase="backward")
    with pytest.raises(
        RunError, match=r"(?s)^rank 0 .* stalled in backward, step 2, microbatch 1: .* in _share"
    ):
        train(**small(steps=2, timeout=6), output=tmp_path / "run")


@pytest.mark.deadline
@pytest.mark.slow
def test_a_rank_that_waits_for_its_gpu_is_not_the_one_at_fault(small, pretend, monkeypatch, tmp_path):
    pretend()
    ranks.plant(monkeypatch, "tests.cuda.plants:stuck_gpu", rank=0, phase="gradient reduction", hanging=1)
    with pytest.raises(RunError, match=r"^rank 1 .* stalled in gradient reduction") as failure:
        train(**small(steps=2, timeout=6, nproc=2), output=tmp_path / "run")
    assert re.search(r"rank 0: waiting in its GPU's queue \(gradient reduction, step 2\)", str(failure.value))


@pytest.mark.slow
def test_a_hybrid_without_flash_linear_attention_takes_plain_kernels_and_says_so(
    small, pretend, tiny_model, monkeypatch, tmp_path
):
    pretend(may_fall_back=True, has_fla=False)
    ranks.plant(monkeypatch, "tests.cuda.plants:_log_warnings", log=str(tmp_path / "log"))
    assert verify(**small("dpo", model=tiny_model("qwen3.5"), lr=1e-4, steps=2)).passed
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert line.startswith("flash-linear-attention cannot launch") and line.endswith("`pip install fla-core`")


@pytest.mark.slow
@pytest.mark.releases
def test_transformers_checks_a_hybrid_on_the_cpu_beside_flash_linear_attention(tiny_model, tmp_path):
    """Convert a hybrid with flash-linear-attention installed. Older Transformers would hand it the CPU's tensors."""
    if not pretend_gpu.fla_kernels.is_installed():
        pytest.skip("needs fla-core")
    command = [sys.executable, "-m", "megatron_ext", "convert", tiny_model("qwen3.5"), tmp_path / "mcore"]
    environment = os.environ | {"PYTHONPATH": str(pretend_gpu.fla_kernels.OPTIONAL)}
    subprocess.run([*command, "--to", "mcore"], env=environment, check=True)
    assert (tmp_path / "mcore" / "release").is_dir()
