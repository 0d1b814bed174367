"""Agent traces under Qwen3's chat template, which removes the reasoning of earlier rounds."""

from collections.abc import Iterator
from importlib.resources import files
from itertools import islice
from typing import Any

import transformers

ROUNDS = 10  # each has two assistant turns: a call, and an answer from its result


def write_model(model: str, folder: str) -> str:
    transformers.AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen3.jinja").read_text()
    tokenizer.save_pretrained(folder)
    return folder


def _round(row: Any) -> list[Any]:
    """Its texts are pieces of one row: 25 words for each reasoning, 20 for the result and 10 for the reply."""
    words = iter(row["messages"][-1]["content"].split())
    first, second, result, reply = (" ".join(islice(words, count)) for count in (25, 25, 20, 10))
    call = {"type": "function", "function": {"name": "search", "arguments": {"query": "it"}}}
    return [
        {"role": "user", "content": " ".join(row["messages"][0]["content"].split()[:15])},
        {"role": "assistant", "content": "", "reasoning_content": first, "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": reply, "reasoning_content": second},
    ]


def traces(rows: Iterator[Any], count: int) -> list[Any]:
    rounds = (_round(row) for row in rows if len(row["messages"][-1]["content"].split()) >= 80)
    return [{"messages": [turn for own in islice(rounds, ROUNDS) for turn in own]} for _ in range(count)]


def separate_samples(rows: list[Any]) -> list[Any]:
    """One for each assistant turn, which is how a trainer without trees trains each with its reasoning."""
    return [
        {"messages": row["messages"][: index + 1]}
        for row in rows
        for index, turn in enumerate(row["messages"])
        if turn["role"] == "assistant"
    ]
