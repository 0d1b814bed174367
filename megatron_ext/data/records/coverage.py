"""Finds what a row holds and its rendered text does not. Nothing here knows any particular template."""

import json
import re
from collections.abc import Iterator
from typing import Literal

from megatron_ext.data.read.json_rows import JsonObject
from megatron_ext.data.records.parts import Message, parts_of
from megatron_ext.data.records.reasoning import split_thought

Piece = Literal["reasoning", "text", "calls"]

_THINK_TAGS = re.compile("</?think>")
_WORDS = re.compile(r"[A-Za-z0-9]+|[^\W\x00-\x7f]")  # the first kind is never escaped


def _spellings(value: object) -> Iterator[str]:
    """Of the names, strings and numbers in a call's arguments. Truth values and null have several."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield str(key)
            yield from _spellings(item)
    elif isinstance(value, list):
        for item in value:
            yield from _spellings(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _after_words(shown: str, text: str) -> str | None:
    """What is left of `shown` without the words of `text`, in their order. A template may print it as JSON."""
    left = []
    position = 0
    for word in _WORDS.findall(text):
        for spelling in (word, json.dumps(word)[1:-1]):
            if (found := shown.find(spelling, position)) >= 0:
                left.append(shown[position:found])
                position = found + len(spelling)
                break
        else:
            return None
    return "".join(left) + shown[position:]


def has_words(shown: str, text: str) -> bool:
    return _after_words(shown, text) is not None


def _take_texts(shown: str, answer: Message, lost: set[Piece]) -> str:
    """Removes what it finds, so that one piece cannot stand in for another that says the same."""
    thought, reply = split_thought(answer["content"])
    texts: list[tuple[Piece, str]] = [("text", reply), ("reasoning", thought)]
    texts.append(("reasoning", answer.get("reasoning_content", "")))
    # The longest first: a short one may lie inside a long one.
    for kind, text in sorted(texts, key=lambda entry: -len(entry[1])):
        for piece in _THINK_TAGS.split(text):
            piece = "".join(piece.split())
            lost |= set() if piece in shown else {kind}
            shown = shown.replace(piece, "", 1)
    return shown


def _take_calls(shown: str, calls: list[JsonObject]) -> str | None:
    """What is left of `shown` without the calls, or None if it lacks a part of one."""
    for call in calls:
        texts = [call["function"]["name"], *_spellings(call["function"]["arguments"])]
        for text in sorted(texts, key=len)[::-1]:
            whole = "".join(text.split())
            left = shown.replace(whole, "", 1) if whole in shown else _after_words(shown, text)
            if left is None:
                return None
            shown = left
    return shown


def lost_pieces(answer: Message, shown: str) -> set[Piece]:
    """`shown` is the text that is trained for this answer. White space may differ."""
    is_plain = "tool_calls" not in answer and "reasoning_content" not in answer
    if is_plain and answer["content"].strip() in shown:
        return set()
    lost: set[Piece] = set()
    shown = "".join(_THINK_TAGS.sub("", shown).split())
    calls = answer.get("tool_calls", [])
    left = _take_texts(shown, answer, lost)
    if _take_calls(left, calls) is not None:
        return lost
    # If the calls' names are there, the text that was found may really be one of their arguments.
    named = all(has_words(left, call["function"]["name"]) for call in calls)
    if not named or (rest := _take_calls(shown, calls)) is None:
        return lost | {"calls"}
    _take_texts(rest, answer, lost)
    return lost


def lost_context(messages: list[Message], text: str) -> str | None:
    """The role of the first turn, other than an answer, whose text the render lacks."""
    position = 0
    for message in (message for message in messages if message["role"] != "assistant"):
        for own in (part.get("text", "") for part in parts_of(message)):
            if (found := text.find(own.strip(), position)) >= 0:
                position = found
            elif message["role"] == "tool" and has_words(text[position:], own):
                continue
            elif "".join(own.split()) not in "".join(text.split()):  # a template may move a system turn
                return message["role"]
    return None
