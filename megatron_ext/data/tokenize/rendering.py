"""Renders a conversation, and holds the template to it: each answer is in the text, or the user is told.

Nothing here knows any particular template.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from megatron_ext.data.records.parts import Message, is_trained, parts_of
from megatron_ext.data.records.reasoning import END_THINK, split_thought, thought_in, with_reasoning_inline
from megatron_ext.data.report import InvalidRow, Note
from megatron_ext.data.tokenize.chat import Chat, ChatEncoder, Tools
from megatron_ext.util.files import JsonObject

Piece = Literal["reasoning", "text", "calls"]

_THINK_TAGS = re.compile("</?think>")
_WORDS = re.compile(r"[A-Za-z0-9]+|[^\W\x00-\x7f]")  # the first kind is never escaped
_INLINED = (
    "the chat template has no place for reasoning, so it is trained as a <think> block before the reply"
)
_SHIELDED = "the chat template would delete the last answer's reasoning; it is put back, and trained"
_LOSSES: dict[Piece, str] = {
    "reasoning": "the chat template leaves out the reasoning of answers before the last, so only their replies are "
    "trained; to train it, give each answer a row that ends with it",
    "text": "the chat template changes or leaves out some of an answer's text, such as text beside a tool call",
    "calls": "the chat template omits tool calls, so those turns are untrained; try --chat-template chatml",
}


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


def _has_words(shown: str, text: str) -> bool:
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


def _lost_pieces(answer: Message, shown: str) -> set[Piece]:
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
    named = all(_has_words(left, call["function"]["name"]) for call in calls)
    if not named or (rest := _take_calls(shown, calls)) is None:
        return lost | {"calls"}
    _take_texts(rest, answer, lost)
    return lost


def _lost_context(messages: list[Message], text: str) -> str | None:
    """The role of the first turn, other than an answer, whose text the render lacks."""
    position = 0
    for message in (message for message in messages if message["role"] != "assistant"):
        for own in (part.get("text", "") for part in parts_of(message)):
            if (found := text.find(own.strip(), position)) >= 0:
                position = found
            elif message["role"] == "tool" and _has_words(text[position:], own):
                continue
            elif "".join(own.split()) not in "".join(text.split()):  # a template may move a system turn
                return message["role"]
    return None


def _respellings(answer: Message) -> Iterator[tuple[Message, bool, str | None]]:
    """Other ways to hand a template the same answer: the turn, whether to shield it, and what to tell the user."""
    yield answer, False, None
    thought, reply = split_thought(answer["content"])
    if "reasoning_content" in answer and thought:
        return  # two places hold reasoning, and a template reads one
    reasoning = answer.get("reasoning_content") or thought_in(answer["content"])
    apart = {key: value for key, value in answer.items() if key != "reasoning_content"}
    apart["content"] = reply.lstrip("\n") if thought else reply
    for key in ("reasoning_content", "thinking", "reasoning"):
        yield apart | {key: reasoning}, False, None
    inline = with_reasoning_inline(apart | {"reasoning_content": reasoning})
    yield inline, False, _INLINED
    yield inline, True, _SHIELDED


def _keeping_reasoning(chats: ChatEncoder, messages: list[Message], tools: Tools, note: Note) -> Chat:
    """A render that ends with the last answer, since a template takes any answer before a user's turn for history."""
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    answer = messages[last]
    for turn, shield, remark in _respellings(answer):
        with suppress(InvalidRow):
            chat = chats.render([*messages[:last], turn], tools, shield=shield)
            start, end = chat.spans[-1]
            template = chats.template
            with_header = chat.text[max(0, start - len(template.header + template.filler)) : end]
            # A template may have closed a think block of its own before ours.
            doubled = remark and with_header.count(END_THINK) > turn["content"].count(END_THINK)
            if not doubled and "reasoning" not in _lost_pieces(answer, chat.text[start:end]):
                if remark:
                    note(remark)
                return chat._replace(answers=[*chat.answers[:-1], answer])
    raise InvalidRow(
        "the chat template leaves the last answer's reasoning out of what is trained; remove it, or choose a "
        "--chat-template that keeps it"
    )


def _losses(chat: Chat, only_last: bool) -> list[set[Piece] | None]:
    """What is lost of each answer. None for one that is only context."""
    losses: list[set[Piece] | None] = []
    for number, (answer, (start, end)) in enumerate(zip(chat.answers, chat.spans, strict=True), 1):
        trained = is_trained(answer) and (number == len(chat.answers) or not only_last)
        losses.append(_lost_pieces(answer, chat.text[start:end]) if trained else None)
    return losses


def render_checked(
    chats: ChatEncoder, messages: list[Message], tools: Tools, note: Note, *, only_last: bool
) -> tuple[Chat, list[bool]]:
    """Also says which answers are trained. With `only_last`, as in a pair, the earlier answers are context."""
    chat = chats.render(messages, tools)
    if role := _lost_context(messages, chat.text):
        note(f"the chat template changes or leaves out a {role} turn")
    names = (tool["function"]["name"] for tool in tools or [])
    if tools and not (chats.template.shows_tools and all(_has_words(chat.text, name) for name in names)):
        note("the chat template leaves out `tools`; --chat-template chatml shows them")
    losses = _losses(chat, only_last)
    if "reasoning" in (losses[-1] or ()):
        chat = _keeping_reasoning(chats, messages, tools, note)
        losses = _losses(chat, only_last)
    if "calls" in (losses[-1] or ()):
        raise InvalidRow(
            "the chat template leaves the last answer's tool calls out of what is trained; try --chat-template chatml"
        )
    for lost in filter(None, losses):
        for piece in sorted(lost):
            if piece == "calls" or "calls" not in lost:  # without its calls, none of the turn is trained
                note(_LOSSES[piece])
    for answer, (start, end), own in zip(chat.answers, chat.spans, losses, strict=True):
        if own is None and "tool_calls" in answer and "calls" in _lost_pieces(answer, chat.text[start:end]):
            note("the chat template omits tool calls from the context; try --chat-template chatml")
    return chat, [lost is not None and "calls" not in lost for lost in losses]
