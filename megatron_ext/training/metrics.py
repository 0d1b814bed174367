"""Where a step's figures go: `metrics.jsonl`, TensorBoard, Weights & Biases and the terminal."""

import json
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

from rich.live import Live
from rich.text import Text

from megatron_ext.training import wandb_log
from megatron_ext.training.job import Job
from megatron_ext.training.logs import Events, Log, Metrics
from megatron_ext.training.output import Output
from megatron_ext.training.report import write_report
from megatron_ext.training.run_record import resolved_options
from megatron_ext.util import progress

_SHOWN = {
    "loss": ".4f",
    "margin": ".3f",
    "accuracy": ".2f",
    "grad_norm": ".3g",
    "lr": ".2e",
    "eval_loss": ".4f",
    "eval_margin": ".3f",
    "eval_accuracy": ".2f",
}
_SECONDS_BETWEEN_LOG_LINES = 2.0


def progress_line(metrics: Metrics, steps: int, seconds_left: float) -> str:
    figures = [
        f"{name} {metrics[name]:{form}}" for name, form in _SHOWN.items() if metrics.get(name) is not None
    ]
    pace = f"{metrics['tokens_per_second']:,.0f} tokens/s", f"{timedelta(seconds=round(seconds_left))} left"
    return "  ".join([f"step {metrics['step']}/{steps}", *figures, *pace])


class Recorder:
    """Lives on rank 0."""

    def __init__(self, lines: Log, events: Events, wandb: Any, live: Live | None, steps: int) -> None:
        self.lines = lines
        self.events = events
        self.wandb = wandb
        self.live = live
        self.steps = steps
        self.recent: deque[float] = deque(maxlen=50)
        self.last_line = -math.inf

    def record(self, metrics: Metrics) -> None:
        step = metrics["step"]
        known = {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
        self.lines.write(json.dumps(dict.fromkeys(metrics) | known).encode() + b"\n")  # JSON has no NaN
        self.events.add_scalars(step, {name: value for name, value in known.items() if name != "step"})
        self.flush()
        if self.wandb:
            self.wandb.log(known)

        self.recent.append(metrics["seconds"])
        line = progress_line(metrics, self.steps, (self.steps - step) * sum(self.recent) / len(self.recent))
        due = time.monotonic() - self.last_line > _SECONDS_BETWEEN_LOG_LINES and not self.live
        if due or "eval_loss" in metrics or step == self.steps:
            self.last_line = time.monotonic()
            progress.say(line)
        if self.live:
            self.live.update(Text(line), refresh=True)

    def flush(self, *, to_disk: bool = False) -> None:
        self.lines.flush(to_disk=to_disk)
        self.events.log.flush()


def _report_if_possible(output: Output) -> None:
    with suppress(OSError, ValueError, KeyError):  # a full disk must not hide the error that is being raised
        write_report(output.folder)


@contextmanager
def recording(job: Job, output: Output, run_id: str, first_step: int) -> Iterator[Recorder]:
    with ExitStack() as stack:
        stack.callback(_report_if_possible, output)  # a stopped run has a report too
        page = live = None
        if job.options.wandb:
            config = resolved_options(job)
            page = stack.enter_context(wandb_log.page(job.options.wandb, run_id, output.folder, config))
        if progress.console.is_terminal:
            live = stack.enter_context(Live(console=progress.console, transient=True, auto_refresh=False))
        events = Events(output.folder / "tensorboard", first_step)
        recorder = Recorder(Log(output.metrics), events, page, live, job.schedule.steps)
        stack.callback(recorder.flush)
        yield recorder
