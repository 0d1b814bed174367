"""`report.html`: one self-contained page, made from the files in an output folder."""

import json
from datetime import timedelta
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from megatron_ext.files import atomic, read_json
from megatron_ext.training.report.charts import chart

# Title, then each curve's metric and label.
_CHARTS = {
    "Loss": {"loss": "training", "eval_loss": "held out"},
    "Rewards": {"chosen_reward": "chosen", "rejected_reward": "rejected"},
    "Preference accuracy": {"accuracy": "training", "eval_accuracy": "held out"},
    "Tokens per second": {"tokens_per_second": ""},
    "Gradient norm": {"grad_norm": ""},
    "Learning rate": {"lr": ""},
}


def _headline(steps: list[dict[str, Any]], planned: int) -> dict[str, str]:
    if not steps:
        return {"Steps": f"0 of {planned:,}"}
    seconds, tokens = (sum(step[name] for step in steps) for name in ("seconds", "tokens"))
    held_out = [step["eval_loss"] for step in steps if step.get("eval_loss") is not None]
    return {
        "Steps": f"{steps[-1]['step']:,} of {planned:,}",
        "Loss": f"{steps[0]['loss']:.3f} → {steps[-1]['loss']:.3f}",
        **({"Held-out loss": f"{held_out[-1]:.3f}"} if held_out else {}),
        "Tokens per second": f"{tokens / seconds:,.0f}",
        "Time in steps": str(timedelta(seconds=round(seconds))),
        "Peak memory of a rank": f"{max(step['peak_memory_mb'] for step in steps) / 1024:.1f} GiB",
    }


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ": ".join(map(_plain, value.values()))
    if isinstance(value, list):
        return ", ".join(map(_plain, value))
    return f"{value:,}" if type(value) is int else str(value)


def write_report(folder: Path) -> None:
    run, samples = read_json(folder / "run.json"), folder / "samples.json"
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    curves = {
        title: {
            label: [(s["step"], s[name]) for s in steps if s.get(name) is not None]
            for name, label in names.items()
        }
        for title, names in _CHARTS.items()
    }
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["plain"] = _plain
    page = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8")).render(
        run=run,
        headline=_headline(steps, run["steps"]),
        charts={title: chart(lines) for title, lines in curves.items() if any(lines.values())},
        samples=read_json(samples)["samples"] if samples.exists() else [],
    )
    with atomic(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
