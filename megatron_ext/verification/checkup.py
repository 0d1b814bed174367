"""Hold what `check` found, and give it as tables and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_ext.util.files import JsonObject


@dataclass(frozen=True)
class Finding:
    """A finding is the error of an operation, or of one quantity of a training run, in one dtype."""

    name: str
    dtype: str
    error: float  # relative, and the worst of all devices; infinite if there was no result
    limit: float
    detail: str = ""  # where the error is, or why there was no result

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def as_json(self) -> JsonObject:
        error = self.error if math.isfinite(self.error) else None  # JSON has no infinity
        outcome = {"error": error, "limit": self.limit, "detail": self.detail, "passed": self.passed}
        return {"name": self.name, "dtype": self.dtype} | outcome


def _timing_cells(timing: JsonObject) -> list[str]:
    fast, plain = timing["seconds"], timing["reference_seconds"]
    return [timing["name"], timing["dtype"], f"{1e3 * fast:.3f}", f"{1e3 * plain:.3f}", f"{plain / fast:.2f}"]


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Return the lines of a Markdown table, which reads well in a terminal and in a bug report."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    padded = (map(str.ljust, line, widths) for line in lines)
    return ["", *(f"| {' | '.join(cells)} |" for cells in padded)]


def _errors_by_dtype(findings: tuple[Finding, ...]) -> list[str]:
    limits = {finding.dtype: finding.limit for finding in findings}
    cells: dict[str, dict[str, str]] = {}
    for finding in findings:
        cells.setdefault(finding.name, {})[finding.dtype] = _cell(finding)
    header = ["Error against fp64", *(f"{dtype} (limit {limit:.0e})" for dtype, limit in limits.items())]
    return _table(header, [[name, *(row.get(dtype, "") for dtype in limits)] for name, row in cells.items()])


def _errors_and_limits(title: str, findings: tuple[Finding, ...]) -> list[str]:
    rows = [[f.name, f.dtype, _cell(f), f"{f.limit:.0e}"] for f in findings]
    return _table([title, "dtype", "Error", "Limit"], rows)


def _cell(finding: Finding, form: str = ".1e") -> str:
    return f"{finding.error:{form}} {'ok' if finding.passed else 'FAIL'}"


@dataclass(frozen=True)
class Checkup:
    """A checkup is the result of `check`, and its `str()` is the report."""

    versions: dict[str, str]  # of the packages, with the devices and the kernels that were selected
    operations: tuple[Finding, ...]
    training: tuple[Finding, ...] = ()
    timings: Sequence[JsonObject] = ()  # each operation's seconds, fast and in plain PyTorch
    repeats: tuple[Finding, ...] = ()  # each error is the share of a kernel's repeats that gave other bits
    graphs: tuple[Finding, ...] = ()  # each error is the largest of any replay against the eager step

    @property
    def failures(self) -> list[Finding]:
        findings = *self.operations, *self.repeats, *self.training, *self.graphs
        return [finding for finding in findings if not finding.passed]

    @property
    def passed(self) -> bool:
        return not self.failures

    def as_json(self) -> JsonObject:
        return {
            "passed": self.passed,
            "versions": self.versions,
            "operations": [finding.as_json() for finding in self.operations],
            "repeats": [finding.as_json() for finding in self.repeats],
            "training": [finding.as_json() for finding in self.training],
            "graphs": [finding.as_json() for finding in self.graphs],
            "timings": list(self.timings),
        }

    def __str__(self) -> str:
        lines = [f"{name}: {value}" for name, value in self.versions.items()]
        lines += _errors_by_dtype(self.operations)
        if self.repeats:
            shares = [[f.name, f.dtype, _cell(f, ".0%")] for f in self.repeats]
            lines += _table(["The same inputs again", "dtype", "Results with other bits"], shares)
        lines += _errors_and_limits("Three DPO steps", self.training)
        if self.graphs:
            lines += _errors_and_limits("CUDA graphs against eager steps", self.graphs)
        if self.timings:
            times = list(map(_timing_cells, self.timings))
            lines += _table(["Forward and backward", "dtype", "ms", "Plain PyTorch, ms", "Speed-up"], times)
        lines.append("")
        lines += [f"{f.name}, {f.dtype}: {f.detail}" for f in self.failures if f.detail]
        lines.append("PASS" if self.passed else f"FAIL: {len(self.failures)} of the comparisons above")
        return "\n".join(lines)
