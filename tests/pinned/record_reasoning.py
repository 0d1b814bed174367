"""Records a half-finished run whose template rewrites earlier turns. Use it as `record.py`, beside its `model`.

`curves/reasoning` is from 15be28d, and is never written again.
"""

import json
import shutil
from pathlib import Path

from tests import tiny
from tests.pinned import record


def keywords(folder):
    inputs = {
        "model": folder / "model",
        "data": folder / "reasoning.jsonl",
        "chat_template": folder / "reasoning.jinja",
    }
    return record.COMMON | inputs | {"task": "sft", "lora_rank": 2}


if __name__ == "__main__":
    from megatron_ext import train

    tiny.write_rows(Path("reasoning.jsonl"), tiny.reasoning_rows(6, (2, 3)))
    shutil.copy(tiny.REWRITING, "reasoning.jinja")
    output = train(**keywords(Path(".")), output="run", save_every=record.STOPPED_AFTER)
    Path("reasoning.json").write_text(json.dumps(record.outcome(output)) + "\n")
    record.keep_first_half(output, Path("reasoning"))
    shutil.rmtree(output)
