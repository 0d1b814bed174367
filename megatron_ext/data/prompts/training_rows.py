"""Write a prompt and chosen answers as the rows that `train` reads."""

from megatron_ext.data.prompts.rows import Answered, PromptRow
from megatron_ext.data.records.parts import Message
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject


def _turns(row: PromptRow) -> list[Message]:
    if isinstance(row.prompt, str):
        raise InputError(
            f"{row.place} is plain text or tokens, which cannot be written as a conversation",
            "give data files of prompts or conversations",
        )
    return row.prompt


def _context(row: PromptRow) -> JsonObject:
    """Return the columns besides the turns that decide a prompt's tokens."""
    return {"tools": row.tools, **row.settings} if row.tools else row.settings


def sft_row(answered: Answered, best: int) -> JsonObject:
    """Return a conversation that trains the answer at index `best`, and none of the answers in its prompt."""
    turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in _turns(answered.row)]
    return {"messages": [*turns, answered.messages[best]], **_context(answered.row)}


def pair_row(answered: Answered, chosen: int, rejected: int) -> JsonObject:
    """Return a preference pair of the answers at two indices."""
    sides = {"chosen": [answered.messages[chosen]], "rejected": [answered.messages[rejected]]}
    return {"prompt": _turns(answered.row), **sides, **_context(answered.row)}
