"""Records a half-finished run of a later version. Use it as `record.py`, in a copy of `formats/`.

Each folder of `later/` is named after the commit that wrote it, and is never written again.
"""

import shutil
import sys
from pathlib import Path

from megatron_ext import train
from tests.pinned import record, record_formats

JOB = "trees"  # it validates and keeps its best step, which the later formats record in other ways


def main(kept):
    output = train(
        **record_formats.keywords(JOB, Path(".")), output="run", save_every=3, keep_checkpoints="all"
    )
    for checkpoint in (output / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("iter_")) != record.STOPPED_AFTER:
            shutil.rmtree(checkpoint)
    (output / "train.log").unlink()
    record.keep_first_half(output, kept)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
