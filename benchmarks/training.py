"""DPO, LoRA, SFT and trees beside TRL and a plain loop, distillation beside SFT, and two ranks beside one.

    python benchmarks/training.py dpo --data dpo_en_demo.json

Times cover the reference pass and whole optimizer steps; loading, tokenizing and saving are left out on
both sides. Peers get our allocator setting too, unless their name ends in "stock".
They are tuned for a CPU; `gpu.py` is the benchmark for a GPU.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import agent_traces
import peers
import random_models
import torch
import transformers
from harness import (
    DEVICE,
    HAS_BF16,
    ROWS_FACTOR,
    Figures,
    alternate,
    hand_back,
    print_matmul_limit,
    print_table,
    process_mb,
)

import megatron_ext
from megatron_ext.util.allocator import keep_freed_memory


def ours(model: str, rows: list[Any], batch: int, dtype: str, **options: Any) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MEGATRON_EXT_CACHE"] = folder  # so that the reference is always scored
        data = Path(folder, "rows.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        output = megatron_ext.train(
            model=model,
            data=data,
            output=Path(folder, "run"),
            global_batch_size=batch,
            dtype=dtype,
            save_every=0,
            **{"task": "dpo" if "chosen" in rows[0] else "sft", "nproc": 1} | options,
        )
        steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    launcher = process_mb("RssAnon") if DEVICE.type == "cpu" else 0.0
    return {
        "reference": steps[0].get("reference_seconds", 0.0),
        "steps": sum(step["seconds"] for step in steps),
        "memory": steps[-1]["peak_memory_mb"] + launcher,
        "tokens": sum(step["tokens"] for step in steps),
        "mfu": sum(step["mfu"] * step["seconds"] for step in steps) / sum(step["seconds"] for step in steps),
    }


def ours_distilling(model: str, rows: list[Any], batch: int, dtype: str) -> Figures:
    """A step's cost does not depend on the teacher, so the model is its own."""
    return ours(model, rows, batch, dtype, task="distill", teacher=model)


def trl_on_turns(model: str, rows: list[Any], batch: int, dtype: str, micro_batch: int) -> Figures:
    samples = agent_traces.separate_samples(rows)
    return peers.trl_sft(model, samples, batch * len(samples) // len(rows), dtype, micro_batch)


CONTENDERS = {
    "ours": ours,
    "ours-distill": ours_distilling,
    **{f"trl-turns-{size}": partial(trl_on_turns, micro_batch=size) for size in (1, 2, 4)},
    "ours-recompute": partial(ours, recompute=True),
    "ours-stacked": partial(ours, batch_form="stacked", micro_batch_size=1),
    "ours-lora": partial(ours, lora_rank=peers.LORA_RANK),
    "trl": peers.trl_dpo,
    "trl-stock": peers.trl_dpo,
    "trl-2": partial(peers.trl_dpo, micro_batch=2),
    "trl-recompute-stock": partial(peers.trl_dpo, recompute=True),
    "trl-lora": partial(peers.trl_dpo, lora=True),
    **{
        f"trl-{experts}-{size}{'-narrow' * narrow}": partial(
            peers.trl_dpo, micro_batch=size, experts=experts, narrow=narrow
        )
        for experts in ("grouped_mm", "eager")
        for size in (1, 2, 4)
        for narrow in (False, True)  # with bf16 weights and optimizer state, where ours are fp32
    },
    **{f"trl-{size}-narrow": partial(peers.trl_dpo, micro_batch=size, narrow=True) for size in (1, 2)},
    "plain": peers.plain_dpo,
    **{f"trl-sft-{size}": partial(peers.trl_sft, micro_batch=size) for size in (1, 2, 4, 8)},
    "one-rank": partial(ours, threads=1),
    "dp2": partial(ours, threads=1, nproc=2),
    "pp2": partial(ours, threads=1, nproc=2, pp=2),
    "tp2": partial(ours, threads=1, nproc=2, tp=2),
}
# Task, rows, global batch, and contenders; ratios are against the first.
SUITES = {
    "dpo": ("dpo", 8, 4, ["ours", "trl", "plain"]),
    "memory": ("dpo", 8, 4, ["ours-recompute", "trl-recompute-stock", "trl-stock"]),
    "lora": ("dpo", 8, 4, ["ours-lora", "trl-lora"]),
    "experts": ("dpo", 16, 8, ["ours", "trl-grouped_mm-1-narrow"]),
    "hybrid": ("dpo", 16, 8, ["ours", "trl-1-narrow"]),
    "sft": ("sft", 32, 16, ["ours", "trl-sft-1", "trl-sft-2"]),
    "traces": ("sft", 2, 1, ["ours", "trl-turns-1"]),
    "distill": ("sft", 32, 16, ["ours", "ours-distill"]),
    "scaling": ("sft", 32, 32, ["one-rank", "dp2", "pp2", "tp2"]),
}
RANDOM_MODELS = {"experts": random_models.MIXTURE, "hybrid": random_models.HYBRID}


def first_rows(path: str, task: Any, model: str, count: int) -> list[Any]:
    """The first rows whose conversations fit 1,024 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def fits(row: Any) -> bool:
        sides = (
            [row["messages"]] if task == "sft" else [row["prompt"] + row[s] for s in ("chosen", "rejected")]
        )
        return all(len(tokenizer.apply_chat_template(side)["input_ids"]) <= 1024 for side in sides)

    return list(islice(filter(fits, megatron_ext.inspect(path, task=task)), count))


def write_even_model(model: str, folder: str) -> str:
    """A random model of the same size whose heads TP2 can split; SmolLM2 has three KV heads."""
    config = transformers.AutoConfig.from_pretrained(model, num_attention_heads=8, num_key_value_heads=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="bf16" if HAS_BF16 else "fp32")
    parser.add_argument("--rows", type=int, help="how many of the fitting rows to use")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="other contenders than the suite's")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    given = parser.parse_args()
    task, count, batch, names = SUITES[given.suite]

    if given.contender:
        if not given.contender.endswith("stock"):
            keep_freed_memory()
        count = given.rows or count * ROWS_FACTOR
        if given.suite == "traces":
            rows = agent_traces.traces(megatron_ext.inspect(given.data, task=task), count)
        else:
            rows = first_rows(given.data, task, given.model, count)
        hand_back(CONTENDERS[given.contender](given.model, rows, batch, given.dtype))
        return
    gpus = 2 if given.suite == "scaling" else 1
    if 0 < torch.cuda.device_count() < gpus:
        print(f"\nThe {given.suite} suite is skipped: it needs {gpus} GPUs")
        return
    with tempfile.TemporaryDirectory() as folder:
        model = write_even_model(given.model, folder) if given.suite == "scaling" else given.model
        if given.suite == "traces":
            model = agent_traces.write_model(model, folder)
        if given.suite in RANDOM_MODELS:
            model = str(random_models.write_model(RANDOM_MODELS[given.suite], Path(folder)))
        arguments = [*sys.argv[1:], "--model", model]
        results = alternate(__file__, given.only or names, given.repeats, arguments, gpus)

    if given.suite == "scaling":
        alone = next(iter(results.values()))["steps"]
        rows = ([name, f["steps"], alone / f["steps"]] for name, f in results.items())
        print_table(["Layout", "Seconds", "Speed-up"], rows)
        return

    def columns(figures: Figures) -> list[float]:
        return [figures["seconds"], figures["steps"], figures["memory"]]

    print_matmul_limit(torch.bfloat16 if given.dtype == "bf16" else torch.float32)
    base = columns(next(iter(results.values())))
    print_table(
        [
            "Contender",
            "Seconds",
            "Without reference",
            "Peak MB",
            "Ratio",
            "Without reference",
            "Memory ratio",
        ],
        (
            [name, *columns(f), *(x / y for x, y in zip(columns(f), base, strict=True))]
            for name, f in results.items()
        ),
    )


if __name__ == "__main__":
    main()
