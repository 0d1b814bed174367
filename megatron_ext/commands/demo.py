"""Implement `demo`, which teaches a model to answer like a lighthouse keeper, then to prefer real answers."""

from itertools import count
from pathlib import Path
from typing import Any

from megatron_ext import demonstration
from megatron_ext.commands.train import train
from megatron_ext.demonstration.tiny import write_tiny_qwen2
from megatron_ext.options.commands.demo import DemoOptions
from megatron_ext.parallel.hardware import cpu_unless_gpus_for
from megatron_ext.runs.output import Output
from megatron_ext.util.files import atomic, read_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DATA = {task: Path(demonstration.__file__).with_name(f"{task}.jsonl") for task in ("sft", "dpo")}


def demo(**options: object) -> Path:
    """Run SFT and then DPO, print an answer from each stage, and return the folder of both runs."""
    settings = DemoOptions.parse(options)
    numbered = (Path(f"runs/demo-{number}") for number in count(1))
    folder = settings.output or next(path for path in numbered if not path.exists())
    for task in _DATA:
        Output(folder / task).check(may_hold_a_run=False)
    sft: dict[str, Any]
    dpo: dict[str, Any]
    if settings.offline:
        # A random model can only learn the answers by heart, so it is asked one of them.
        question = "What is fog?"
        layout = {"tp": 2, "pp": 2, "nproc": 4}
        sft = {"model": folder / "base", "epochs": 40, "lr": 3e-3, "warmup_steps": 5}
        dpo = {"lr": 2e-5}
        with atomic(folder / "base") as temporary:
            write_tiny_qwen2(temporary, (path.read_text() for path in _DATA.values()))
    else:
        question = "What is the capital of Italy?"
        layout = {"pp": 2, "nproc": 2}
        sft = {"model": MODEL, "epochs": 3, "lr": 1e-4}
        dpo = {"lr": 2e-6}

    shared: dict[str, Any] = {"global_batch_size": 8, "dtype": "fp32", "save_every": 0}
    shared |= layout | {"sample_prompts": [question], "max_new_tokens": 64}
    with cpu_unless_gpus_for(layout["nproc"]):
        tuned = train(task="sft", data=_DATA["sft"], output=folder / "sft", **shared | sft)
        dpo |= {"model": folder / "sft" / "model", "epochs": 3, "global_batch_size": 4, "eval_split": 0.25}
        preferred = train(task="dpo", data=_DATA["dpo"], output=folder / "dpo", **shared | dpo)

    (first,) = read_json(tuned / "samples.json")["samples"]
    (second,) = read_json(preferred / "samples.json")["samples"]
    stages = {
        "Question": question,
        "Before": first["before"],
        "After SFT": first["after"],
        "After DPO": second["after"],
    }
    print("".join(f"\n{stage + ':':<11}{printable(text)}" for stage, text in stages.items()))
    print(f"\nModel:     {preferred / 'model'}\nReport:    {preferred / 'report.html'}")
    return folder


def printable(text: str) -> str:
    """Return the text as one line without control characters, which a random model is free to produce."""
    return "".join(character if character.isprintable() else " " for character in text)
