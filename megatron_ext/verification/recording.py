"""Compares a run that `probe` has recorded with what it should have been."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.checkpoint.containers.safetensors_files import Safetensors
from megatron_ext.training.job import Job
from megatron_ext.util import progress
from megatron_ext.util.files import read_json
from megatron_ext.verification.oracle import Oracle
from megatron_ext.verification.positions import FIXED_IN

# Relative errors. Half precision is held against the fp32 oracle, so its limits only catch gross faults.
_FP32_LIMITS = {"loss": 1e-4, "gradient norm": 1e-4, "gradients": 1e-4, "weight updates": 1e-2}
_HALF_LIMITS = {"loss": 5e-2, "gradient norm": 1e-1, "gradients": 2e-1, "weight updates": 5e-1}


@dataclass(frozen=True)
class Comparison:
    quantity: str
    error: float  # the worst, relative
    limit: float
    where: str

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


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


class _Recording:
    """A recorded run, which collects its errors as it is shown the true values."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self.start = Safetensors(folder, "start")
        self.gradients = Safetensors(folder, "gradients")
        self.end = Safetensors(folder, "end")
        self.figures = read_json(folder / "figures.json")
        self.limits = _FP32_LIMITS if dtype == "fp32" else _HALF_LIMITS
        self.errors: dict[str, list[tuple[float, str]]] = {quantity: [] for quantity in self.limits}

    def expect_figures(self, step: int, figures: dict[str, float]) -> None:
        ours = self.figures["steps"][step - 1]
        for quantity, true in figures.items():
            self.errors[quantity].append((abs(ours[quantity] - true) / max(abs(true), 1e-6), f"step {step}"))

    def expect_gradients(self, true: Iterable[tuple[str, Tensor]]) -> None:
        """Those of step 1. Later ones also carry the rounding that Adam has amplified."""
        pairs = ((name, self.gradients.read(name), gradient) for name, gradient in true)
        self.errors["gradients"] += _tensor_errors(pairs, 0.01)

    def expect_weights(self, true: Iterable[tuple[str, Tensor]]) -> None:
        start = self.start.read
        end = self.end.read
        updates = ((name, end(name) - start(name), weight - start(name)) for name, weight in true)
        self.errors["weight updates"] += _tensor_errors(updates, 1.0)

    def comparisons(self) -> tuple[Comparison, ...]:
        worst = []
        for quantity, found in self.errors.items():
            error, where = max((math.inf if math.isnan(error) else error, where) for error, where in found)
            worst.append(Comparison(quantity, error, self.limits[quantity], where))
        unequal = self.figures["unequal copies"]
        return *worst, Comparison("unequal copies", len(unequal), 0, ", ".join(unequal[:3]))


def against_transformers(job: Job, steps: range, folder: Path) -> tuple[Comparison, ...]:
    ours = _Recording(folder, job.dtype)
    assert len(ours.figures["steps"]) == len(steps)
    oracle = Oracle(job, ours.start, steps, torch.device("cpu"))
    with progress.track("Transformers", len(steps)) as advance:
        for step in steps:
            figures = oracle.differentiate(step)
            ours.expect_figures(step, figures)
            if step == 1:
                ours.expect_gradients((name, p.grad) for name, p in oracle.parameters.items())
            oracle.update(step, figures["gradient norm"])
            advance(1)
    ours.expect_weights((name, p.detach()) for name, p in oracle.parameters.items())
    if oracle.corrected_positions:
        progress.warn(
            f"Transformers before {FIXED_IN} gives video other positions than this model was trained with, so it "
            f"was handed the right ones. Run the finished model on {FIXED_IN} or later"
        )
    return ours.comparisons()


def against_run(dtype: str, folder: Path, true_folder: Path) -> tuple[Comparison, ...]:
    ours = _Recording(folder, dtype)
    true = _Recording(true_folder, dtype)
    for step, figures in enumerate(true.figures["steps"], 1):
        ours.expect_figures(step, figures)
    ours.expect_gradients((name, true.gradients.read(name)) for name in true.gradients.shapes)
    ours.expect_weights((name, true.end.read(name)) for name in true.end.shapes)
    return ours.comparisons()
