"""Times the index builders on 50 million samples, beside megatron-core's where it does the same job.

python benchmarks/indices.py
"""

import argparse
import filecmp
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from megatron_ext.data import _indices
from megatron_ext.data.batch.sampling import epoch_order, hold_out, plan_microbatches
from megatron_ext.data.shards.indexed import map_bytes

SHARES = np.array([0.5, 0.25, 0.15, 0.1])
WRITE_CHUNK = 1 << 16


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def show(job: str, ours: Callable[[], object], theirs: Callable[[], object] | None = None) -> None:
    line = f"{job:<52}{(own := seconds(ours)):7.2f} s"
    if theirs:
        line += f"   megatron-core {(peer := seconds(theirs)):6.2f} s, {peer / own:.1f}x as long"
    print(line, flush=True)


def write_index(path: Path, lengths: np.ndarray) -> None:
    writer = _indices.IndexWriter(str(path), 4)
    for start in range(0, len(lengths), WRITE_CHUNK):
        chunk = lengths[start : start + WRITE_CHUNK]
        writer.append(chunk, np.ones(len(chunk), np.int8), np.ones(len(chunk), np.int32))
    writer.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=50_000_000)
    count = parser.parse_args().samples
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets import helpers
        from megatron.core.datasets.gpt_dataset import _build_shuffle_index
        from megatron.core.datasets.indexed_dataset import _IndexWriter

    lengths = np.random.default_rng(0).integers(20, 2000, count, np.int32)
    few = lengths[: count // 5]  # megatron-core's writer holds a Python integer per sequence

    def their_index(path: Path) -> None:
        with _IndexWriter(str(path), np.int32) as writer:
            writer.write(few, np.ones(len(few), np.int8), np.arange(len(few) + 1))

    def their_blend() -> None:
        sources, draws = np.zeros(count, np.int16), np.zeros(count, np.int64)
        helpers.build_blending_indices(sources, draws, SHARES, len(SHARES), count, False)

    print(f"{count:,} samples")
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "ours.idx"), Path(scratch, "theirs.idx")
        show(f"write an .idx of {len(few):,}", lambda: write_index(ours, few), lambda: their_index(theirs))
        assert filecmp.cmp(ours, theirs, shallow=False), "the two writers disagree"
        show("write an .idx of all", lambda: write_index(ours, lengths))
        show("check every entry", lambda: _indices.check_index(map_bytes(ours)))
        show("apply a length limit", lambda: _indices.measure(map_bytes(ours), 1024))
    show(
        "shuffle",
        lambda: epoch_order(count, 0, 0),
        lambda: _build_shuffle_index(count, count, np.random.RandomState(0)),
    )
    show(
        f"blend {len(SHARES)} sources",
        lambda: _indices.blend((SHARES * count).astype(int).tolist()),
        their_blend,
    )
    show("hold out 1%", lambda: hold_out(count, count // 100, 0))
    batches = lengths[: 1024 * min(100, count // 1024)].astype(np.int64).reshape(-1, 1024)
    show(
        f"pack {len(batches)} batches of 1,024 for 8 replicas",
        lambda: [plan_microbatches(batch, 8, 8192) for batch in batches],
    )


if __name__ == "__main__":
    main()
