"""Qwen2.5 and Qwen3.5 on one GPU beside TRL at its best, offline: the models are random, and built from their configs.

    python benchmarks/gpu.py lora-7b

Everything is in bf16. TRL keeps its weights and optimizer state in bf16 too, which is faster than our fp32 masters.
It has Liger's kernels, a precomputed reference, no recomputation, and padding-free batches or ones grouped by
length. Several of its settings are tried, and ratios are against the fastest that runs.

Everyone trains two epochs, and rates are of the second, since kernels are compiled in the first.
Our run's peak memory is compared with what `plan --trace` says of the same job, and the script fails if they differ.
`--tiny` rehearses a suite on a CPU.
"""

import argparse
import gc
import json
import math
import os
import random
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import peers
import torch
import transformers
from harness import DEVICE, Figures, alternate, hand_back, print_table

import megatron_ext
from megatron_ext.demonstration.tiny import chatml_tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"
WORDS = ["river", "stone", "lamp", "north", "seven", "quiet", "basket", "copper", "window", "garden"]
# How far the traced peak may be from the real one. The trace does not see cuBLAS's and cuDNN's workspaces.
PEAK_SHARE, PEAK_GB = 0.05, 0.25
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Suite:
    size: str
    task: str
    lora: bool
    batch: int
    steps: int  # in an epoch
    words: tuple[int, ...]  # the mean of the prompt and of each answer; a word is a token
    spread: float  # of the lengths' logarithms
    peers: dict[str, dict[str, Any]]
    family: str = "qwen2_5"  # its folder of examples
    target_rate: int | None = None  # in tokens/s on an H100
    target_ratio: float | None = None  # to the best peer


def _micro_batches(*sizes: int, padding_free: bool = False) -> dict[str, dict[str, Any]]:
    form = "padding-free" if padding_free else "padded"
    return {f"trl-{form}-{size}": {"micro_batch": size, "padding_free": padding_free} for size in sizes}


PAIR_WORDS = (177, 262, 277)  # as in LLaMA-Factory's dpo_en_demo.json. TRL 1.20's DPO is never padding-free
SUITES = {
    "lora-7b": Suite("7B", "sft", True, 8, 3, (32, 4064), 0.0, _micro_batches(1, 2), target_rate=18_000),
    "dpo-0.5b": Suite(
        "0.5B", "dpo", False, 64, 6, PAIR_WORDS, 0.6, _micro_batches(4, 8, 16), target_ratio=2.0
    ),
    "sft-1.5b": Suite(
        "1.5B",
        "sft",
        False,
        32,
        4,
        (64, 1984),
        0.4,
        _micro_batches(4) | _micro_batches(4, 8, padding_free=True),
    ),
    "dpo-7b": Suite("7B", "dpo", True, 32, 3, PAIR_WORDS, 0.6, _micro_batches(1, 2), target_ratio=2.0),
    # Both sides take flash-linear-attention if it is installed.
    "dpo-hybrid": Suite("0.8B", "dpo", False, 64, 4, PAIR_WORDS, 0.6, _micro_batches(4, 8), "qwen3_5"),
}


def write_model(suite: Suite, tokenizer: Any, folder: Path, tiny: bool) -> None:
    config = json.loads((EXAMPLES / suite.family / "configs" / suite.size / "config.json").read_text())
    if decoder := config.get("text_config"):  # without the tower
        config = decoder | {
            "model_type": f"{config['model_type']}_text",
            "tie_word_embeddings": config["tie_word_embeddings"],
        }
    config |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    if tiny:
        config |= TINY | {"num_hidden_layers": 2, "vocab_size": 512}
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_rows(suite: Suite, tokenizer: Any, path: Path) -> None:
    draw = random.Random(0)

    def turn(role: str, words: int) -> list[dict[str, str]]:
        return [
            {"role": role, "content": "".join(f" {word}" for word in draw.choices(WORDS, k=max(1, words)))}
        ]

    def length(mean: int) -> int:
        return min(3 * mean, round(draw.lognormvariate(math.log(mean) - suite.spread**2 / 2, suite.spread)))

    bare = turn("user", 1) + turn("assistant", 1)
    # The template's closing line break is not trained.
    template = len(tokenizer.apply_chat_template(bare)["input_ids"]) - 3
    with path.open("w") as file:
        for _ in range(suite.batch * suite.steps):
            prompt = turn("user", length(suite.words[0]) - template)
            answers = [turn("assistant", length(mean)) for mean in suite.words[1:]]
            if suite.task == "sft":
                row = {"messages": prompt + answers[0]}
            else:
                row = {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}
            print(json.dumps(row), file=file)


def our_options(suite: Suite, folder: Path) -> dict[str, Any]:
    options = {
        "task": suite.task,
        "model": folder / "model",
        "data": folder / "rows.jsonl",
        "global_batch_size": suite.batch,
        "dtype": "bf16",
        "lr": peers.ADAMW["lr"],
        "epochs": 2,
        "save_every": 0,
        "nproc": 1,
    }
    if suite.lora:
        options |= {"lora_rank": peers.LORA_RANK, "merge_lora": False}
    return options


def planned(suite: Suite, folder: Path) -> Figures:
    options = our_options(suite, folder) | {"recompute": False, "offload_optimizer": False}
    layout = megatron_ext.plan(**options, trace=True).as_json()["recommended"]
    return {key: layout[key] for key in ("traced_peak_gb", "peak_gb", "step_seconds")}


def ours(suite: Suite, folder: Path) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MEGATRON_EXT_CACHE"] = scratch  # so that the reference is always scored
        output = megatron_ext.train(**our_options(suite, folder), output=Path(scratch, "run"))
        steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    warm = steps[suite.steps :]
    return {
        "step": statistics.mean(step["seconds"] for step in warm),
        "scoring": steps[0].get("reference_seconds", 0.0),
        "memory": steps[-1]["peak_memory_mb"],
        "tokens": statistics.mean(step["tokens"] for step in warm),
        "mfu": statistics.mean(step["mfu"] for step in warm),
    }


def _attention(padding_free: bool) -> str:
    """The fastest that Transformers has here without a download."""
    if DEVICE.type == "cuda" and find_spec("flash_attn_interface"):
        return "flash_attention_3"
    if DEVICE.type == "cuda" and find_spec("flash_attn"):
        return "flash_attention_2"
    return "flex_attention" if padding_free and DEVICE.type == "cuda" else "sdpa"


def trl(suite: Suite, folder: Path, micro_batch: int, padding_free: bool) -> Figures:
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    tuning = peers.Tuning(_attention(padding_free), liger=DEVICE.type == "cuda", padding_free=padding_free)
    trainer = peers.trl_sft if suite.task == "sft" else peers.trl_dpo
    micro_batch = min(micro_batch, suite.batch)
    found = trainer(str(folder / "model"), rows, suite.batch, "bf16", micro_batch, suite.lora, tuning=tuning)
    return {"step": found["warm step"], "scoring": found["reference"], "memory": found["memory"]}


def _against(figure: float, target: float | None) -> str:
    if target is None or DEVICE.type != "cuda":
        return ""
    return f", which {'meets' if figure >= target else 'MISSES'} the target of {target:,} on an H100"


def report_peaks(own: Figures, plan: Figures) -> bool:
    """Print our run beside its plan, and return whether the trace had the real peak."""
    real = own["memory"] * 2**20 / 1e9
    print_table(
        ["", "Run", "Trace", "Estimate"],
        [
            ["Peak GB", real, plan["traced_peak_gb"], plan["peak_gb"]],
            ["Seconds a step", own["step"], "", plan["step_seconds"]],
        ],
    )
    if DEVICE.type != "cuda":  # a CPU run's peak is that of its whole process
        return True
    return abs(real - plan["traced_peak_gb"]) <= max(PEAK_SHARE * real, PEAK_GB)


def report(suite: Suite, results: dict[str, Figures]) -> None:
    """Tokens are counted as ours are for every contender: a pair's prompt once, and no padding."""
    own = results["ours"]

    def whole(figures: Figures) -> float:
        return figures["scoring"] + suite.steps * figures["step"]

    print_table(
        [
            "Contender",
            "Tokens/s",
            "Seconds a step",
            "Reference pass",
            "Peak MB",
            "Ratio",
            "With the reference",
        ],
        (
            [
                name,
                own["tokens"] / f["step"],
                f["step"],
                f["scoring"],
                f["memory"],
                f["step"] / own["step"],
                whole(f) / whole(own),
            ]
            for name, f in results.items()
        ),
    )
    rate = own["tokens"] / own["step"]
    print(f"\nOurs: {rate:,.0f} tokens/s{_against(rate, suite.target_rate)}")
    print(f"Our FLOP utilisation: {own['mfu']:.1%}")
    if len(results) == 1:
        return
    best = min((name for name in results if name != "ours"), key=lambda name: whole(results[name]))
    ratio = whole(results[best]) / whole(own)
    print(f"Against the best peer, {best}: {ratio:.2f} times as fast{_against(ratio, suite.target_ratio)}")


def compare(suite: Suite, arguments: list[str], repeats: int) -> None:
    plan = alternate(__file__, ["plan"], 1, arguments, may_fail=["plan"]).get("plan")
    results = alternate(__file__, ["ours", *suite.peers], repeats, arguments, may_fail=suite.peers)
    report(suite, results)
    if plan is None:
        sys.exit("`plan --trace` failed")
    if not report_peaks(results["ours"], plan):
        sys.exit(f"the traced peak is more than {PEAK_SHARE:.0%} from the real one")
    if len(results) == 1:
        sys.exit("no peer ran, so there is no ratio")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    suite = SUITES[given.suite]
    if given.tiny:
        suite = replace(suite, batch=4, steps=2, words=tuple(16 + n // 64 for n in suite.words))
    elif DEVICE.type != "cuda":
        parser.error("torch finds no GPU; --tiny rehearses without one")

    if given.contender == "ours":
        hand_back(ours(suite, given.folder))
    elif given.contender == "plan":
        hand_back(planned(suite, given.folder))
    elif given.contender:
        hand_back(trl(suite, given.folder, **suite.peers[given.contender]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = chatml_tokenizer(["".join(f" {word}" for word in WORDS)] * 4, 400)
            write_model(suite, tokenizer, Path(folder, "model"), given.tiny)
            write_rows(suite, tokenizer, Path(folder, "rows.jsonl"))
            gc.collect()
            torch.cuda.empty_cache()
            arguments = [*sys.argv[1:], "--folder", folder]
            compare(suite, arguments, given.repeats)


if __name__ == "__main__":
    main()
