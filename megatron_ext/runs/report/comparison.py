"""Compare several runs: on one page, and in a few lines for a terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from rich.console import Console
from rich.table import Table
from rich.text import Text

from megatron_ext.options.metrics import Metric, is_higher_better
from megatron_ext.runs.report.answers import answers_of_several
from megatron_ext.runs.report.charts import Chart, chart, run_style
from megatron_ext.runs.report.curves import metric_titles
from megatron_ext.runs.report.options import applying_options, differing_facts, differing_options
from megatron_ext.runs.report.pages import figure, plain, write_page
from megatron_ext.runs.report.runs import ReportedRun

_UNEQUAL_LENGTHS = 2  # if one run has this many times another's steps, the page offers to stretch them
_VERY_UNEQUAL_LENGTHS = 10  # from here on it opens that way, since a short run would be hard to see
_IN_TERMINAL = ("loss", "eval_loss", "eval_accuracy", "eval_exact", "eval_reward")
_OPTIONS_IN_TERMINAL = 5
_LONGEST_VALUE = 36  # characters of an option's value in the terminal


def distinct_names(folders: Sequence[Path]) -> list[str]:
    """Name each of some different folders by the shortest end of its path that no other one has."""
    paths = [folder.resolve().parts for folder in folders]
    names = []
    for path in paths:
        depth = 1
        while sum(other[-depth:] == path[-depth:] for other in paths) > 1 and depth < len(path):
            depth += 1
        names.append(str(Path(*path[-depth:])))
    return names


@dataclass(frozen=True)
class Figures:
    """Figures are one metric of one run: its last value, and the other values that are worth a line."""

    last: float | None  # None if it was not finite
    remarks: list[str]


def _has_direction(name: str) -> bool:
    """Return True for a metric that `--best-by` could follow. A length, for one, has no best value."""
    try:
        TypeAdapter(Metric).validate_python(name)
    except ValueError:
        return False
    return True


def _remarks(run: ReportedRun, metric: str) -> Iterator[str]:
    """Yield a validation metric's best value, its value at the exported step, and its value before training.

    A value that equals the last one is left out.
    """
    steps, values = run.curves[metric].T
    name = metric.removeprefix("eval_")
    trained = np.flatnonzero(steps > 0)
    if not len(trained):
        yield "before training" if run.last[metric] is not None else f"start {figure(values[0])}"
        return
    if _has_direction(name):
        choose = np.argmax if is_higher_better(name) else np.argmin
        best = trained[choose(values[trained])]
        if values[best] != run.last[metric]:
            yield f"best {figure(values[best])} at step {int(steps[best]):,}"
    for word, step in (("exported", run.record.exported_step), ("start", 0)):
        for value in values[steps == step]:
            if value != run.last[metric]:
                yield f"{word} {figure(value)}"


def _figures(run: ReportedRun, metric: str) -> Figures | None:
    if metric not in run.last:
        return None
    has_remarks = metric.startswith("eval_") and metric in run.curves
    return Figures(run.last[metric], list(_remarks(run, metric)) if has_remarks else [])


def _best_step(run: ReportedRun) -> str | None:
    best = run.validation.best()
    if best is None:
        return None
    return f"{best:,} ({run.validation.key} {figure(run.validation.values[best])})"


def _cautions(runs: Sequence[ReportedRun]) -> Iterator[str]:
    """Yield the reasons why the runs' figures may not be of the same thing."""
    options = [applying_options(run.record) for run in runs]
    objectives = [(own.get("task"), own.get("loss"), own.get("beta")) for own in options]
    if any(objective != objectives[0] for objective in objectives):
        yield "The runs have different objectives, so their losses do not compare."
    sources = []
    for run, own in zip(runs, options, strict=True):
        if own.get("eval_data") or own.get("eval_split"):
            source = own.get("eval_data") or [own.get(name) for name in ("data", "eval_split", "seed")]
            sources.append((source, run.record.data.get("held_out_samples")))
    if any(source != sources[0] for source in sources):
        yield "The runs were validated on different data."
    rewards = [(own["reward"], own.get("reward_weights")) for own in options if own.get("reward")]
    if any(reward != rewards[0] for reward in rewards):
        yield "The runs have different rewards, so their sums of rewards do not compare."


def _one_line(value: object) -> str:
    """Return a value as text that cannot pass for another row or column of a table in the terminal."""
    if isinstance(value, list):
        return " ".join(map(_one_line, value))
    return plain(value).replace("\n", "\\n").replace("\t", "\\t")


def _shortened(value: object) -> str:
    text = _one_line(value)
    return text if len(text) <= _LONGEST_VALUE else "..." + text[3 - _LONGEST_VALUE :]


def _as_text(rows: Sequence[Sequence[object]]) -> str:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(_one_line(value)) for value in row))
    text = StringIO()
    Console(file=text, width=1 << 20, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().split("\n"))


class Comparison:
    """A comparison holds several runs under distinct names."""

    def __init__(self, runs: Sequence[ReportedRun]) -> None:
        self.runs = dict(zip(distinct_names([run.folder for run in runs]), runs, strict=True))
        self.styles = {name: run_style(number) for number, name in enumerate(self.runs)}
        self.titles = metric_titles({metric: None for run in runs for metric in run.curves})
        self.options = differing_options([run.record for run in runs])
        self.cautions = list(_cautions(runs))

    def _chart(self, metric: str, *, stretched: bool) -> Chart:
        curves = {}
        for name, run in self.runs.items():
            if metric in run.curves:
                scale = 100 / max(run.step, 1) if stretched else 1
                curves[name] = run.curves[metric] * (scale, 1)
        return chart(curves, styles=self.styles, in_percent=stretched)

    def _metric_rows(self) -> dict[str, list[Figures | None]]:
        """Return every run's figures by metric: those of validation, then the last step's main ones."""
        metrics = [metric for metric in self.titles if metric.startswith("eval_")]
        for metric in filter(_has_direction, self.titles):
            if metric == "loss" or (metric not in metrics and f"eval_{metric}" not in metrics):
                metrics.append(metric)
        return {metric: [_figures(run, metric) for run in self.runs.values()] for metric in metrics}

    def _overview(self) -> dict[str, Sequence[object]]:
        runs = self.runs.values()
        costs = [run.costs() for run in runs]
        return {
            "Best step": [_best_step(run) for run in runs],
            "Exported step": [run.record.exported_step for run in runs],
            **{title: [own.get(title) for own in costs] for first in costs for title in first},
        }

    def write(self, path: Path) -> None:
        runs = list(self.runs.values())
        lengths = [run.step for run in runs if run.step] or [1]
        can_stretch = max(lengths) >= _UNEQUAL_LENGTHS * min(lengths)
        forms = (False, True) if can_stretch else (False,)
        # The charts that compare something come before those that only one run has.
        charted = sorted(self.titles, key=lambda metric: sum(metric in run.curves for run in runs) < 2)
        write_page(
            path,
            "comparison",
            runs=self.runs,
            styles=self.styles,
            cautions=self.cautions,
            overview=self._overview(),
            metrics=self._metric_rows(),
            can_stretch=can_stretch,
            opens_stretched=max(lengths) >= _VERY_UNEQUAL_LENGTHS * min(lengths),
            charts={
                self.titles[metric]: [self._chart(metric, stretched=form) for form in forms]
                for metric in charted
            },
            differences=self.options | differing_facts([run.record for run in runs]),
            answers=answers_of_several({name: run.answers for name, run in self.runs.items()}),
        )

    def summary(self) -> str:
        """Return each run's last figures and the first options that differ, as text that is safe in a terminal."""
        metrics = [metric for metric in _IN_TERMINAL if metric in self.titles]
        figures: list[Sequence[object]] = [["run", "task", "state", "steps", *metrics, "best step"]]
        for name, run in self.runs.items():
            last = [figure(run.last[metric]) if metric in run.last else None for metric in metrics]
            figures.append([name, run.task, run.state, run.progress, *last, _best_step(run)])
        blocks = [_as_text(figures) + "".join(f"{caution}\n" for caution in self.cautions)]

        listed = list(self.options.items())[:_OPTIONS_IN_TERMINAL]
        if not listed:
            return "\n".join([*blocks, "No option differs.\n"])
        columns = [["run", *self.runs], *([name, *map(_shortened, values)] for name, values in listed)]
        blocks.append(_as_text(list(zip(*columns, strict=True))))
        if len(self.options) > len(listed):
            blocks[-1] += f"The page lists all {len(self.options)} options that differ.\n"
        return "\n".join(blocks)
