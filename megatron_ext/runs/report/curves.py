"""Read a run's metrics, and choose the charts that show them."""

import math
from array import array
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np

from megatron_ext.options.metrics import ONE_REWARD
from megatron_ext.runs.best_step import ValidationHistory
from megatron_ext.runs.logs import recorded_steps
from megatron_ext.runs.report.charts import Curve
from megatron_ext.util import progress

Curves = dict[str, Curve]
LastValues = dict[str, float | None]  # None where it was not finite


def _with_validation(name: str) -> dict[str, str]:
    return {name: "training", f"eval_{name}": "validation"}


def _sides(name: str) -> dict[str, str]:
    return {f"chosen_{name}": "chosen", f"rejected_{name}": "rejected"}


_REWARD = "Reward of generated answers"
_EACH_REWARD = f"eval_{ONE_REWARD}"
# Title, then each curve's metric and label.
_CHARTS = {
    "Loss": _with_validation("loss"),
    _REWARD: {"eval_reward": "validation"},
    "Share of exact answers": _with_validation("exact"),
    "Reward margin": _with_validation("margin"),
    "Preference accuracy": _with_validation("accuracy"),
    "Rewards": _sides("reward"),
    "Log-probability of an answer": _sides("log_prob"),
    "KTO's baseline, an estimate of the KL": _with_validation("kl"),
    "SFT term": _with_validation("sft_loss"),
    "Token accuracy": _with_validation("token_accuracy"),
    "Tokens in a generated answer": {"eval_generated_length": "validation"},
    "Share of generated answers cut short": {"eval_cut_short": "validation"},
    "Answer length in tokens": _sides("length") | {"answer_length": ""},
    "Balance loss": {"balance_loss": ""},
    "Busiest expert's tokens over the mean, in the worst layer": {"expert_load": ""},
    "Share of experts without a token": {"idle_experts": ""},
    "Gradient norm": {"grad_norm": ""},
    "Learning rate": {"lr": ""},
    "Tokens per second": {"tokens_per_second": ""},
}
_NOT_DRAWN = {
    "step",
    "epoch",
    "time",
    "seconds",
    "reference_seconds",
    "tokens",
    "trained_tokens",
    "mfu",
    "peak_memory_mb",
}
_KNOWN = _NOT_DRAWN.union(*_CHARTS.values())
_MOST_OTHER_CHARTS = 12


def read_curves(path: Path, validation: ValidationHistory) -> tuple[Curves, LastValues]:
    """Read each metric's finite values as a compact array of (step, value) rows, and fill `validation`."""
    columns = defaultdict[str, "array[float]"](lambda: array("d"))
    last: LastValues = {}
    for row in recorded_steps(path, first=0):
        progress.tick()
        validation.record(row)
        step = row["step"]
        for name, value in row.items():
            if value is None or not math.isfinite(value):
                last[name] = None
            elif not name.startswith("expert_load/"):  # there is one for each layer, and no chart of them
                last[name] = value
                columns[name].extend((step, value))
    return {name: np.asarray(column).reshape(-1, 2) for name, column in columns.items()}, last


def _with_prefix(metrics: Collection[str], prefix: str) -> dict[str, str]:
    return {name: name.removeprefix(prefix) for name in metrics if name.startswith(prefix)}


def _each_reward(metrics: Collection[str]) -> dict[str, str]:
    return {name: label for name, label in _with_prefix(metrics, _EACH_REWARD).items() if "/" not in name}


def _is_known(metric: str) -> bool:
    name = metric.partition("/")[0]
    return name in _KNOWN or name.removeprefix("eval_") in _KNOWN or name.startswith(_EACH_REWARD)


def chart_metrics(metrics: Collection[str], best_by: str = "") -> dict[str, dict[str, str]]:
    """Return by title each chart's metrics, with their labels.

    A metric with no title comes last, in a chart under its name. So does `best_by`, if no other chart has it.
    """
    charts = {}
    for title, labels in _CHARTS.items():
        charts[title] = {name: label for name, label in labels.items() if name in metrics}
        if title == _REWARD and len(_each_reward(metrics)) > 1:  # one alone only repeats the sum
            charts["Each reward"] = _each_reward(metrics)
        for name in labels:
            if name.startswith("eval_"):
                charts[f"{title} by validation file"] = _with_prefix(metrics, f"{name}/")
    others = [name for name in metrics if not _is_known(name)][:_MOST_OTHER_CHARTS]
    if best_by in metrics and not any(best_by in labels for labels in charts.values()):
        others.insert(0, best_by)
    for name in others:
        charts.setdefault(name, {name: ""})
    return {title: labels for title, labels in charts.items() if labels}


def metric_titles(metrics: Collection[str]) -> dict[str, str]:
    """Return a title for each metric that gets a chart to itself, as in a comparison."""
    return {
        name: f"{title}: {label}" if label else title
        for title, labels in chart_metrics(metrics).items()
        for name, label in labels.items()
    }
