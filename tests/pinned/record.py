"""Records what a release computes and stores. Run it with that release first on PYTHONPATH.

It uses only the public API, and writes in the working folder. `curves/` is from 15be28d, and is never written again.
"""

import json
import shutil
from pathlib import Path

STEPS = 6
STOPPED_AFTER = 3
COMMON = {"model": "model", "steps": STEPS, "global_batch_size": 4, "lr": 3e-3, "dtype": "fp32", "nproc": 1}
DPO = {"task": "dpo", "data": "dpo.jsonl"}
SFT = {"task": "sft", "data": "sft.jsonl"}
JOBS = {
    "sft": SFT | {"weight_decay": 0.1, "warmup_steps": 2},
    "sft-by-sample": SFT | {"loss_average": "sample", "max_length": 40},
    "blend": SFT
    | {"data": ["sft.jsonl", "more.jsonl"], "data_weights": [1, 3], "eval_split": 0.2, "seed": 7},
    "pretrain": {"task": "pretrain", "data": "pretrain.jsonl", "max_length": 16},
    "dpo": DPO | {"label_smoothing": 0.1, "sft_weight": 0.2},
    "ipo": DPO | {"loss": "ipo"},
    "hinge": DPO | {"loss": "hinge"},
    "simpo": DPO | {"loss": "simpo"},
    "orpo": DPO | {"loss": "orpo"},
    "lora": DPO | {"lora_rank": 2, "lora_dropout": 0.1, "rslora": True, "eval_split": 0.2},
    "pissa": DPO | {"lora_rank": 2, "lora_init": "pissa", "lora_targets": ["q_proj", "down_proj"]},
}
HALF_FINISHED = ("blend", "lora")


def keywords(name, folder):
    """A job's options, with its files in `folder`."""
    options = COMMON | JOBS[name]
    files = options["data"] if isinstance(options["data"], list) else [options["data"]]
    return options | {"model": folder / options["model"], "data": [folder / file for file in files]}


def outcome(output):
    """What must never change: the curve, and the fingerprints by which a run is recognised."""
    steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    state = json.loads((output / f"checkpoints/iter_{STEPS:07d}/training.json").read_text())
    return {
        "curve": {
            key: [step.get(key) for step in steps] for key in ("loss", "grad_norm", "eval_loss", "tokens")
        },
        "signature": state["course"],
        "reference files": sorted(path.name for path in output.glob("reference/*")),
    }


def keep_first_half(output, kept):
    """Leaves what a kill just after the middle checkpoint would have."""
    later = shutil.ignore_patterns(
        f"iter_{STEPS:07d}", "model", "adapter", "tensorboard", "report.html", ".lock"
    )
    shutil.copytree(output, kept, ignore=later)
    lines = (kept / "metrics.jsonl").read_text().splitlines(keepends=True)
    (kept / "metrics.jsonl").write_text("".join(lines[:STOPPED_AFTER]))


def main():
    from megatron_ext import train
    from tests import tiny

    folder = Path(".")  # so that no stored path is this machine's
    tiny.write_model(folder / "model", hidden_size=16, intermediate_size=8, num_hidden_layers=2)
    for task in ("sft", "dpo", "pretrain"):
        tiny.write_data(folder / f"{task}.jsonl", task, 10)
    tiny.write_data(folder / "more.jsonl", "sft", 5, seed=1)
    outcomes = {}
    for name in JOBS:
        output = train(**keywords(name, folder), output="run", save_every=STOPPED_AFTER)
        outcomes[name] = outcome(output)
        if name in HALF_FINISHED:
            keep_first_half(output, folder / name)
        shutil.rmtree(output)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(found)}" for name, found in outcomes.items())
    (folder / "expected.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
