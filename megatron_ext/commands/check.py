"""Define the `check` command, which tests this machine offline, with no model or data."""

import math
import platform
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from megatron_ext import __version__, demonstration
from megatron_ext.commands import verify
from megatron_ext.demonstration.tiny import write_tiny_qwen2
from megatron_ext.generation.graphs import WAITS
from megatron_ext.job.job import Job, prepare_job
from megatron_ext.kernel_checks.comparison import LIMITS
from megatron_ext.options.commands.verify import STEPS, CheckOptions
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.hardware import Hardware, detect
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.parallel.launch.rendezvous import torchrun_ranks
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError, RunError
from megatron_ext.util.files import JsonObject, read_json
from megatron_ext.verification.checkup import Checkup, Finding
from megatron_ext.verification.recording import against_run, against_transformers

RANK_ENTRY = "megatron_ext.verification.probe:operations_rank"
REPLAYS_ENTRY = "megatron_ext.verification.replays:replays_rank"
_PAIRS = Path(demonstration.__file__).with_name("dpo.jsonl")
_CONVERSATIONS = _PAIRS.with_name("sft.jsonl")
_PACKAGES = ("torch", "triton", "megatron-core", "transformers", "flash_attn_3", "transformer-engine")
_TIMEOUT = 180.0
# The folders of the two tiny models.
_DENSE = "dense"
_MIXTURE = "mixture"


def _versions() -> dict[str, str]:
    found = {"megatron-ext": __version__, "Python": platform.python_version(), "System": platform.platform()}
    for package in _PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "not installed"
    return found | {"torch's CUDA": torch.version.cuda or "none"}


def _worst(reports: list[JsonObject], key: str, limits: Mapping[str, float]) -> tuple[Finding, ...]:
    """Return the worst result over all devices for each operation and dtype that `check` tested."""
    findings = []
    for results in zip(*(report[key] for report in reports), strict=True):
        errors = [float(result["error"]) for result in results]
        worst = errors.index(max(errors))
        found = results[worst]
        detail = f"device {worst} {found['failure']}".strip()
        findings.append(Finding(found["name"], found["dtype"], errors[worst], limits[found["dtype"]], detail))
    return tuple(findings)


def _operations(hardware: Hardware, ranks: int, benchmark: bool, folder: Path) -> Checkup:
    """Compare each fast operation with plain PyTorch, in one process per device so that `check` survives a crash."""
    devices = max(1, min(ranks, hardware.gpus()))
    progress.say("Comparing each operation with plain PyTorch")
    try:
        run_ranks(RANK_ENTRY, lambda: (devices, (hardware.hosting(devices), benchmark, folder)), _TIMEOUT)
    except RunError as error:
        failure = Finding("running the operations", "fp32", math.inf, LIMITS["fp32"], str(error))
        return Checkup(_versions(), (failure,))
    reports = [read_json(folder / f"operations-{rank}.json") for rank in range(devices)]
    facts = {f"Device {rank}": report["device"] for rank, report in enumerate(reports)}
    return Checkup(
        versions=_versions() | facts | {"Kernels": reports[0]["kernels"]},
        operations=_worst(reports, "errors", LIMITS),
        timings=reports[0]["timings"],
        repeats=_worst(reports, "repeats", dict.fromkeys(LIMITS, 0.0)),
    )


def _record(hardware: Hardware, folder: Path, settings: JsonObject) -> Job:
    """Train a tiny job, with its ranks recording their steps in a new folder, and return the job."""
    fixed = {"task": "dpo", "data": _PAIRS, "steps": STEPS, "lr": 1e-4, "micro_batch_size": 2}
    options = JobOptions.parse(fixed | settings)
    folder.mkdir()

    def prepare() -> tuple[int, tuple[Job, range, Path]]:
        job = prepare_job(options, hardware)
        return job.layout.ranks, (job, range(1, STEPS + 1), folder)

    return run_ranks(verify.RANK_ENTRY, prepare, _TIMEOUT, options.tp)[0]


def _runs(hardware: Hardware, ranks: int) -> dict[str, JsonObject]:
    """Return the options of `check`'s training runs, by name. The dense fp32 runs are compared with the first."""
    runs: dict[str, JsonObject] = {"one rank": {"nproc": 1, "dtype": "fp32"}}
    even = ranks - ranks % 2
    dense = "one rank"
    experts = "experts, offloaded"
    wide = {"nproc": 1}
    if ranks > 1:
        replicas = f" x DP{even // 2}" if even > 2 else ""
        dense = f"TP2{replicas}"
        runs[dense] = {"nproc": even, "dtype": "fp32", "tp": 2, "sequence_parallel": True}
        runs[f"PP2{replicas}"] = {"nproc": even, "dtype": "fp32", "pp": 2}
        # One run has the all-to-alls of both CP and EP, and the copies to and from the host.
        experts = "experts, CP2, EP2, offloaded"
        wide = {"nproc": even, "cp": 2, "ep": 2}
    runs[experts] = {"model": _MIXTURE, "dtype": "fp32", "offload_optimizer": True, **wide}
    # Flash attention, grouped matmuls and master weights run only in half precision.
    if hardware.default_dtype() != "fp32":
        for name in (dense, experts):
            runs[f"{name}, half precision"] = runs[name] | {"dtype": hardware.default_dtype()}
    return runs


def _training(hardware: Hardware, ranks: int, folder: Path) -> list[Finding]:
    findings = []
    alone = folder / "run-0"
    batch = {"global_batch_size": max(4, ranks)}
    for number, (name, settings) in enumerate(_runs(hardware, ranks).items()):
        progress.say(f"Training a tiny model: {name}")
        recorded = folder / f"run-{number}"
        dtype = settings["dtype"]
        model = settings.get("model", _DENSE)
        try:
            job = _record(hardware, recorded, settings | {"model": folder / model} | batch)
        except RunError as error:
            findings.append(Finding(name, dtype, math.inf, 0, str(error)))
            continue
        if recorded != alone and (model, dtype) == (_DENSE, "fp32") and (alone / "figures.json").exists():
            peer = "one rank"
            comparisons = against_run(recorded, alone)
        else:
            peer = "Transformers"
            comparisons = against_transformers(job, range(1, STEPS + 1), recorded)
        for c in comparisons:
            findings.append(Finding(f"{name} against {peer}: {c.quantity}", dtype, c.error, c.limit, c.where))
    return findings


def _replays(
    hardware: Hardware, folder: Path, models: Mapping[str, str], layout: JsonObject
) -> list[Finding]:
    """Generate with tiny models in one layout, and return each one's largest error of a replay, by the names given."""
    dtype = hardware.default_dtype()
    fixed = {"task": "sft", "data": _CONVERSATIONS, "dtype": dtype, **layout}
    path = folder / f"replays-{layout['nproc']}.json"

    def prepare() -> tuple[int, tuple[dict[str, Job], Path]]:
        options = {
            name: JobOptions.parse(fixed | {"model": folder / model}) for name, model in models.items()
        }
        return layout["nproc"], (
            {name: prepare_job(given, hardware) for name, given in options.items()},
            path,
        )

    progress.say(f"Generating with CUDA graphs: {'; '.join(models)}")
    try:
        run_ranks(REPLAYS_ENTRY, prepare, _TIMEOUT, layout.get("tp", 1))
    except RunError as error:
        return [Finding(name, dtype, math.inf, LIMITS[dtype], str(error)) for name in models]
    findings = []
    for name, record in read_json(path).items():
        if models[name] == _MIXTURE and record["obstacle"] == WAITS:  # on a GPU that loops over the experts
            continue
        found = float(record["error"])
        if not (record["replays"] or found):
            found = math.inf
        findings.append(Finding(name, dtype, found, LIMITS[dtype], record["obstacle"]))
    return findings


def _graphs(hardware: Hardware, ranks: int, folder: Path) -> list[Finding]:
    """Compare CUDA graphs with eager steps on one GPU, and with NCCL's collectives in them if two ranks can use it."""
    if not hardware.captures_graphs(with_collectives=False):
        return []
    findings = _replays(hardware, folder, {"one rank": _DENSE, "experts": _MIXTURE}, {"nproc": 1})
    if ranks > 1 and hardware.hosting(2).captures_graphs(with_collectives=True):
        findings += _replays(
            hardware, folder, {"TP2": _DENSE}, {"nproc": 2, "tp": 2, "sequence_parallel": True}
        )
    return findings


def check(**options: object) -> Checkup:
    """Compare every fast operation with plain PyTorch on this machine, and train under each kind of parallelism."""
    settings = CheckOptions.parse(options)
    if torchrun_ranks():
        raise InputError("check starts its own ranks on one machine; run it without torchrun")
    hardware = detect().allowing_sharing()
    ranks = settings.nproc or max(2, hardware.gpus())
    with TemporaryDirectory(prefix="megatron-ext-check-") as scratch:
        folder = Path(scratch)
        checkup = _operations(hardware, ranks, settings.benchmark, folder)
        write_tiny_qwen2(folder / _DENSE, [_PAIRS.read_text()])
        write_tiny_qwen2(folder / _MIXTURE, [_PAIRS.read_text()], experts=4)
        training = _training(hardware, ranks, folder)
        graphs = _graphs(hardware, ranks, folder)
    return replace(checkup, training=tuple(training), graphs=tuple(graphs))
