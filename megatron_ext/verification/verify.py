"""The `verify` command."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from megatron_ext import progress
from megatron_ext.checkpoint.safetensors_files import Safetensors
from megatron_ext.errors import InputError
from megatron_ext.files import read_json
from megatron_ext.machine import memory_bytes
from megatron_ext.models.cuts import stage_layers
from megatron_ext.models.families import first_layers
from megatron_ext.parallel.launch import run_ranks
from megatron_ext.training.job import Job, prepare_job
from megatron_ext.verification.inputs import check_comparable
from megatron_ext.verification.options import STEPS, VerifyOptions
from megatron_ext.verification.oracle import Oracle, check_installed
from megatron_ext.verification.positions import FIXED_IN

RANK_ENTRY = "megatron_ext.verification.probe:probe_rank"
# Relative errors. Half precision is held against the fp32 oracle, so its limits only catch gross faults.
_FP32_LIMITS = {"loss": 1e-4, "gradient norm": 1e-4, "gradients": 1e-4, "weight updates": 1e-2}
_HALF_LIMITS = {"loss": 5e-2, "gradient norm": 1e-1, "gradients": 2e-1, "weight updates": 5e-1}
_BYTES_PER_PARAMETER = 24  # the oracle's weights, gradients and moments, and room to compare them


@dataclass(frozen=True)
class Comparison:
    quantity: str
    error: float  # the worst, relative
    limit: float
    where: str

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Verdict:
    comparisons: tuple[Comparison, ...]
    scope: str  # what was compared

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)

    def __str__(self) -> str:
        rows = [
            f"{c.quantity:<15} {c.error:>11.1e} {c.limit:>8.0e}  {'ok' if c.passed else 'FAIL':<4}  {c.where}".rstrip()
            for c in self.comparisons
        ]
        outcome = "PASS: matches" if self.passed else "FAIL: does not match"
        return "\n".join([f"{'':<15} worst error    limit", *rows, f"{outcome} Transformers ({self.scope})"])


def _layers_that_fit(job: Job) -> int:
    memory = memory_bytes()
    decoder = job.spec.decoder
    rest = job.spec.size - decoder.layers * decoder.layer_matmul_size
    return max(
        job.layout.stages, 2, (memory // 2 // _BYTES_PER_PARAMETER - rest) // decoder.layer_matmul_size
    )


def _prepare(options: VerifyOptions, folder: Path) -> tuple[int, tuple[Job, range, Path]]:
    check_installed(options)
    job = prepare_job(options.model_copy(update={"dtype": options.dtype or "fp32"}))
    if job.lora and job.lora.dropout:
        progress.say("LoRA dropout is off here, since PEFT would draw other masks")
        job = replace(job, lora=replace(job.lora, dropout=0.0))
    whole = job.spec.decoder.layers
    layers = options.layers or _layers_that_fit(job)
    if layers + len(job.spec.units) - whole < job.layout.stages:
        raise InputError(f"--layers {layers} cannot fill {job.layout.stages} pipeline stages; raise it")
    if layers < whole:
        reason = "" if options.layers else ", since the whole model would not fit one process here"
        progress.say(f"Comparing only the first {layers} of {whole} layers{reason}")
        spec = first_layers(job.spec, layers)
        stages = job.stage_layers
        if stages[-1].start >= len(spec.units):  # the job's own cuts stay if they can
            stages = stage_layers([1] * len(spec.units), job.layout.stages, units=spec.units)
        job = replace(job, spec=spec, stage_layers=(*stages[:-1], range(stages[-1].start, len(spec.units))))
    steps = range(1, (min(STEPS, job.schedule.steps) if options.steps else STEPS) + 1)
    if job.schedule.steps < len(steps):
        job = replace(job, options=job.options.model_copy(update={"steps": len(steps)}))
    check_comparable(job.data.train, (int(index) for step in steps for index in job.schedule.indices(step)))
    progress.say(f"Running {len(steps)} steps at {job.layout}, then the same in Transformers")
    return job.layout.ranks, (job, steps, folder)


def _tensor_errors(pairs: Iterable[tuple[str, Tensor, Tensor]], floor: float) -> Iterator[tuple[float, str]]:
    """Each tensor's error relative to its norm, or to `floor` times the root-mean-square norm if that is more.

    Some gradients vanish in theory, such as a key bias's, and are only rounding on both sides.
    """
    norms = [
        (name, (ours - true).double().norm().item(), true.double().norm().item())
        for name, ours, true in pairs
    ]
    least = floor * math.sqrt(sum(size**2 for _, _, size in norms) / len(norms))
    return ((error / max(size, least, 1e-30), name) for name, error, size in norms)


def _compare(job: Job, steps: range, folder: Path) -> Verdict:
    start, gradients, end = (Safetensors(folder, stem) for stem in ("start", "gradients", "end"))
    recorded = read_json(folder / "figures.json")
    oracle = Oracle(job, start, steps, torch.device("cpu"))
    limits = _FP32_LIMITS if job.dtype == "fp32" else _HALF_LIMITS
    errors: dict[str, list[tuple[float, str]]] = {quantity: [] for quantity in limits}
    with progress.track("Transformers", len(steps)) as advance:
        for step, ours in zip(steps, recorded["steps"], strict=True):
            figures = oracle.differentiate(step)
            for quantity, true in figures.items():
                errors[quantity].append((abs(ours[quantity] - true) / max(abs(true), 1e-6), f"step {step}"))
            if step == 1:  # later gradients also carry the rounding that Adam has amplified
                pairs = ((name, gradients.read(name), p.grad) for name, p in oracle.parameters.items())
                errors["gradients"] += _tensor_errors(pairs, 0.01)
            oracle.update(step, figures["gradient norm"])
            advance(1)
    if oracle.corrected_positions:
        progress.warn(
            f"Transformers before {FIXED_IN} gives video other positions than this model was trained with, so it "
            f"was handed the right ones. Run the finished model on {FIXED_IN} or later"
        )
    updates = (
        (n, end.read(n) - start.read(n), p.detach() - start.read(n)) for n, p in oracle.parameters.items()
    )
    errors["weight updates"] += _tensor_errors(updates, 1.0)

    comparisons = []
    for quantity, found in errors.items():
        error, where = max((math.inf if math.isnan(error) else error, where) for error, where in found)
        comparisons.append(Comparison(quantity, error, limits[quantity], where))
    unequal = recorded["unequal copies"]
    comparisons.append(Comparison("unequal copies", len(unequal), 0, ", ".join(unequal[:3])))
    scope = (
        f"{job.options.task}, {job.layout}, {job.dtype}, {job.spec.decoder.layers} layers, {len(steps)} steps"
    )
    return Verdict(tuple(comparisons), scope)


def verify(config: str | Path | None = None, **options: Any) -> Verdict | None:
    """Compares a job's first steps with plain Transformers. Takes the options of `train`.

    Under torchrun, only rank 0 gets the verdict.
    """
    settings = VerifyOptions.load(config, options)
    with TemporaryDirectory(prefix="megatron-ext-verify-") as scratch:
        folder = Path(scratch)
        job, steps, _ = run_ranks(RANK_ENTRY, lambda: _prepare(settings, folder), settings.timeout)
        return _compare(job, steps, folder) if (folder / "figures.json").exists() else None
