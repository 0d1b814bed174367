"""Compare an answer's tool calls with those that its row expects, as names and values."""

import json
from typing import NamedTuple

from megatron_ext.data.prompts.rows import PromptRow
from megatron_ext.data.records.parts import text_of
from megatron_ext.data.records.tool_calls import UntypedText, calls_of, split_call_text
from megatron_ext.data.report import InvalidRow
from megatron_ext.generation.rewards.replies import reply_in, unfenced
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

_TAG = "<tool_call>"


class Expected(NamedTuple):
    calls: list[JsonObject]
    may_be_text: bool  # whether an answer may write its calls in its content, as the row does


def _calls_in(value: object) -> list[JsonObject] | None:
    """Return the calls in a text or a JSON value, or None if it is something else."""
    try:
        if not isinstance(value, str):
            return calls_of(value)
        text = unfenced(reply_in(value))
        return split_call_text(text[max(0, text.find(_TAG)) :])[1]
    except (InvalidRow, RecursionError):
        return None


def expected_calls(row: PromptRow) -> Expected:
    """Return the calls in a row's `solution` column, or else those of its last answer, which may have none."""
    solution = row.columns.get("solution")
    reference = row.reference
    if solution is not None and not (reference and solution == text_of(reference)):
        calls = _calls_in(solution)
        if calls is not None:
            return Expected(calls, may_be_text=True)
        if not reference:
            raise InputError(
                f"its solution {quote(solution)} is no tool call",
                'give {"name": ..., "arguments": {...}}, a list of those, or [] if no call is right',
            )
    if not reference:
        raise InputError(
            "it has no solution", "end it with the right assistant turn, or add a `solution` column"
        )
    if reference.get("tool_calls"):
        return Expected(calls_of(reference["tool_calls"]), may_be_text=False)
    calls = _calls_in(text_of(reference)) or []
    return Expected(calls, may_be_text=bool(calls))


def _is_equal(first: object, second: object) -> bool:
    """Return whether two JSON values are equal. 1 equals 1.0, and neither equals true or "1"."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_equal(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    for text, value in ((first, second), (second, first)):
        if isinstance(text, UntypedText) and not isinstance(value, str):  # XML has no types
            try:
                return _is_equal(json.loads(text), value)
            except (ValueError, RecursionError):
                return text == str(value)
    return first == second and isinstance(first, bool) == isinstance(second, bool)


def has_calls(message: JsonObject, expected: Expected) -> bool:
    """Return whether a turn makes exactly the expected calls, in any order."""
    content = text_of(message)
    calls = _calls_in(message.get("tool_calls") or [])
    if calls == [] and expected.may_be_text and (expected.calls or _TAG in content):
        calls = _calls_in(content)
    elif _TAG in reply_in(content):  # a call that could not be parsed
        return False
    if calls is None or len(calls) != len(expected.calls):
        return False
    missing = [call["function"] for call in expected.calls]
    for call in calls:
        places = [place for place, function in enumerate(missing) if _is_equal(call["function"], function)]
        if not places:
            return False
        del missing[places[0]]
    return True
