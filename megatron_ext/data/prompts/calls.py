"""Find the tool calls in a model's text, in the form in which its chat template writes them.

The form is learned by rendering probes, so nothing here knows any particular template.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from megatron_ext.data.read.json_rows import parse_embedded
from megatron_ext.data.records.tool_calls import UntypedText
from megatron_ext.data.report import InvalidRow
from megatron_ext.util.files import JsonObject

_NAME = "probe_tool"
_ID = "probe1234"  # Mistral's templates want nine characters
_ARGUMENTS = {"probe_a": "Probe6", "probe_b": "Probe7"}
_SCHEMAS = {key: {"type": "string", "description": "Any."} for key in _ARGUMENTS}
_PARAMETERS = {"type": "object", "properties": _SCHEMAS}
PROBE_TOOL: JsonObject = {
    "type": "function",
    "function": {"name": _NAME, "description": "Any.", "parameters": _PARAMETERS},
}
_WORD = r"[^\s<>\[\]{}\"]+"  # a function's name, or a call's id
_KEY = r"[^\n<>]+?"
_DECODER = json.JSONDecoder()

Found = tuple[JsonObject, int] | None  # a call, and where it ends


def _call(name: str, arguments: JsonObject, call_id: object = None) -> JsonObject:
    call: JsonObject = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if isinstance(call_id, str):
        call["id"] = call_id
    return call


def _loose(literal: str) -> str:
    """Return the pattern of a template's own text, with any white space where it has some, or around it."""
    pieces = [re.escape(piece).replace(_ID, f"(?P<id>{_WORD})") for piece in literal.split()]
    return r"\s*+".join(["", *pieces, ""])


def _object_at(text: str, start: int) -> tuple[JsonObject, int] | None:
    """Return the JSON object that starts at `start` and its end, if a row of data could hold it."""
    if not text.startswith("{", start):
        return None
    try:
        value, end = _DECODER.raw_decode(text, start)
        parse_embedded(text[start:end], "the call")  # this refuses deep nesting and broken surrogates
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError, InvalidRow):
        return None
    return value, end


class _Body(ABC):
    """A body reads one call, without the text that goes around or between calls."""

    @abstractmethod
    def read(self, text: str, start: int) -> Found: ...


class _WholeObject(_Body):
    """The call is one JSON object with its name and arguments, as in Hermes, Llama and Mistral."""

    def __init__(self, arguments_key: str, keys: set[str]) -> None:
        self._arguments_key = arguments_key
        self._keys = keys

    def read(self, text: str, start: int) -> Found:
        value, end = _object_at(text, start) or ({}, start)
        name = value.get("name")
        arguments = value.get(self._arguments_key)
        if name and isinstance(name, str) and isinstance(arguments, dict) and value.keys() <= self._keys:
            return _call(name, arguments, value.get("id")), end
        return None


class _NameThenObject(_Body):
    """The call is a name, and then a JSON object of the arguments, as in DeepSeek and later Mistral."""

    def __init__(self, middle: str) -> None:
        self._head = re.compile(f"(?P<name>{_WORD}){_loose(middle)}")

    def read(self, text: str, start: int) -> Found:
        head = self._head.match(text, start)
        found = _object_at(text, head.end()) if head else None
        if not head or not found:
            return None
        return _call(head["name"], found[0], head.groupdict().get("id")), found[1]


class _NameThenFields(_Body):
    """The call is a name, and then each argument's key and bare text between tags, as in Qwen3.5 and GLM."""

    def __init__(self, after_name: str, before_key: str, before_value: str, after_value: str) -> None:
        self._head = re.compile(f"(?P<name>{_WORD})" + _loose(after_name))
        # Of the white space beside a value, only the template's own is not part of it.
        lead = re.escape(before_value[len(before_value.rstrip()) :])
        trail = re.escape(after_value[: -len(after_value.lstrip())])
        opening = _loose(before_value).removesuffix(r"\s*+")
        closing = _loose(after_value).removeprefix(r"\s*+")
        self._key = re.compile(f"{_loose(before_key)}(?P<key>{_KEY}){opening}(?:{lead})?+")
        self._value = re.compile(f"(?P<value>.*?)(?:{trail})?{closing}", re.DOTALL)

    def read(self, text: str, start: int) -> Found:
        head = self._head.match(text, start)
        if not head:
            return None
        arguments: JsonObject = {}
        end = head.end()
        while key := self._key.match(text, end):
            value = self._value.match(text, key.end())
            # A value that holds the start of another argument lacks its own closing tag.
            if not value or key["key"] in arguments or self._key.search(value["value"]):
                return None
            arguments[key["key"]] = UntypedText(value["value"])
            end = value.end()
        return _call(head["name"], arguments), end


def _fields_body(shown: str) -> _Body | None:
    words = [_NAME, *(word for field in _ARGUMENTS.items() for word in field)]
    pieces = re.fullmatch("(.*)".join(["", *words, ""]), shown, re.DOTALL)
    if not pieces:
        return None
    _, first_lead, before_value, between, _, last = pieces.groups()
    # Between two arguments lie the end of one and the start of the next, which also follows the name.
    for cut in range(len(between), 0, -1):
        after_value, before_key = between[:cut], between[cut:]
        is_edge = after_value.strip() and before_key.strip() and not after_value.rstrip().endswith("<")
        if is_edge and last.startswith(after_value) and first_lead.endswith(before_key):
            return _NameThenFields(first_lead.removesuffix(before_key), before_key, before_value, after_value)
    return None


def _body_in(shown: str) -> tuple[_Body, int] | None:
    """Return the kind of body that a rendered probe has, and where it starts."""
    name = shown.find(_NAME)
    if name < 0:
        return None
    for brace in re.finditer("{", shown):
        value, _ = _object_at(shown, brace.start()) or ({}, 0)
        keys = [key for key in value if value[key] == _ARGUMENTS]
        if keys and value.get("name") == _NAME:
            return _WholeObject(keys[0], set(value)), brace.start()
        if value == _ARGUMENTS and name < brace.start():
            return _NameThenObject(shown[name + len(_NAME) : brace.start()]), name
    body = _fields_body(shown)
    return (body, name) if body else None


class CallFormat:
    """A call format reads calls that are written as an opening, bodies with a text between each two, and a closing."""

    def __init__(self, body: _Body, opening: str, between: str | None, closing: str) -> None:
        self._body = body
        self.has_opening = bool(opening.strip())
        self.has_untyped_arguments = isinstance(body, _NameThenFields)
        self._opening = re.compile(_loose(opening).removeprefix(r"\s*+") if self.has_opening else r"\A\s*")
        self._between = None if between is None else re.compile(_loose(between))
        self._closing = re.compile(_loose(closing) + ("" if self.has_opening else r"\Z"))

    def _calls_at(self, text: str, start: int) -> tuple[list[JsonObject], int]:
        """Return the longest run of calls from `start` that a closing follows, and where that closing ends."""
        calls = []
        count = end = 0
        while found := self._body.read(text, start):
            calls.append(found[0])
            if closing := self._closing.match(text, found[1]):
                count, end = len(calls), closing.end()
            between = self._between.match(text, found[1]) if self._between else None
            if not between:
                break
            start = between.end()
        return calls[:count], end

    def split(self, text: str) -> tuple[str, list[JsonObject]]:
        """Return a text without its calls, and the calls. One that is malformed or unfinished stays in the text."""
        pieces = []
        calls = []
        done = 0
        for opening in self._opening.finditer(text):
            if opening.start() < done:
                continue
            found, end = self._calls_at(text, opening.end())
            if found:
                pieces.append(text[done : opening.start()].rstrip())
                calls += found
                done = end
        return "\n".join(filter(None, [*pieces, text[done:]])), calls


def probe_calls(count: int) -> list[JsonObject]:
    return [_call(_NAME, _ARGUMENTS, _ID)] * count


def learn_calls(show: Callable[[list[JsonObject]], str]) -> CallFormat | None:
    """Return how a template writes calls, or None if it does not. `show` renders an answer's calls, or gives ""."""
    one = show(probe_calls(1))
    body, start = _body_in(one) or (None, 0)
    first = body.read(one, start) if body else None
    if not body or not first:
        return None
    end = first[1]
    two = show(probe_calls(2))
    between = None
    with suppress(ValueError):  # a template may take only one call
        between = two[end : two.index(one[start:end].rstrip(), end)]
    return CallFormat(body, one[:start], between, one[end:])
