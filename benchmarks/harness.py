"""Runs contenders in fresh processes, in turn, and reports medians."""

import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import torch

Figures = dict[str, float]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROWS_FACTOR = 16 if DEVICE.type == "cuda" else 1  # or a GPU would spend most of a run loading its kernels
# Whether bf16 is the fastest precision here, for us and the peers alike.
HAS_BF16 = DEVICE.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def synchronize() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def peak_mb() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def process_mb(field: str) -> float:
    """A line of /proc/self/status, such as VmRSS."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 2**10


def print_matmul_limit(dtype: torch.dtype) -> None:
    """The best rate of torch's matmul on large square matrices, which bounds every contender."""
    size, seconds = 8192 if DEVICE.type == "cuda" else 2048, []
    matrix = torch.randn(size, size, device=DEVICE).to(dtype)
    result = torch.empty_like(matrix)
    for _ in range(30):
        began = time.perf_counter()
        torch.mm(matrix, matrix, out=result)
        synchronize()
        seconds.append(time.perf_counter() - began)
    print(f"\nMatmuls reach {2 * size**3 / min(seconds) / 1e9:,.0f} GFLOP/s at best")


def hand_back(figures: Figures) -> None:
    print("\n" + json.dumps(figures))


def alternate(
    script: str,
    names: Sequence[str],
    repeats: int,
    arguments: Sequence[str],
    gpus: int = 1,
    may_fail: Collection[str] = (),
) -> dict[str, Figures]:
    """Runs `script --contender NAME ARGUMENTS` for each name, `repeats` times over.

    A contender in `may_fail`, such as a peer's setting that may not fit in memory, is then left out.
    """
    environment = dict(os.environ)
    if DEVICE.type == "cuda":  # shown several GPUs, Transformers picks DataParallel, which TRL refuses
        visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:gpus])
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    for name in list(names) * repeats:
        command = [sys.executable, script, "--contender", name, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode and name in may_fail:
            print(f"{name} is left out:\n{done.stderr[-600:]}", file=sys.stderr, flush=True)
            continue
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
        figures = json.loads(done.stdout.splitlines()[-1])
        if "reference" in figures:  # per run, since the medians of the parts do not add up
            figures["seconds"] = figures["reference"] + figures["steps"]
        runs[name].append(figures)
        print(name, {key: round(value, 4) for key, value in figures.items()}, file=sys.stderr, flush=True)
    return {
        name: {key: statistics.median(run[key] for run in found) for key in found[0]}
        for name, found in runs.items()
        if found
    }


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    hardware = (
        torch.cuda.get_device_name()
        if DEVICE.type == "cuda"
        else f"{os.cpu_count()} {platform.machine()} cores"
    )
    print(f"\n{hardware}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print(
            "| " + " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |"
        )
