"""Write a run's folder without training."""

import json

from megatron_ext.options.job import JobOptions


def write_run(folder, rows=(), record=(), samples=None, **options):
    """Write these rows of metrics, and a record of these options. `record` replaces keys of run.json."""
    folder.mkdir(parents=True)
    given = JobOptions.parse({"task": "sft", "model": "m", "data": "d"}).model_dump(mode="json")
    stored = {"format": 5, "version": "0.1.0", "layout": "TP1 x PP1 x DP1", "steps": 4, "data": {}}
    stored["options"] = given | {"output": str(folder)} | options
    stored["parallel_sizes"] = {"tp": 1, "pp": 1, "cp": 1, "dp": 1, "ep": 1}
    (folder / "run.json").write_text(json.dumps(stored | dict(record)))
    lines = {"metrics.jsonl": [], "baseline.json": []}
    for row in rows:
        lines["metrics.jsonl" if row["step"] else "baseline.json"].append(json.dumps(row) + "\n")
    for name in filter(lines.get, lines):
        (folder / name).write_text("".join(lines[name]))
    if samples:
        (folder / "samples.json").write_text(json.dumps(samples))
    return folder
