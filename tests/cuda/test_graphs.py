"""Generate through the CUDA branch with Triton's kernels and CUDA graphs, and with graphs that cannot be trusted."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_ext.commands import check
from megatron_ext.generation import graphs
from megatron_ext.generation.graphs import WAITS, padded_rows
from megatron_ext.generation.passes import Passes
from megatron_ext.generation.ring import Ring
from megatron_ext.kernels.cpu.backend import CpuBackend
from megatron_ext.kernels.cuda.backend import CudaBackend
from megatron_ext.models.stage import Stage
from megatron_ext.parallel import hardware
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.util.errors import InputError
from megatron_ext.verification import replays
from megatron_ext.verification.checkup import Checkup
from tests import tiny
from tests.conftest import slow_unless
from tests.generation import sampling
from tests.generation.sampling import SAMPLED, Case, assert_parity
from tests.pretend_gpu import marks
from tests.ranks import wrap

SHORT = (SAMPLED.changed(answers=2, max_new_tokens=6, max_sequences=4),)


def stale_positions(number):
    """Make a step read its positions as a host value would be read: once, at the capture."""

    def step(real, stage, step, *rest):
        if torch.cuda.is_current_stream_capturing():
            step = replace(step, positions=torch.full_like(step.positions, 3.0))
        return real(stage, step, *rest)

    wrap(Stage, "step", step)


def states_left_alone(number):
    """Make a graph update copies of the cache. Its first result is right, and all later ones would be wrong."""

    def step(real, stage, step, caches, received):
        if torch.cuda.is_current_stream_capturing():
            caches = {module: [tensor.clone() for tensor in tensors] for module, tensors in caches.items()}
        return real(stage, step, caches, received)

    wrap(Stage, "step", step)


def capture_fails_on_rank_1(number):
    def step(real, *arguments):
        output = real(*arguments)
        if number == 1 and torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return output

    wrap(Stage, "step", step)


def observed_rank(cases, folder, plant, rank):
    """Sample as `sample_rank` does. Write each case's record of graphs, and the counts of its last turn."""
    seen = []
    turn = {}

    def count(real, ring):
        marks.launches.clear()
        marks.waits.clear()
        results = real(ring)
        turn.update(launches=dict(marks.launches), waits=dict(marks.waits))
        return results

    def close(real, passes):
        held = list(passes.graphs.graphs.values()) if passes.graphs else []
        real(passes)
        assert not any(getattr(graph.graph, "nodes", None) for graph in held)
        seen.append(turn | (vars(passes.graphs.record) if passes.graphs else {}))

    wrap(Ring, "turn", count)
    wrap(Passes, "close", close)
    if plant:
        plant(rank.number)
    sampling.sample_rank(cases, folder, rank)
    (folder / f"{rank.number}.json").write_text(json.dumps(seen))


@pytest.fixture
def observed(monkeypatch, tmp_path):
    """Return a function `observed(cases, plant)` that samples, and gives what each rank saw of each case."""

    def run(cases, plant=None):
        def launch(_entry, prepare, *rest):
            ranks, (cases, folder) = prepare()
            run_ranks(f"{__name__}:observed_rank", lambda: (ranks, (cases, folder, plant)), *rest)
            seen.extend(json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks))

        seen = []
        monkeypatch.setattr(sampling, "run_ranks", launch)
        sampling.run(cases)
        return seen

    return run


def case(options, count=2):
    """Return a case whose answers all reach their limit, so that its steps have the same rows."""
    return replace(Case.of(options, SHORT, count), stop_ids=set())


def total(counts, start=""):
    return sum(count for key, count in counts.items() if key.startswith(start))


LAYOUTS = {
    "one rank": ({}, ["qwen3.5-moe", "gemma3"]),
    "TP2 x PP2": ({"tp": 2, "pp": 2, "sequence_parallel": True}, ["qwen3.5"]),
    "CP2": ({"cp": 2}, ["qwen3-next"]),
}


@pytest.mark.parity
@pytest.mark.parametrize("name", slow_unless(LAYOUTS, "one rank", releases=["one rank"]))
def test_tritons_kernels_in_graphs_have_parity(job, gpu, observed, name):
    layout, families = LAYOUTS[name]
    cases = [case(job("sft", family, **layout)) for family in families]
    for rank in observed(cases):
        for seen, each in zip(rank, cases, strict=True):
            if each.job.hardware.captures_graphs(with_collectives=name != "one rank"):
                assert seen["replays"] >= 3 and not seen["obstacle"]
    for each in cases:
        assert_parity(each)


@pytest.mark.slow
@pytest.mark.releases
def test_graphs_change_no_answer_in_half_precision(job, gpu, observed, monkeypatch):
    """Run flash attention over pages, `grouped_mm`, LoRA and a quantized base. Four rows need no padding."""
    jobs = [
        job("sft", "qwen3-moe-window", dtype="bf16"),
        job("sft", dtype="bf16", lora_rank=4, quantize="nf4"),
    ]
    replayed = [case(options) for options in jobs]
    eager = [
        replace(c, job=replace(c.job, hardware=replace(c.job.hardware, allows_graphs=False)))
        for c in replayed
    ]
    assert [seen["replays"] for seen in observed(replayed)[0]] == [3, 3]
    assert not any("replays" in seen for seen in observed(eager)[0])
    assert [c.results for c in replayed] == [c.results for c in eager]


FAULTS = {
    "a stale input": (stale_positions, "qwen2", {}, "off the eager step's"),
    "states that are not updated": (states_left_alone, "qwen3.5", {}, "off the eager step's"),
    "a capture that fails on one rank": (
        capture_fails_on_rank_1,
        "qwen2",
        {"tp": 2},
        "could not be captured",
    ),
    "a loop over the experts": (None, "mixtral", {}, WAITS),
}


@pytest.mark.parametrize("name", slow_unless(FAULTS, "states that are not updated"))
def test_a_run_goes_on_eagerly_past(job, pretend, observed, name):
    plant, family, layout, obstacle = FAULTS[name]
    pretend(may_fall_back=True)
    faulty = case(job("sft", family, kernels="torch", **layout))
    for (seen,) in observed([faulty], plant):
        assert seen["replays"] == 0 and obstacle in seen["obstacle"]
    assert_parity(faulty)


@pytest.mark.slow
def test_launches_and_waits_of_a_step(job, pretend, observed, tmp_path):
    pretend()
    cases = []
    for layers in (1, 2):
        model = tiny.write_model(tmp_path / str(layers), "qwen2", num_hidden_layers=layers)
        cases.append(case(job("sft", model=model, dtype="bf16")))
    cases += [
        replace(c, job=replace(c.job, hardware=replace(c.job.hardware, allows_graphs=False))) for c in cases
    ]
    replayed = observed(cases[:2])[0]
    fewer, more = observed(cases[2:])[0]
    layer = Counter(more["launches"]) - Counter(fewer["launches"])
    print(layer.total(), "operators in an eager layer;", total(replayed[1]["launches"]), "in a replayed turn")
    assert layer.total() <= 10, layer
    assert replayed[0]["launches"] == replayed[1]["launches"] and total(replayed[1]["launches"], "graph") == 1
    assert total(replayed[1]["launches"]) <= 60, replayed[1]["launches"]
    assert [total(seen["waits"]) for seen in (*replayed, more)] == [1, 1, 1]  # for the drawn tokens


def stale_replays_rank(jobs, path, rank):
    """Make only a graph's later replays stale, which no run would see."""

    def replay(real, graph, step, received):
        graph.replays = getattr(graph, "replays", 0) + 1
        return real(graph, graph.step if graph.replays > 2 else step, received)

    if "one rank" in jobs:
        wrap(graphs._Graph, "replay", replay)
    replays.replays_rank(jobs, path, rank)


@pytest.mark.slow
def test_check_compares_every_replay(pretend, monkeypatch):
    pretend(count=2, may_fall_back=True)
    monkeypatch.setattr(check, "_operations", lambda *_: Checkup({}, ()))
    monkeypatch.setattr(check, "_runs", lambda *_: {})
    monkeypatch.setattr(check, "REPLAYS_ENTRY", f"{__name__}:stale_replays_rank")
    checkup = check.check()
    passed = {row["name"]: row["passed"] for row in checkup.as_json()["graphs"]}
    assert passed == {"one rank": False, "experts": False, "TP2": True}
    assert "one rank, bf16: a CUDA graph's result is" in str(checkup)


def test_few_graphs_serve_any_number_of_rows_with_little_padding():
    counts = np.arange(1, 1025)
    rows = np.array([padded_rows(int(count)) for count in counts])
    assert (rows >= counts).all() and (rows[32:] < 1.5 * counts[32:]).all()
    assert len(set(rows[:256])) == 12


def test_the_launcher_knows_each_backends_page_size():
    assert (hardware.Cpu.page_size, hardware.Cuda.page_size) == (CpuBackend.page_size, CudaBackend.page_size)


def test_graphs_can_be_switched_off(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert hardware.detect().captures_graphs(with_collectives=True)
    monkeypatch.setenv(hardware.GRAPHS, "off")
    assert not hardware.detect().captures_graphs(with_collectives=False)
    monkeypatch.setenv(hardware.GRAPHS, "0")
    with pytest.raises(InputError, match="set it to on or off"):
        hardware.detect()
