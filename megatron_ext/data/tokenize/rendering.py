"""Renders a conversation, and holds the template to it: each answer is in the text, or the user is told.

Nothing here knows any particular template.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from megatron_ext.data.records.parts import Message, parts_of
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
    "trained; --train-turns all trains it",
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


class Rendering(NamedTuple):
    """The conversation up to some answer, and the answers that are trained in it."""

    chat: Chat
    turns: int  # of the conversation, that it holds
    trained: list[int]  # numbers among the answers


def _lost_in(chat: Chat, number: int) -> set[Piece]:
    start, end = chat.spans[number]
    return _lost_pieces(chat.answers[number], chat.text[start:end])


def _check_context(chats: ChatEncoder, chat: Chat, messages: list[Message], tools: Tools, note: Note) -> None:
    if role := _lost_context(messages, chat.text):
        note(f"the chat template changes or leaves out a {role} turn")
    names = (tool["function"]["name"] for tool in tools or [])
    if tools and not (chats.template.shows_tools and all(_has_words(chat.text, name) for name in names)):
        note("the chat template leaves out `tools`; --chat-template chatml shows them")


def _is_as_generated(
    chats: ChatEncoder, chat: Chat, number: int, so_far: list[Message], tools: Tools
) -> bool:
    """Whether `chat` shows this answer and all before it as they were when it was the last turn of `so_far`."""
    if "reasoning" in _lost_in(chat, number):
        return False
    end = chat.spans[number][1]
    try:
        return chats.template.render(so_far, tools)[:end] == chat.text[:end]
    except InvalidRow:  # such as a greeting before any question, which no model is asked for
        return True


def _checked(chat: Chat, numbers: list[int], answers: int, note: Note) -> list[int]:
    """Those of these answers that can be trained."""
    trained = []
    for number in numbers:
        lost = _lost_in(chat, number)
        if "calls" in lost and number == answers - 1:
            raise InvalidRow(
                "the chat template leaves the last answer's tool calls out of what is trained; try "
                "--chat-template chatml"
            )
        for piece in sorted(lost):
            if piece == "calls" or "calls" not in lost:  # without its calls, none of the turn is trained
                note(_LOSSES[piece])
        if "calls" not in lost:
            trained.append(number)
    return trained


def render_checked(
    chats: ChatEncoder,
    messages: list[Message],
    tools: Tools,
    note: Note,
    wanted: list[int],
    *,
    branching: bool,
) -> list[Rendering]:
    """Renderings that together train the `wanted` answers, the longest first.

    With `branching`, an answer that later turns make the template rewrite gets a rendering that ends with it.
    """
    ends = [index + 1 for index, message in enumerate(messages) if message["role"] == "assistant"]
    chat = chats.render(messages, tools)
    _check_context(chats, chat, messages, tools, note)
    for number, answer in enumerate(chat.answers):
        if number not in wanted and "tool_calls" in answer and "calls" in _lost_in(chat, number):
            note("the chat template omits tool calls from the context; try --chat-template chatml")
    renderings = []
    turns = len(messages)
    left = list(wanted)
    while left:
        last = left[-1]
        if last == len(chat.answers) - 1 and "reasoning" in _lost_in(chat, last):
            turns = ends[last]
            chat = _keeping_reasoning(chats, messages[:turns], tools, note)
        own: list[int] = []
        while left and (
            not branching
            or ends[left[-1]] == turns
            or _is_as_generated(chats, chat, left[-1], messages[: ends[left[-1]]], tools)
        ):
            own.insert(0, left.pop())
        if trained := _checked(chat, own, len(ends), note):
            renderings.append(Rendering(chat, turns, trained))
        if left:
            turns = ends[left[-1]]
            chat = chats.render(messages[:turns], tools)
    return renderings
