"""The many spellings of function schemas, calls and results."""

import json
import re

from megatron_ext.data.read.json_rows import parse_embedded
from megatron_ext.data.records.parts import first_of, is_part
from megatron_ext.data.report import InvalidRow
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

_THOUGHT_FIRST = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_CALL_TAGS = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)


def _as_list(value: object, what: str) -> list[object]:
    if isinstance(value, str):
        value = parse_embedded(value, what) if value.strip() else None
    return [] if value is None else value if isinstance(value, list) else [value]


def _function(item: object, what: str) -> JsonObject:
    item = parse_embedded(item, what) if isinstance(item, str) else item
    function = item.get("function") or item if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRow(f"{what} must be an object with a function's name, not {quote(item)}")
    return function


def tools_of(value: object) -> list[JsonObject]:
    functions = [_function(tool, "each tool") for tool in _as_list(value, "`tools`")]
    schemas = ({key: item for key, item in function.items() if key != "type"} for function in functions)
    return [{"type": "function", "function": schema} for schema in schemas]


def calls_of(value: object) -> list[JsonObject]:
    """A call keeps its id, which some templates print."""
    calls = []
    for item in _as_list(value, "the tool call"):
        function = _function(item, "a tool call")
        name = function["name"]
        arguments = first_of(function, ("arguments", "parameters", "input", "args")) or {}
        if isinstance(arguments, str):
            arguments = parse_embedded(arguments, f"the arguments of {name}")
        if not isinstance(arguments, dict):
            raise InvalidRow(f"the arguments of {name} must be an object, not {quote(arguments)}")
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        if isinstance(item, dict) and isinstance(item.get("id"), str):
            call["id"] = item["id"]
        calls.append(call)
    return calls


def split_call_text(text: str) -> tuple[str, list[JsonObject]]:
    """The reasoning and calls of a call turn, which LLaMA-Factory lets start with a think block and use tags."""
    reasoning = ""
    if thought := _THOUGHT_FIRST.fullmatch(text):
        reasoning = thought[1].strip("\n")
        text = thought[2]
    if text.lstrip().startswith("<tool_call>") and not _CALL_TAGS.sub("", text):
        return reasoning, calls_of(_CALL_TAGS.findall(text))
    return reasoning, calls_of(text)


def result_content(value: object) -> object:
    """A result that is itself a JSON value becomes its JSON text."""
    if isinstance(value, list) and value and all(map(is_part, value)):
        return value
    try:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else value
    except TypeError:  # a table can hold bytes
        raise InvalidRow(f"a tool's result must be text or JSON, not {quote(value)}") from None
