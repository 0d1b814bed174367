"""Write `report.html`, one self-contained page, from the files in a run's folder. Nothing here imports torch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.hub.models import TRAINING_STATE, iteration_folders
from megatron_ext.runs.best_step import export_command
from megatron_ext.runs.output import Output
from megatron_ext.runs.report.answers import answers_of_one
from megatron_ext.runs.report.charts import Chart, chart
from megatron_ext.runs.report.curves import chart_metrics
from megatron_ext.runs.report.options import data_counts, option_tables
from megatron_ext.runs.report.pages import write_page
from megatron_ext.runs.report.runs import ReportedRun, read_run
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import read_json

REPORT = "report.html"
REFRESH_SECONDS = 30  # of a live run's page, in the browser and on the disk
_HEADLINE = ("loss", "eval_loss", "eval_exact", "eval_reward")


@dataclass(frozen=True)
class _Checkpoint:
    step: int
    size: int  # in bytes
    weights_only: bool


def _checkpoints(output: Output) -> Iterator[_Checkpoint]:
    for step, path in iteration_folders(output.checkpoints).items():
        with suppress(OSError, InputError):  # a live run may be pruning it
            size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            yield _Checkpoint(step, size, bool(read_json(path / TRAINING_STATE).get("weights_only")))


def _title(metric: str) -> str:
    if metric.startswith("eval_"):
        return f"Validation {metric.removeprefix('eval_')}"
    return metric.capitalize()


def _headline(run: ReportedRun) -> dict[str, str]:
    figures = {"Steps": run.progress}
    for metric in (*_HEADLINE, run.validation.key):
        if metric in run.curves:
            values = run.curves[metric][:, 1]
            last = "not finite" if run.last[metric] is None else f"{values[-1]:.3f}"
            figures[_title(metric)] = f"{values[0]:.3f} → {last}" if len(values) > 1 else last
    if best := run.validation.best():
        figures[f"Best step by {run.validation.metric}"] = f"{best:,} ({run.validation.values[best]:.3f})"
    return figures | run.costs()


def _charts(run: ReportedRun) -> dict[str, Chart]:
    best = run.validation.best()
    return {
        title: chart({label: run.curves[metric] for metric, label in labels.items()}, best)
        for title, labels in chart_metrics(run.curves, run.validation.key).items()
    }


def write_report(run: ReportedRun, path: Path) -> None:
    output = Output(run.folder)
    validation = run.validation
    checkpoints = list(_checkpoints(output))
    latest = max(validation.values, default=0)
    better = validation.better_than(run.record.exported_step or latest, [kept.step for kept in checkpoints])
    write_page(
        path,
        "report",
        run=run,
        record=run.record,
        title=f"{run.folder.resolve().name}: {run.description}",
        validation=validation,
        followed=_title(validation.key),
        best=validation.best(),
        latest=latest,
        better=better,
        export_command=export_command(run.folder, output.checkpoint(better)) if better else None,
        checkpoints=checkpoints,
        refresh_seconds=REFRESH_SECONDS,
        headline=_headline(run),
        charts=_charts(run),
        answers=answers_of_one(run.answers),
        data=data_counts(run.record),
        options=option_tables(run.record),
    )


def report_if_possible(folder: Path, *, running: bool) -> None:
    """Write a run's report from within the run, which a full disk or a damaged file must not end."""
    with suppress(OSError, ValueError, ArithmeticError):
        write_report(read_run(folder, running=running), folder / REPORT)
