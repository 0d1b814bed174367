"""Send each step's metrics to `metrics.jsonl`, TensorBoard, Weights & Biases, the terminal and the report."""

import json
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.live import Live
from rich.text import Text

from megatron_ext.options.metrics import ONE_REWARD
from megatron_ext.runs.logs import Events, Log, Metrics, warn_of_failed_write
from megatron_ext.runs.output import Output
from megatron_ext.runs.report import REFRESH_SECONDS, report_if_possible
from megatron_ext.training.callbacks.base import TrainerCallback
from megatron_ext.training.state import TrainState
from megatron_ext.util import progress
from megatron_ext.util.files import atomic
from megatron_ext.util.run_files import BASELINE

_SHOWN = {
    "loss": ".4f",
    "margin": ".3f",
    "accuracy": ".2f",
    "token_accuracy": ".3f",
    "expert_load": ".2f",
    "grad_norm": ".3g",
    "lr": ".2e",
    "eval_loss": ".4f",
    "eval_margin": ".3f",
    "eval_accuracy": ".2f",
    "eval_exact": ".3f",
    "eval_reward": ".3f",
    "eval_generated_length": ".1f",
    "eval_cut_short": ".2f",
}
_SHOWN_BY_ENTRY = ("eval_loss/", "eval_reward/")
_SECONDS_BETWEEN_LOG_LINES = 2.0
_REPORT_SHARE = 0.002  # of a run's time, at most


def _progress_line(metrics: Metrics, steps: int, seconds_left: float | None, best_by: str) -> str:
    parts = [f"step {metrics['step']}/{steps}"]
    parts += [f"{key} {metrics[key]:{form}}" for key, form in _SHOWN.items() if metrics.get(key) is not None]
    further = [key for key in metrics if key.startswith(_SHOWN_BY_ENTRY)]
    rewards = [key for key in metrics if key.startswith(f"eval_{ONE_REWARD}") and "/" not in key]
    if len(rewards) > 1:
        further += rewards
    for key in dict.fromkeys([*further, best_by]):
        if key not in _SHOWN and metrics.get(key) is not None:
            parts.append(f"{key} {metrics[key]:.4f}")
    if seconds_left is not None:
        parts.append(f"{metrics['tokens_per_second']:,.0f} tokens/s")
        parts.append(f"{timedelta(seconds=round(seconds_left))} left")
    return "  ".join(parts)


@dataclass
class Recorder(TrainerCallback):
    """The recorder logs each step, on rank 0. It follows every callback that adds metrics."""

    folder: Path
    lines: Log
    events: Events
    wandb: Any  # the run's page, if it has one
    live: Live | None  # the line that a terminal redraws
    total_steps: int
    log_every: int | None
    next_step: int  # the steps before it are logged already
    best_by: str  # the key of the metric that decides the best step
    recent_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=50))
    last_line: float = -math.inf  # when a progress line was last printed
    next_report: float = -math.inf

    def _record(self, metrics: Metrics) -> None:
        """Log one step. Step 0, the validation before training, has a file apart, so that line N stays step N."""
        metrics = metrics | {"time": metrics.get("time", time.time())}
        known = {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
        line = json.dumps(dict.fromkeys(metrics) | known).encode() + b"\n"  # JSON has no NaN
        if metrics["step"] == 0:
            self._write_baseline(line)
            progress.say(_progress_line(metrics, self.total_steps, None, self.best_by))
        else:
            self.lines.write(line)
        scalars = {name: value for name, value in known.items() if name not in ("step", "time")}
        self.events.add_scalars(metrics["step"], scalars)
        self.flush()
        if self.wandb:
            self.wandb.log(known)

    def _write_baseline(self, line: bytes) -> None:
        path = self.folder / BASELINE
        try:
            with atomic(path) as temporary:
                temporary.write_bytes(line)
        except OSError as error:
            warn_of_failed_write(path, error)

    def on_train_begin(self, state: TrainState) -> None:
        if state.step == 0 and state.all_metrics:
            self._record(state.all_metrics)

    def on_save_begin(self, state: TrainState) -> None:
        self.flush(to_disk=True)  # a checkpoint holds the metrics of one step only

    def on_step_end(self, state: TrainState) -> None:
        if "seconds" not in state.metrics or state.step < self.next_step:  # unfinished, or logged already
            return
        self.next_step = state.step + 1
        self._record(state.all_metrics)
        self._show(state)
        if state.step < self.total_steps and time.monotonic() > self.next_report:
            self._refresh_report()

    def _show(self, state: TrainState) -> None:
        metrics = state.all_metrics
        self.recent_seconds.append(metrics["seconds"])
        seconds_left = (self.total_steps - state.step) * fmean(self.recent_seconds)
        line = _progress_line(metrics, self.total_steps, seconds_left, self.best_by)
        asked_for = self.log_every is not None and state.step % self.log_every == 0
        notable = asked_for or "eval_loss" in metrics or state.step == self.total_steps or state.stopped_by
        timely = self.log_every is None and time.monotonic() - self.last_line > _SECONDS_BETWEEN_LOG_LINES
        if notable or timely:
            self.last_line = time.monotonic()
            if notable or not self.live:
                progress.say(line)
            else:  # the terminal has it in the line that is redrawn
                progress.logger.info(line)
        if self.live:
            self.live.update(Text(line), refresh=True)

    def _refresh_report(self) -> None:
        """Rewrite `report.html`, and schedule the next refresh: the slower the page is to build, the later."""
        began = time.monotonic()
        report_if_possible(self.folder, running=True)
        self.next_report = began + max(REFRESH_SECONDS, (time.monotonic() - began) / _REPORT_SHARE)

    def flush(self, *, to_disk: bool = False) -> None:
        self.lines.flush(to_disk=to_disk)
        self.events.flush()


@contextmanager
def recording(
    output: Output, state: TrainState, steps: range, log_every: int | None, wandb: Any
) -> Iterator[Recorder]:
    """Yield the callback that logs metrics. On exit, log any step left unlogged by a failed save or validation."""
    with ExitStack() as stack:
        live = None
        if progress.console.is_terminal:
            live = stack.enter_context(Live(console=progress.console, transient=True, auto_refresh=False))
        events = Events(output.folder / "tensorboard", steps.start)
        lines = Log(output.metrics)
        recorder = Recorder(
            output.folder,
            lines,
            events,
            wandb,
            live,
            steps.stop - 1,
            log_every,
            steps.start,
            state.validation.key,
        )
        stack.callback(recorder.flush)
        stack.callback(recorder.on_step_end, state)
        yield recorder
