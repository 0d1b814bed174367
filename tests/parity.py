"""What the parity tests share."""

import json
from pathlib import Path

from megatron_ext import verify
from tests import tiny

HALF = {"dtype": "bf16", "lr": 1e-4}


def assert_parity(options):
    verdict = verify(**options)
    assert verdict.passed, f"\n{verdict}"


def shallow(options):
    """Return the options for a model's first layers only, since a test's time goes by its layers.

    There is one layer more than there are stages, so that some stage has two. Layers of every kind stay, and so
    do all the layers of a job that names some.
    """
    config = json.loads(Path(options["model"], "config.json").read_text())
    is_mixed = len(set(config.get("layer_types") or ())) > 1 or config.get("mlp_only_layers")
    if is_mixed or "pipeline_cuts" in options:
        return options
    return {"layers": options.get("pp", 1) * options.get("virtual_stages", 1) + 1} | options


def tree_job(job, folder, **options):
    """Return a job whose chat template makes a tree of each conversation."""
    rows = tiny.reasoning_rows(9, (2, 4))
    rows = map(tiny.as_pair, rows) if options.get("task") == "dpo" else rows
    data = tiny.write_rows(folder / "rows.jsonl", rows)
    return job(data=data, chat_template=tiny.REWRITING, global_batch_size=3, **options)
