"""Read what a report shows of one run from the run's folder."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from megatron_ext.options.loss import TASKS
from megatron_ext.runs.best_step import ValidationHistory
from megatron_ext.runs.output import Output
from megatron_ext.runs.record import RunRecord, read_record
from megatron_ext.runs.report.answers import StoredAnswers, read_answers
from megatron_ext.runs.report.curves import Curves, LastValues, read_curves
from megatron_ext.runs.run_log import time_of_day
from megatron_ext.util.run_files import RUN_RECORD, TRAIN_LOG

_RECENT_STEPS = 50  # whose pace gives the time left


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@dataclass(frozen=True)
class ReportedRun:
    """A reported run holds the files of a run's folder, as they were when they were read."""

    folder: Path
    record: RunRecord
    curves: Curves
    last: LastValues
    validation: ValidationHistory  # of the metric that the run's --best-by names
    answers: StoredAnswers
    is_running: bool
    updated: str

    @property
    def state(self) -> str:
        """Return the word for how the run stands. One that was killed has recorded no error, and counts as stopped."""
        if self.is_running:
            return "running"
        if self.record.exported_step is not None:
            return "finished"
        return "stopped" if self.record.error is None or self.record.interrupted else "failed"

    @property
    def step(self) -> int:
        return int(self.curves["step"][-1, 0]) if self.curves else 0

    @property
    def progress(self) -> str:
        return f"{self.step:,} of {self.record.steps:,}"

    @property
    def task(self) -> str:
        known = TASKS.get(str(self.record.options.get("task")))
        return known.title if known else "Training"

    @property
    def description(self) -> str:
        options = self.record.options
        adapter = f" with {options['adapter']}" if options.get("adapter") else ""
        return f"{self.task} of {options.get('model')}{adapter}"

    def costs(self) -> dict[str, str]:
        """Return the run's speed, time and memory as text, by their titles."""
        values = {name: curve[:, 1] for name, curve in self.curves.items()}
        if not {"seconds", "tokens", "peak_memory_mb"} <= values.keys() or values["seconds"].sum() <= 0:
            return {}
        seconds = values["seconds"].sum()
        costs = {"Tokens per second": f"{values['tokens'].sum() / seconds:,.0f}"}
        if self.is_running:
            pace = values["seconds"][-_RECENT_STEPS:].mean()
            costs["Time left in steps"] = _duration(max(0, self.record.steps - self.step) * pace)
        else:
            costs["Time in steps"] = _duration(seconds)
        costs["Peak rank memory"] = f"{values['peak_memory_mb'].max() / 1024:.1f} GiB"
        return costs


def _last_update(output: Output) -> str:
    times = [0.0]
    for path in (output.folder / RUN_RECORD, output.folder / TRAIN_LOG, output.metrics):
        with suppress(OSError):
            times.append(path.stat().st_mtime)
    return time_of_day(max(times))


def read_run(folder: Path, *, running: bool) -> ReportedRun:
    output = Output(folder)
    record = read_record(folder)
    validation = ValidationHistory(metric=str(record.options.get("best_by") or "loss"))
    curves, last = read_curves(output.metrics, validation)
    return ReportedRun(
        folder, record, curves, last, validation, read_answers(folder), running, _last_update(output)
    )
