"""Test `megatron-ext check` on a CPU and on pretend GPUs."""

import json
from functools import cache

import pytest

import megatron_ext
from megatron_ext.cli.main import main
from megatron_ext.commands import check
from megatron_ext.kernel_checks.cases import CASES
from tests import ranks


def test_a_cpu_passes_offline(fork_server, monkeypatch, capsys):
    # The hub client reads the variable once, when imported: setting only that would leave later tests offline.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    once = cache(check.check)  # both forms of the report come from one run
    monkeypatch.setattr(check, "check", once)
    assert main(["check"]) == 0
    assert capsys.readouterr().out.endswith("PASS\n")
    assert main(["check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] and report["versions"]["megatron-ext"] == megatron_ext.__version__
    assert {row["name"] for row in report["operations"]} == CASES.keys()
    runs = {row["name"].partition(":")[0] for row in report["training"]}
    assert runs >= {
        "one rank against Transformers",
        "TP2 against one rank",
        "PP2 against one rank",
        "experts, CP2, EP2, offloaded against Transformers",
    }


@pytest.mark.slow
def test_a_single_gpu_is_shared_and_passes(pretend):
    pretend(count=1)
    checkup = megatron_ext.check()
    assert checkup.passed, str(checkup)
    assert "Kernels: Triton kernels" in str(checkup) and "TP2, half precision" in str(checkup)
    assert [finding.name for finding in checkup.graphs] == ["one rank", "experts"]  # gloo cannot be captured


@pytest.mark.slow
def test_a_kernel_that_is_wrong_on_the_second_gpu_fails(pretend, monkeypatch, capsys):
    pretend(count=2)
    ranks.plant(monkeypatch, "tests.cuda.plants:wrong_kernel_among_few", rank=1)
    monkeypatch.setattr("megatron_ext.commands.check._runs", lambda *_: {})  # they take a minute here
    monkeypatch.setattr(check, "_graphs", lambda *_: [])
    assert main(["check"]) == 1
    lines = capsys.readouterr().out.splitlines()
    failed = {line.split("|")[1].strip() for line in lines if line.startswith("|") and "FAIL" in line}
    assert failed == {"SwiGLU", "GeGLU"}  # they are one kernel
    assert "SwiGLU, bf16: device 1" in lines and lines[-1].startswith("FAIL")


@pytest.mark.slow
def test_a_layout_that_differs_from_one_rank_fails(fork_server, monkeypatch):
    ranks.plant(monkeypatch, "wrong_tp_sum")
    failed = {finding.name.partition(":")[0] for finding in megatron_ext.check().failures}
    assert failed == {"TP2 against one rank"}


@pytest.mark.slow
def test_a_wrong_cpu_kernel_and_a_run_that_dies_are_reported_with_the_timings(
    fork_server, monkeypatch, capsys
):
    ranks.plant(monkeypatch, "tests.cuda.plants:wrong_norm_and_failing_steps")
    assert main(["check", "--nproc", "1", "--benchmark", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["passed"]
    assert {row["name"] for row in report["operations"] if not row["passed"]} == {
        "residual and norm",
        "query and key norm",
        "gated norm",
        "DeltaNet's step",
    }
    assert len(report["training"]) == 2
    assert all(
        run["error"] is None and "ZeroDivisionError: planted" in run["detail"] for run in report["training"]
    )
    assert [row["name"] for row in report["timings"] if row["seconds"] > 0] == list(CASES)


@pytest.mark.parametrize("count", ["0", "33", "many"])
def test_a_bad_rank_count_is_refused(capsys, count):
    assert main(["check", "--nproc", count]) == 2
    assert f"--nproc '{count}'" in capsys.readouterr().err
