"""Times `preprocess` beside the tokenizer's bare batch encoding, and at ten times the rows.

    python benchmarks/preprocess.py alpaca_en_demo.json

The file's rows are repeated to the sizes needed.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import psutil

import megatron_ext
from megatron_ext.data.tokenize.tokenizer import load_tokenizer
from megatron_ext.util.hub import model_folder
from megatron_ext.util.machine import core_count


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def tree_memory(root: psutil.Process) -> int:
    """What the processes hold that this one does not, so that shared libraries cannot hide growth."""
    try:
        return sum(process.memory_full_info().uss for process in [root, *root.children(recursive=True)])
    except psutil.Error:  # a worker has just finished
        return 0


def measure(work: Callable[[], int]) -> dict[str, float]:
    """Runs `work`, which returns its tokens, in a fresh fork that already has the imports."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def timed() -> None:
        start = time.perf_counter()
        cpu = cpu_seconds()
        tokens = work()
        sender.send({"tokens": tokens, "seconds": time.perf_counter() - start, "cpu": cpu_seconds() - cpu})

    child = multiprocessing.get_context("fork").Process(target=timed)
    child.start()
    sender.close()
    process = psutil.Process(child.pid)
    peak = 0
    start = time.perf_counter()
    while not receiver.poll(0.2 + (time.perf_counter() - start) / 8):  # looking takes CPU time from the work
        peak = max(peak, tree_memory(process))
    result = receiver.recv()
    child.join()
    return result | {"memory": peak, "rate": result["tokens"] / result["seconds"]}


def show(name: str, result: dict[str, float]) -> None:
    print(
        f"{name:<44}{result['seconds']:7.1f} s {result['rate'] / 1e3:7.0f}k tokens/s "
        f"{result['tokens'] / result['cpu'] / 1e3:6.0f}k per CPU second {result['memory'] / 2**20:6.0f} MiB",
        flush=True,
    )


def bare_encoding(encode: Callable, texts: list[str], batch: int) -> int:
    batches = (texts[start : start + batch] for start in range(0, len(texts), batch))
    return sum(sum(map(len, encode(part, add_special_tokens=False))) for part in batches)


def write_rows(path: Path, rows: list[str], count: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        start, between, end = ("", "\n", "\n") if path.suffix == ".jsonl" else ("[", ",", "]")
        for number, row in enumerate(islice(cycle(rows), count)):
            file.write((between if number else start) + row)
        file.write(end)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a JSON array of SFT rows")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100_000, help="the larger size")
    arguments = parser.parse_args()

    folder = model_folder(arguments.tokenizer, weights=False)
    tokenizer = load_tokenizer(folder)
    rows = [json.dumps(row, ensure_ascii=False) for row in json.loads(arguments.data.read_bytes())]
    rendered = [
        tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), tokenize=False)
        for record in megatron_ext.inspect(arguments.data, task="sft", workers=1)
    ]
    texts = list(islice(cycle(rendered), arguments.rows // 4))
    print(f"{core_count()} cores. Times leave out imports; ours include loading the tokenizer.")
    peers = []
    for method, batch in [
        ("encode_batch", 1024),
        *(("encode_batch_fast", size) for size in (128, 1024, 8192)),
    ]:
        peers.append(
            measure(partial(bare_encoding, getattr(tokenizer.backend_tokenizer, method), texts, batch))
        )
        show(f"bare {method}, batches of {batch}", peers[-1])

    def run(name: str, count: int) -> dict[str, float]:
        def preprocess() -> int:
            return megatron_ext.preprocess(path, task="sft", tokenizer=folder, output=f"{path}.out")["tokens"]

        with tempfile.TemporaryDirectory() as scratch:
            write_rows(path := Path(scratch, name), rows, count)
            result = measure(preprocess)
        show(f"{name}, {count:,} rows", result)
        return result

    for name in ("rows.jsonl", "array.json"):
        small = run(name, arguments.rows // 10)
        large = run(name, arguments.rows)
        print(f"  rate: {large['rate'] / max(peer['rate'] for peer in peers):.0%} of the best bare rate")
        for key in ("seconds", "memory"):
            print(f"  {key} at ten times the rows: {large[key] / small[key]:.2f}x")


if __name__ == "__main__":
    main()
