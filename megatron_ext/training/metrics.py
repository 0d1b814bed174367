"""Where a step's figures go: `metrics.jsonl`, TensorBoard, Weights & Biases and the terminal."""

import json
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, TextIO

from rich.live import Live
from rich.text import Text
from torch.utils.tensorboard import SummaryWriter

from megatron_ext import progress
from megatron_ext.digests import digest
from megatron_ext.training.job import Job
from megatron_ext.training.output import Output
from megatron_ext.training.report import write_report

Metrics = dict[str, Any]
_SHOWN = {
    "loss": ".4f",
    "eval_loss": ".4f",
    "margin": ".3f",
    "accuracy": ".2f",
    "grad_norm": ".3g",
    "lr": ".2e",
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

    def __init__(self, file: TextIO, board: SummaryWriter, wandb: Any, live: Live | None, steps: int) -> None:
        self.file, self.board = file, board
        self.wandb, self.live, self.steps = wandb, live, steps
        self.recent: deque[float] = deque(maxlen=50)
        self.last_line = -math.inf

    def record(self, metrics: Metrics) -> None:
        step = metrics["step"]
        known = {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
        self.file.write(json.dumps(dict.fromkeys(metrics) | known) + "\n")  # JSON has no NaN
        self.file.flush()
        for name in known.keys() - {"step"}:
            self.board.add_scalar(name, known[name], step)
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

    def sync(self) -> None:
        """Before a checkpoint, so that no crash leaves one that is ahead of the metrics."""
        os.fsync(self.file.fileno())
        self.board.flush()


def _report_if_possible(output: Output) -> None:
    with suppress(OSError, ValueError):  # a full disk must not hide the error that is being raised
        write_report(output.folder)


@contextmanager
def recording(job: Job, output: Output, first_step: int) -> Iterator[Recorder]:
    with ExitStack() as stack:
        file = stack.enter_context(output.metrics.open("a"))
        board = stack.enter_context(SummaryWriter(output.folder / "tensorboard", purge_step=first_step))
        stack.callback(_report_if_possible, output)  # a stopped run has a report too
        run = live = None
        if job.options.wandb:
            import wandb

            name = digest([str(output.folder), job.model_digest])[:16]  # a resumed run keeps its page
            config = job.options.model_dump(mode="json")
            run = wandb.init(
                project=job.options.wandb, id=name, resume="allow", dir=output.folder, config=config
            )
            stack.enter_context(run).define_metric("*", step_metric="step")
        if progress.console.is_terminal:
            live = stack.enter_context(Live(console=progress.console, transient=True, auto_refresh=False))
        yield Recorder(file, board, run, live, job.schedule.steps)
