"""Records each format that 7941038 stored. Use it as `record.py`, in an empty folder.

`formats/` is from that release, and is never written again.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import torch

from megatron_ext import inspect, preprocess, train
from tests import tiny
from tests.pinned import record

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SHARDS = {"trees": "sft", "labelled": "kto", "media": "sft"}
LORA = {"lora_rank": 2}
JOBS = {
    "trees": {"task": "sft", "data": "shards/trees", "eval_split": 2, "eval_every": 1, "keep_best": True},
    "kto": LORA | {"task": "kto", "data": "labelled.jsonl", "rslora": True},
    "distill": LORA | {"task": "distill", "data": "sft.jsonl", "teacher": "teacher", "top_k": 4},
    "quantized": LORA | {"task": "dpo", "data": "dpo.jsonl", "quantize": "nf4", "model": "experts"},
    "media": LORA | {"task": "sft", "data": "files/data.jsonl", "model": "../media_run_v1/model"},
}
WITH_ADAPTER = ("kto", "quantized")


def keywords(name, folder):
    options = record.COMMON | JOBS[name]
    return options | {key: folder / options[key] for key in ("model", "data", "teacher") if key in options}


def samples_digest(prefix):
    """Return a digest of the ids and labels that the shards hold."""
    return hashlib.sha256(json.dumps(list(inspect(prefix)), sort_keys=True).encode()).hexdigest()


def logits(folder):
    """Return a few logits of an exported model, as Transformers computes them."""
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        return (
            AutoModelForCausalLM.from_pretrained(folder)(torch.arange(40, 48)[None])
            .logits[0, -1, :8]
            .tolist()
        )


def write_inputs():
    from transformers import AutoModelForCausalLM

    from tests.families import tiny as multimodal

    tiny.write_model(Path("model"), **SIZES)
    tiny.write_model(Path("teacher"), seed=1, **SIZES)
    experts = {"head_dim": 8, "num_experts": 4, "moe_intermediate_size": 8}
    tiny.write_model(Path("experts"), "qwen3-moe", **SIZES, **experts)
    AutoModelForCausalLM.from_pretrained("experts").save_pretrained("experts", save_original_format=False)
    for task, name in (("sft", "sft"), ("dpo", "dpo"), ("kto", "labelled")):
        tiny.write_data(Path(f"{name}.jsonl"), task, 10)
    tiny.write_rows(Path("trees.jsonl"), tiny.reasoning_rows(6, (2, 3)))
    Path("files").mkdir()
    multimodal.write_data(Path("files"), "sft", ("image", "video"), 4)
    template = {"chat_template": str(tiny.REWRITING)}
    preprocess("trees.jsonl", task="sft", tokenizer="model", output="shards/trees", **template)
    preprocess("labelled.jsonl", task="kto", tokenizer="model", output="shards/labelled")
    preprocess("files/data.jsonl", task="sft", tokenizer=JOBS["media"]["model"], output="shards/media")


def portable_adapter(folder):
    """Copy the KTO run's adapter to the working folder, so that it names its base as `model` there."""
    config = shutil.copytree(folder / "kto_adapter", Path("first")) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "model"}))
    return "first"


def record_over_adapter():
    """Keep the checkpoint of a run that quantized an adapter together with its base, and return what it exported."""
    options = record.COMMON | LORA | {"task": "sft", "data": "sft.jsonl", "quantize": "nf4", "steps": 2}
    output = train(**options | {"model": portable_adapter(Path("."))}, output="run")
    shutil.copytree(output / "checkpoints" / "iter_0000002", "over_adapter")
    exported = {"logits": logits(output / "model")}
    shutil.rmtree(output)
    shutil.rmtree("first")
    return exported


def run_job(name):
    return train(**keywords(name, Path(".")), output="run", save_every=3, keep_checkpoints="all")


def keep_half_finished(output, kept):
    """Keep the first half of a run, with only its middle checkpoint and without its log."""
    for checkpoint in (output / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("iter_")) != record.STOPPED_AFTER:
            shutil.rmtree(checkpoint)
    (output / "train.log").unlink()
    record.keep_first_half(output, kept)


def main():
    folder = Path(".")
    os.environ["MEGATRON_EXT_CACHE"] = "cache"
    write_inputs()
    expected = {"shards": {name: samples_digest(f"shards/{name}") for name in SHARDS}}
    for name in JOBS:
        output = run_job(name)
        expected[name] = record.outcome(output)
        if name in WITH_ADAPTER:
            shutil.copytree(output / "adapter", f"{name}_adapter")
            expected[name]["logits"] = logits(output / "model")
        keep_half_finished(output, folder / name)
        shutil.rmtree(output)
    expected["over_adapter"] = record_over_adapter()
    shutil.move("cache/teacher", "teacher_scores")
    shutil.rmtree("cache")
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(found)}" for name, found in expected.items())
    (folder / "expected.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
