"""Choose a run's best step from its validations, in the same way for every rank and for the report."""

import math
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_ext.options.metrics import is_higher_better


def export_command(output: Path, checkpoint: Path) -> str:
    """Return the command that exports a checkpoint which is better than the run's exported step."""
    return shlex.join(["megatron-ext", "convert", str(checkpoint), str(output / "best"), "--to", "hf"])


@dataclass
class ValidationHistory:
    """A validation history holds one metric by step. Step 0, the starting model, is never exported nor the best."""

    values: dict[int, float | None] = field(default_factory=dict)  # None where it was not finite
    metric: str = "loss"  # as `--best-by` names it

    @property
    def key(self) -> str:
        """Return the metric's name in `metrics.jsonl`."""
        return f"eval_{self.metric}"

    @property
    def label(self) -> str:
        return f"validation {self.metric}"

    @property
    def is_higher_better(self) -> bool:
        return is_higher_better(self.metric)

    @property
    def better_word(self) -> str:
        return "higher" if self.is_higher_better else "lower"

    def add(self, step: int, value: float | None) -> None:
        self.values[step] = value if value is not None and math.isfinite(value) else None

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Add the value in one step's metrics, if that step was validated."""
        if self.key in metrics:
            self.add(metrics["step"], metrics[self.key])

    def _badness(self, value: float) -> float:
        return -value if self.is_higher_better else value

    def ranked(self, among: Collection[int] | None = None) -> list[int]:
        """Return the steps with a finite value, the best first and the earlier on a tie."""
        finite = [
            (self._badness(value), step) for step, value in self.values.items() if step and value is not None
        ]
        return [step for _, step in sorted(finite) if among is None or step in among]

    def best(self, among: Collection[int] | None = None) -> int | None:
        return next(iter(self.ranked(among)), None)

    def better_than(self, step: int, among: Collection[int]) -> int | None:
        """Return the best step in `among`, or None if `step` is at least as good."""
        best = self.best({*among, step})
        if best is None or self.values.get(step) == self.values[best]:
            return None
        return best

    def since_best(self) -> int:
        """Return how many validations in a row have brought no better value."""
        best = self.best() or 0
        return sum(step > best for step in self.values)

    def describe(self, step: int) -> str:
        if step not in self.values:
            return f"step {step:,}"
        value = self.values[step]
        return f"step {step:,} ({self.label} {math.nan if value is None else value:.4f})"

    def beats_start(self) -> bool:
        """Return whether some step is better than the starting model, or True if that is unknown."""
        start = self.values.get(0)
        best = self.best()
        value = self.values[best] if best else None
        return start is None or value is None or self._badness(value) < self._badness(start)
