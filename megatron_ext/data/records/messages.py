"""Turns the many spellings of a chat message into the canonical one."""

import re
from contextlib import suppress
from itertools import groupby
from typing import TypeGuard

from megatron_ext.data.read.json_rows import parse_embedded
from megatron_ext.data.records.marks import refuse_trained_context, turn_weight
from megatron_ext.data.records.parts import Message, Part, as_text, content_of, first_of, part_type
from megatron_ext.data.records.reasoning import settle_reasoning
from megatron_ext.data.records.tool_calls import calls_of, result_content, split_call_text
from megatron_ext.data.report import InvalidRow
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

_ROLES = {
    spelling: role
    for role, spellings in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt bot model chatgpt ai bard bing",
        "tool": "tool observation function tool_response function_response ipython",
        "call": "function_call tool_call",
    }.items()
    for spelling in spellings.split()
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TRANSCRIPT_MARKER = re.compile(r"(?:^|\n\n)(Human|Assistant):(?: |$|(?=\n))")


def is_message(value: object) -> TypeGuard[JsonObject]:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _role(turn: JsonObject) -> str:
    spelling = first_of(turn, ("role", "from"))
    role = _ROLES.get(spelling.strip().lower()) if isinstance(spelling, str) else None
    if role is None:
        raise InvalidRow(f"unknown role {quote(spelling)}; roles are system, user, assistant and tool")
    return role


def _tool_result(turn: JsonObject, content: object) -> Message:
    """It keeps the call's id and name, which some templates print."""
    message = {"role": "tool", "content": content_of(result_content(content), "the tool turn's content")}
    if isinstance(call_id := first_of(turn, ("tool_call_id", "tool_use_id")), str):
        message["tool_call_id"] = call_id
    if isinstance(turn.get("name"), str):
        message["name"] = turn["name"]
    return message


def _context(turn: JsonObject, role: str, content: object) -> list[Message]:
    """A turn that is not the assistant's. Anthropic's format puts tools' results among a user's parts."""
    parts = content if isinstance(content, list) else []
    has_results = any(part_type(part) == "tool_result" for part in parts)
    is_data = role == "tool" and not has_results  # a result's own keys are no marks
    refuse_trained_context(turn, None if is_data else content, role)
    if is_data:
        return [_tool_result(turn, content)]
    if not has_results:
        return [{"role": role, "content": content_of(content, f"the {role} turn's content")}]
    messages = []
    for is_result, run in groupby(parts, lambda part: part_type(part) == "tool_result"):
        if is_result:
            messages += [_tool_result(part, part.get("content", "")) for part in run]
        else:
            messages.append({"role": role, "content": content_of(list(run), f"the {role} turn's content")})
    return messages


def _answer_parts(parts: list[Part]) -> tuple[list[Part], list[str], list[JsonObject]]:
    """The content, reasoning and calls among an assistant turn's parts."""
    content = []
    thoughts = []
    calls = []
    for part in parts:
        if part_type(part) in ("reasoning", "thinking"):
            thought = first_of(part, (part["type"], "text", "value", "content"))
            thoughts.append(as_text(thought, "a reasoning part"))
        elif part_type(part) in ("tool_call", "tool_use", "function_call"):
            calls += calls_of(first_of(part, ("value", part["type"])) or part)
        else:
            content.append(part)
    return content, thoughts, calls


def _answer(turn: JsonObject, is_call: bool, content: object, default_weight: int) -> Message:
    weight = turn_weight(turn, None if is_call else content)
    thoughts = [as_text(turn[key], "the assistant turn's reasoning") for key in _REASONING if turn.get(key)]
    calls = calls_of(turn.get("tool_calls") or turn.get("function_call"))
    if is_call and not calls:
        if "function" in turn or ("name" in turn and ("arguments" in turn or not content)):
            calls = calls_of(turn)
            with suppress(InvalidRow):  # its content may be the same call again
                if [call["function"] for call in calls_of(content)] == [calls[0]["function"]]:
                    content = ""
        elif isinstance(content, str):
            thought, calls = split_call_text(content)
            thoughts.append(thought)
            content = ""
        else:
            calls = calls_of(content)
            content = ""
        if not calls:
            raise InvalidRow("a tool call turn holds no call; give its name and arguments")
    elif isinstance(content, list):
        content, own_thoughts, own_calls = _answer_parts(content)
        thoughts += own_thoughts
        calls = own_calls + [call for call in calls if call not in own_calls]
    if content is None and (calls or thoughts):
        content = ""
    message: Message = {"role": "assistant", "content": content_of(content, "the assistant turn's content")}
    if reasoning := "\n\n".join(dict.fromkeys(filter(None, thoughts))):
        message["reasoning_content"] = reasoning
        settle_reasoning(message)
    if calls:
        message["tool_calls"] = calls
    if (default_weight if weight is None else weight) == 0:
        message["weight"] = 0
    return message


def _join_call(answer: Message, call: Message) -> None:
    """ms-swift gives each call a message of its own."""
    if answer.get("weight") != call.get("weight"):
        raise InvalidRow("the parts of one assistant turn have different weights")
    for key in ("content", "reasoning_content"):
        if call.get(key):
            what = f"the {key} beside a call"
            answer[key] = "\n\n".join(as_text(text, what) for text in (answer.get(key), call[key]) if text)
    answer.setdefault("tool_calls", []).extend(call["tool_calls"])


def _exchange(turn: object, default_weight: int) -> list[Message]:
    """A `[question, answer]` pair, or xtuner's and ms-swift's objects that hold both."""
    if isinstance(turn, list) and len(turn) == 2:
        turn = {"input": turn[0], "output": turn[1]}
    questions = ("input", "human", "user", "query", "prompt", "question")
    if not isinstance(turn, dict) or not any(name in turn for name in questions):
        raise InvalidRow(f"a turn needs a role and content, or a question and an answer, not {quote(turn)}")
    answer = first_of(turn, ("output", "assistant", "response", "answer", "bot", "gpt"))
    messages = [
        {"role": "user", "content": content_of(first_of(turn, questions), "a turn's question")},
        _answer(turn, False, answer, default_weight),
    ]
    if turn.get("system"):
        messages.insert(0, {"role": "system", "content": as_text(turn["system"], "`system`")})
    return messages


def messages_of(turns: object, what: str, default_weight: int = 1) -> list[Message]:
    """`default_weight` is that of an answer with no mark."""
    if isinstance(turns, str):
        turns = parse_embedded(turns, what) if turns.strip() else []
    if isinstance(turns, dict):
        turns = [turns]
    if not isinstance(turns, list):
        raise InvalidRow(f"{what} must be a list of turns, not {quote(turns)}")
    messages: list[Message] = []
    for turn in turns:
        if not is_message(turn):
            messages += _exchange(turn, default_weight)
            continue
        role = _role(turn)
        content = first_of(turn, ("content", "value", "text"))
        if role not in ("assistant", "call"):
            messages += [new for new in _context(turn, role, content) if role != "system" or new["content"]]
        elif role == "call" and messages and messages[-1]["role"] == "assistant":
            _join_call(messages[-1], _answer(turn, True, content, default_weight))
        else:
            messages.append(_answer(turn, role == "call", content, default_weight))
    return messages


def turns_of(value: object, role: str, what: str, default_weight: int = 1) -> list[Message]:
    """A column that holds either whole turns or the content of one turn by `role`."""
    first = value[0] if isinstance(value, list) and value else value
    if is_message(first) or value == []:
        return messages_of(value, what, default_weight)
    if isinstance(value, list) and not isinstance(first, dict):
        raise InvalidRow(f"{what} must be text or a list of messages, not {quote(value)}")
    if isinstance(value, list):  # of parts, which may be reasoning or calls, or carry marks
        return messages_of({"role": role, "content": value}, what)
    return [{"role": role, "content": content_of(value, what)}]


def without_call_ids(message: Message) -> Message:
    """As `inspect` prints a turn."""
    shown = {key: value for key, value in message.items() if key not in ("tool_call_id", "name")}
    if calls := shown.get("tool_calls"):
        shown["tool_calls"] = [{"type": "function", "function": call["function"]} for call in calls]
    return shown


def transcript_of(text: str) -> list[Message] | None:
    """The turns of an hh-rlhf transcript, or None for any other text."""
    if not text.startswith(("\n\nHuman: ", "Human: ")) or "\n\nAssistant:" not in text:
        return None
    pieces = _TRANSCRIPT_MARKER.split(text)[1:]
    return [
        {"role": _ROLES[speaker.lower()], "content": content}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]
