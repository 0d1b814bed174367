"""Time `generate` beside Transformers' `generate` and its continuous batching, and on ten times the prompts.

    python benchmarks/sampling.py groups --data alpaca_en_demo.json

Every contender samples at temperature 1 from the whole vocabulary, and stops at the end token. They draw different
answers, so they are compared by sampled tokens in a second. Loading is left out. Ours includes parsing and writing
the answers, and the peers get our allocator setting.
"""

import argparse
import json
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from harness import HAS_BF16, Figures, alternate, hand_back, print_table
from sampling_peers import continuous_batching, static_batches

import megatron_ext
from megatron_ext.util.allocator import keep_freed_memory

SEQUENCES = 64
SUITES = {"groups": 8, "single": 1, "scaling": 1}  # the answers to each prompt


def _largest_child(finished: threading.Event, sizes: list[int]) -> None:
    while not finished.wait(0.5):
        with suppress(psutil.Error):  # a process may end meanwhile
            sizes += [child.memory_info().rss for child in psutil.Process().children(recursive=True)]


def ours(model: str, questions: list[str], answers: int, new_tokens: int, dtype: str) -> Figures:
    finished = threading.Event()
    sizes: list[int] = []
    threading.Thread(target=_largest_child, args=(finished, sizes), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MEGATRON_EXT_CACHE"] = folder
        summary = megatron_ext.generate(
            model=model,
            data=[{"messages": [{"role": "user", "content": question}]} for question in questions],
            output=Path(folder, "answers.jsonl"),
            answers=answers,
            max_new_tokens=new_tokens,
            max_sequences=SEQUENCES,
            dtype=dtype,
            nproc=1,
        )
    finished.set()
    tokens = summary["tokens"]
    return {"seconds": tokens / summary["tokens_per_second"], "tokens": tokens, "memory": max(sizes) / 2**20}


CONTENDERS: dict[str, Callable[..., Figures]] = {
    "ours": ours,
    **{f"generate-{size}": partial(static_batches, sequences=size) for size in (16, 32, 64)},
    **{
        f"continuous-{size}": partial(continuous_batching, page_size=16, max_requests_per_batch=size)
        for size in (16, 32, 64)
    },
}


def read_questions(path: Path, count: int) -> list[str]:
    rows = json.loads(path.read_text())[:count]
    return ["\n".join(filter(None, (row["instruction"], row["input"]))) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--data", type=Path, required=True, help="a JSON list of rows in Alpaca's form")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bf16" if HAS_BF16 else "fp32")
    parser.add_argument("--new-tokens", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--peers", nargs="+", default=["generate-32", "generate-64", "continuous-16"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    parser.add_argument("--prompts", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    answers = SUITES[given.suite]
    if given.contender:
        keep_freed_memory()
        questions = read_questions(given.data, given.prompts)
        hand_back(
            CONTENDERS[given.contender](given.model, questions, answers, *given.new_tokens, given.dtype)
        )
        return

    is_scaling = given.suite == "scaling"
    names = ["ours"] if is_scaling else ["ours", *given.peers]
    rows = []
    for new_tokens in given.new_tokens:
        for prompts in (SEQUENCES, 10 * SEQUENCES) if is_scaling else (SEQUENCES // answers,):
            arguments = [
                given.suite,
                f"--data={given.data}",
                f"--model={given.model}",
                f"--dtype={given.dtype}",
            ]
            arguments += [f"--prompts={prompts}", f"--new-tokens={new_tokens}"]
            found = alternate(__file__, names, given.repeats, arguments)
            speeds = {name: figures["tokens"] / figures["seconds"] for name, figures in found.items()}
            for name, figures in found.items():
                work = f"{prompts} x {answers} x {new_tokens}"
                ratio = speeds["ours"] / speeds[name]
                rows.append([work, name, figures["seconds"], speeds[name], ratio, round(figures["memory"])])
    print_table(["Prompts, answers, tokens", "Contender", "Seconds", "Tokens/s", "Ours over it", "MiB"], rows)


if __name__ == "__main__":
    main()
