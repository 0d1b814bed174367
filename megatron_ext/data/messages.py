"""Turns the many spellings of a chat message into the canonical one."""

import re
from typing import Any

from megatron_ext.data.json_rows import Decimal, parse_embedded
from megatron_ext.data.report import InvalidRow
from megatron_ext.text import quote

Message = dict[str, Any]
MEDIA_KINDS = ("image", "audio", "video")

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
_TRANSCRIPT_MARKER = re.compile(r"(?:^|\n\n)(Human|Assistant):(?: |$|(?=\n))")


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Decimal):
        return value.spelling
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise InvalidRow(
        f"{what} is missing or null" if value is None else f"{what} must be text, not {quote(value)}"
    )


def first_of(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if (value := row.get(name)) is not None:
            return value
    return None


def media_path(value: Any, kind: str) -> str:
    if isinstance(value, dict):
        value = first_of(value, ("path", "url"))
    if not isinstance(value, str) or not value:
        raise InvalidRow(
            f"each {kind} must be a file's path, not {quote(value)}; save embedded media as files"
        )
    return value


def _part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"type": "text", "text": as_text(part, "a content part")}
    declared = part.get("type") or next(
        (key for key in ("text", *MEDIA_KINDS) if part.get(key) is not None), ""
    )
    kind = str(declared).removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if kind == "text":
        return {"type": "text", "text": as_text(first_of(part, ("text", "value", "content")), "a text part")}
    if kind not in MEDIA_KINDS:
        raise InvalidRow(f"unknown content part {quote(part)}; parts are text, image, audio or video")
    source = first_of(part, (kind, f"{kind}_url", f"input_{kind}", "path", "url", "value"))
    # Without a path here, the row's media column gives it.
    return {"type": kind, "path": None if source is None else media_path(source, kind)}


def join_parts(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return [part for part in parts if part.get("text") != ""]


def content_of(value: Any, what: str) -> str | list[dict[str, Any]]:
    return join_parts([_part(part) for part in value]) if isinstance(value, list) else as_text(value, what)


def _as_list(value: Any, what: str) -> list[Any]:
    if isinstance(value, str):
        value = parse_embedded(value, what) if value.strip() else None
    return [] if value is None else value if isinstance(value, list) else [value]


def _function(item: Any, what: str) -> dict[str, Any]:
    item = parse_embedded(item, what) if isinstance(item, str) else item
    function = item.get("function") or item if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRow(f"{what} must be an object with a function's name, not {quote(item)}")
    return function


def tools_of(value: Any) -> list[dict[str, Any]]:
    functions = [_function(tool, "each tool") for tool in _as_list(value, "`tools`")]
    return [
        {"type": "function", "function": {key: item for key, item in function.items() if key != "type"}}
        for function in functions
    ]


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for item in _as_list(value, "the tool call"):
        function = _function(item, "a tool call")
        arguments = first_of(function, ("arguments", "parameters")) or {}
        if isinstance(arguments, str):
            arguments = parse_embedded(arguments, f"the arguments of {function['name']}")
        if not isinstance(arguments, dict):
            raise InvalidRow(f"the arguments of {function['name']} must be an object, not {quote(arguments)}")
        calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _message(turn: dict[str, Any]) -> Message:
    spelling = first_of(turn, ("role", "from"))
    role = _ROLES.get(spelling.strip().lower()) if isinstance(spelling, str) else None
    if role is None:
        raise InvalidRow(f"unknown role {quote(spelling)}; roles are system, user, assistant and tool")
    content = first_of(turn, ("content", "value", "text"))
    if role not in ("assistant", "call"):
        return {"role": role, "content": content_of(content, f"the {role} turn's content")}

    calls = _tool_calls(content if role == "call" else turn.get("tool_calls") or turn.get("function_call"))
    if role == "call" or (calls and content is None):
        content = ""
    message: Message = {"role": "assistant", "content": content_of(content, "the assistant turn's content")}
    if reasoning := first_of(turn, ("reasoning_content", "thinking", "reasoning")):
        message["reasoning_content"] = as_text(reasoning, "the assistant turn's reasoning")
    if calls:
        message["tool_calls"] = calls
    weight = first_of(turn, ("weight", "loss", "train", "loss_scale"))
    if weight not in (None, 0, 1):
        raise InvalidRow(f"a turn's weight must be 0 or 1, not {quote(weight)}")
    if weight == 0:
        message["weight"] = 0
    return message


def _exchange(turn: Any) -> list[Message]:
    """A `[question, answer]` pair, or xtuner's and ms-swift's objects that hold both."""
    if isinstance(turn, list) and len(turn) == 2:
        turn = {"input": turn[0], "output": turn[1]}
    questions = ("input", "human", "user", "query", "prompt", "question")
    if not isinstance(turn, dict) or not any(name in turn for name in questions):
        raise InvalidRow(f"a turn needs a role and content, or a question and an answer, not {quote(turn)}")
    answer = first_of(turn, ("output", "assistant", "response", "answer", "bot", "gpt"))
    messages = [
        {"role": "user", "content": content_of(first_of(turn, questions), "a turn's question")},
        {"role": "assistant", "content": content_of(answer, "a turn's answer")},
    ]
    if turn.get("system"):
        messages.insert(0, {"role": "system", "content": as_text(turn["system"], "`system`")})
    return messages


def messages_of(turns: Any, what: str) -> list[Message]:
    if isinstance(turns, str):
        turns = parse_embedded(turns, what) if turns.strip() else []
    if isinstance(turns, dict):
        turns = [turns]
    if not isinstance(turns, list):
        raise InvalidRow(f"{what} must be a list of turns, not {quote(turns)}")
    messages: list[Message] = []
    for turn in turns:
        if not is_message(turn):
            messages += _exchange(turn)
            continue
        message = _message(turn)
        is_call = _ROLES[first_of(turn, ("role", "from")).strip().lower()] == "call"
        if is_call and messages and messages[-1]["role"] == "assistant":  # ms-swift gives each call a message
            if messages[-1].get("weight") != message.get("weight"):
                raise InvalidRow("the parts of one assistant turn have different weights")
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", []))
        elif message["role"] != "system" or message["content"]:
            messages.append(message)
    return messages


def transcript_of(text: str) -> list[Message] | None:
    """The turns of an hh-rlhf transcript, or None for any other text."""
    if not text.startswith(("\n\nHuman: ", "Human: ")) or "\n\nAssistant:" not in text:
        return None
    pieces = _TRANSCRIPT_MARKER.split(text)[1:]
    return [
        {"role": _ROLES[speaker.lower()], "content": content}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]
