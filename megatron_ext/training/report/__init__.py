"""`report.html`: one self-contained page, made from the files in an output folder."""

from array import array
from datetime import timedelta
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined, Template

from megatron_ext.training.logs import recorded_steps
from megatron_ext.training.report.charts import Curve, chart
from megatron_ext.util.files import atomic, read_json
from megatron_ext.util.run_files import RUN_RECORD

# Title, then each curve's metric and label.
_CHARTS = {
    "Loss": {"loss": "training", "eval_loss": "held out"},
    "Rewards": {"chosen_reward": "chosen", "rejected_reward": "rejected"},
    "Preference accuracy": {"accuracy": "training", "eval_accuracy": "held out"},
    "Tokens per second": {"tokens_per_second": ""},
    "Gradient norm": {"grad_norm": ""},
    "Learning rate": {"lr": ""},
}


def _read_curves(path: Path) -> dict[str, Curve]:
    """Line by line into flat arrays, since a long run has many."""
    wanted = ["seconds", "tokens", "peak_memory_mb", *(name for names in _CHARTS.values() for name in names)]
    columns = {name: array("d") for name in wanted}
    for step in recorded_steps(path):
        for name, column in columns.items():
            if step.get(name) is not None:
                column.extend((step["step"], step[name]))
    return {name: np.asarray(column).reshape(-1, 2) for name, column in columns.items() if column}


def _headline(curves: dict[str, Curve], planned: int) -> dict[str, str]:
    if not {"loss", "seconds", "tokens", "peak_memory_mb"} <= curves.keys():
        return {"Steps": f"0 of {planned:,}"}
    values = {name: curve[:, 1] for name, curve in curves.items()}
    seconds = values["seconds"].sum()
    return {
        "Steps": f"{curves['seconds'][-1, 0]:,.0f} of {planned:,}",
        "Loss": f"{values['loss'][0]:.3f} → {values['loss'][-1]:.3f}",
        **({"Held-out loss": f"{values['eval_loss'][-1]:.3f}"} if "eval_loss" in values else {}),
        "Tokens per second": f"{values['tokens'].sum() / seconds:,.0f}",
        "Time in steps": str(timedelta(seconds=round(seconds))),
        "Peak memory of a rank": f"{values['peak_memory_mb'].max() / 1024:.1f} GiB",
    }


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return ": ".join(map(_plain, value.values()))
    if isinstance(value, list):
        return ", ".join(map(_plain, value))
    return f"{value:,}" if type(value) is int else str(value)


def _template() -> Template:
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters["plain"] = _plain
    return jinja.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8"))


def write_report(folder: Path) -> None:
    run = read_json(folder / RUN_RECORD)
    samples = folder / "samples.json"
    curves = _read_curves(folder / "metrics.jsonl")
    drawn = {
        title: {label: curves[name] for name, label in names.items() if name in curves}
        for title, names in _CHARTS.items()
    }
    page = _template().render(
        run=run,
        headline=_headline(curves, run["steps"]),
        charts={title: chart(lines) for title, lines in drawn.items() if lines},
        samples=read_json(samples)["samples"] if samples.exists() else [],
    )
    with atomic(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
