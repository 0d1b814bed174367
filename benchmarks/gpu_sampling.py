"""A random Qwen2.5-7B, built from its config, writes 256 answers at once on one GPU, beside Transformers.

    python benchmarks/gpu_sampling.py [--answers 8]

Everything is in bf16, at temperature 1. Prompts have about 256 tokens, and answers 256. Each contender first answers
briefly, which compiles its kernels. The time is that of a second, whole call, with its prompts and any CUDA graphs'
capture. `--tiny` rehearses it on a CPU.
"""

import argparse
import gc
import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import sampling_peers
import torch
from gpu import SUITES, WORDS, write_model
from harness import DEVICE, Figures, alternate, hand_back, print_table

from megatron_ext.data.prompts.listed import PromptMaker
from megatron_ext.demonstration.tiny import chatml_tokenizer
from megatron_ext.job.datasets import target_model
from megatron_ext.job.job import Job, prepare_job
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.hardware import GRAPHS
from megatron_ext.parallel.launch.ranks import Rank, run_ranks
from megatron_ext.util.files import read_json, write_json

SEQUENCES, PROMPT_WORDS, NEW_TOKENS = 256, 256, 256
TINY_SIZES = 16, 12, 8
BRIEF = 4  # new tokens in the call that warms up
PEERS = ("generate", "continuous-batching")


def sampling_rank(job: Job, questions: list[str], options: SamplingOptions, path: Path, rank: Rank) -> None:
    from megatron_ext.engine.building import load_scorer
    from megatron_ext.generation.sampler import Sampler
    from megatron_ext.parallel.groups import joined_groups
    from megatron_ext.training.kernel_choice import select_kernels

    maker = PromptMaker(job.options, target_model(job.options, job.policy))
    prompts = maker.prompts(questions)
    with joined_groups(rank, job.layout, job.hardware, {}) as groups:
        select_kernels(job, groups)
        scorer = load_scorer(job, job.policy, groups)
        for new_tokens in (BRIEF, options.max_new_tokens):
            sampler = Sampler(scorer, options.changed(max_new_tokens=new_tokens), 0, maker.stop_ids)
            began = time.perf_counter()
            answered = list(sampler.sample(prompts, range(len(prompts))))
            seconds = time.perf_counter() - began
        figures = {
            "seconds": seconds,
            "tokens": sum(len(answer.token_ids) for _, answers in answered for answer in answers),
            "memory": job.hardware.peak_bytes(groups.device) / 2**20,
            "replays": sampler.graph_record.replays,
        }
        write_json(path, figures)


def ours(folder: Path, questions: list[str], answers: int, new_tokens: int) -> Figures:
    rows = folder / "row.jsonl"  # a job needs data, though the sampler reads none of it
    rows.write_text('{"instruction": "river", "output": "stone"}\n')
    settings = {"task": "sft", "model": folder / "model", "data": rows, "global_batch_size": 1}
    options = JobOptions.parse(settings | {"dtype": "bf16", "nproc": 1})
    sampling = SamplingOptions(
        answers=answers, max_new_tokens=new_tokens, max_sequences=answers * len(questions)
    )
    path = folder / "figures.json"
    os.environ["MEGATRON_EXT_CACHE"] = str(folder / "cache")
    run_ranks(
        "gpu_sampling:sampling_rank", lambda: (1, (prepare_job(options), questions, sampling, path)), 600
    )
    return read_json(path)


def contend(name: str, folder: Path, answers: int, tiny: bool) -> Figures:
    sequences, words, new_tokens = TINY_SIZES if tiny else (SEQUENCES, PROMPT_WORDS, NEW_TOKENS)
    draw = random.Random(0)
    lengths = [draw.randint(words // 2, words * 3 // 2) for _ in range(sequences // answers)]
    questions = ["".join(f" {word}" for word in draw.choices(WORDS, k=length)) for length in lengths]
    if name not in PEERS:
        os.environ[GRAPHS] = "on" if name == "ours" else "off"
        return ours(folder, questions, answers, new_tokens)
    peer = partial(sampling_peers.static_batches, sequences=sequences)
    if name == "continuous-batching":
        peer = partial(
            sampling_peers.continuous_batching, page_size=256
        )  # the least that flash attention takes
    peer(str(folder / "model"), questions, answers, BRIEF, "bf16")
    gc.collect()
    return peer(str(folder / "model"), questions, answers, new_tokens, "bf16")


def report(results: dict[str, Figures]) -> None:
    rates = {name: figures["tokens"] / figures["seconds"] for name, figures in results.items()}
    print_table(
        ["Contender", "Tokens/s", "Tokens", "Seconds", "Peak MB", "Ours is this many times as fast"],
        (
            [name, rates[name], int(f["tokens"]), f["seconds"], f["memory"], rates["ours"] / rates[name]]
            for name, f in results.items()
        ),
    )
    replays = int(results["ours"]["replays"])
    print(f"\nOurs: {rates['ours']:,.0f} tokens/s, with {replays} steps replayed as CUDA graphs")
    if DEVICE.type == "cuda" and not replays:
        sys.exit("no step was replayed; `megatron-ext check` says why")
    if not results.keys() & PEERS:
        sys.exit("no peer ran, so there is no ratio")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--answers", type=int, choices=[1, 2, 4, 8, 16], default=1, help="to each prompt")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.tiny and DEVICE.type != "cuda":
        parser.error("torch finds no GPU; --tiny rehearses without one")
    if given.contender:
        hand_back(contend(given.contender, given.folder, given.answers, given.tiny))
        return
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = chatml_tokenizer(["".join(f" {word}" for word in WORDS)] * 4, 400)
        write_model(SUITES["lora-7b"], tokenizer, Path(folder, "model"), given.tiny)
        gc.collect()
        torch.cuda.empty_cache()
        arguments = [*sys.argv[1:], "--folder", folder]
        report(alternate(__file__, ["ours", *PEERS, "ours-eager"], given.repeats, arguments, may_fail=PEERS))


if __name__ == "__main__":
    main()
