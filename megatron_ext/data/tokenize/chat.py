"""Tokenizes conversations through a chat template, and finds each assistant turn's tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

from megatron_ext.data.read.json_rows import JsonObject
from megatron_ext.data.records.parts import Message
from megatron_ext.data.records.reasoning import END_THINK
from megatron_ext.data.report import InvalidRow
from megatron_ext.data.tokenize.documents import Range
from megatron_ext.data.tokenize.template import ChatTemplate, shared_start
from megatron_ext.data.tokenize.tokenizer import Tokenizer, encode
from megatron_ext.util.text import quote

Tools = list[JsonObject] | None

_INERT = "\ue000"  # a private-use character
_SHIELDED = "\ue001/think\ue001"
_STAND_IN = "\ue002answer\ue002"


class Chat(NamedTuple):
    text: str
    frame: str  # the same, with any control token that the row itself spells made inert
    answers: list[Message]  # the assistant turns
    spans: list[Range]  # of each one, the characters that are trained


def _rewrite(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _rewrite(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_rewrite(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class ChatEncoder:
    """Owns a template and its arguments. A turn is found by the text that frames it, which no row can forge."""

    def __init__(
        self, tokenizer: Tokenizer, train_header: bool = False, arguments: JsonObject | None = None
    ) -> None:
        self.template = template = ChatTemplate(tokenizer, arguments)
        self._tokenizer = tokenizer
        self._train_header = train_header
        spellings = sorted(set(template.controls.values()))
        self._spelled = re.compile("|".join(map(re.escape, spellings)))
        if not self._spelled.search(template.header):  # a header of ordinary words can be spelled too
            self._spelled = re.compile("|".join(map(re.escape, [*spellings, template.header.strip()])))

    def _disarm(self, text: str) -> str:
        return self._spelled.sub(lambda match: _INERT * len(match[0]), text)

    def _render(self, messages: list[Message], tools: Tools, shield: bool) -> str:
        if not shield:
            return self.template.render(messages, tools)
        last = messages[-1] | {"content": messages[-1]["content"].replace(END_THINK, _SHIELDED)}
        return self.template.render([*messages[:-1], last], tools).replace(_SHIELDED, END_THINK)

    def render(self, messages: list[Message], tools: Tools, *, shield: bool = False) -> Chat:
        """With `shield`, the template does not see where the last turn's think block ends, and so cannot cut it."""
        text = frame = self._render(messages, tools, shield)
        search = self._spelled.search
        disarmed = (messages, tools)
        if tools or any(len(message) > 2 or search(str(message["content"])) for message in messages):
            turns = [_rewrite(message, self._disarm) | {"role": message["role"]} for message in messages]
            disarmed = turns, _rewrite(tools, self._disarm)
            if disarmed != (messages, tools):
                frame = self._render(*disarmed, shield)
            if len(frame) != len(text):
                raise InvalidRow("the row spells a special token that the chat template acts on; remove it")
        answers = [message for message in messages if message["role"] == "assistant"]
        spans: list[Range] = []
        while len(spans) < len(answers) and (span := self._after_header(frame, spans, answers[len(spans)])):
            spans.append(span)
        if len(spans) < len(answers):
            spans = self._without_headers(frame, *disarmed, shield)
        return Chat(text, frame, answers, spans)

    def _with_tail(self, frame: str, end: int) -> int:
        tail = self.template.tail
        return end + len(tail) if frame.startswith(tail, end) else end

    def _after_header(self, frame: str, earlier: list[Range], answer: Message) -> Range | None:
        template = self.template
        first = frame.find(template.header, earlier[-1][1] if earlier else 0)
        start = first + len(template.header)
        end = frame.find(template.end, start)
        if first < 0 or end < 0 or template.header in frame[start:end]:
            return None
        end += len(template.end)
        if self._train_header:
            return first, self._with_tail(frame, end)
        if template.filler.strip() and frame.startswith(template.filler, start):
            is_answers_own = answer["content"].lstrip().startswith(template.filler.split()[0])
            start += 0 if is_answers_own else len(template.filler)
        return start, end

    def _without_headers(
        self, frame: str, messages: list[Message], tools: Tools, shield: bool
    ) -> list[Range]:
        """Some templates write no header after a tool's result, or another one before reasoning.

        The answers are then what differs from a render that has a stand-in for each. Nothing else may differ.
        """
        template = self.template
        stand_in = {"role": "assistant", "content": _STAND_IN}
        plain = [stand_in if message["role"] == "assistant" else message for message in messages]
        *between, rest = self._render(plain, tools, shield).split(_STAND_IN)
        spans: list[Range] = []
        done = 0
        for before in between:
            before = before.partition(template.end)[2] if spans else before
            start = done + len(shared_start([frame[done : done + len(before)], before]))
            end = frame.find(template.end, start)
            unmatched = before[start - done :].rstrip(" ")  # a call or reasoning may start another way
            if end < 0 or not (template.header + template.filler).endswith(unmatched):
                break
            # An answer after a tool's result may have no header to train.
            if self._train_header and template.header in before:
                start = min(start, done + before.rindex(template.header))
            done = end + len(template.end)
            spans.append((start, self._with_tail(frame, done) if self._train_header else done))
        if len(spans) != plain.count(stand_in) or frame[done:] != rest.partition(template.end)[2]:
            raise InvalidRow(
                f"the chat template does not end each assistant turn with {quote(template.end)}, or joins one to "
                "another turn, so its tokens cannot be found; try another --chat-template"
            )
        return spans

    def tokenize(self, chat: Chat) -> tuple[list[int], list[Range]]:
        """The ids, and for each assistant turn the tokens that overlap its content or its end-of-turn token."""
        encoding = encode(self._tokenizer, chat.text)
        offsets = encoding.offsets  # each token's first character, and the one after its last
        ranges = []
        for start, end in chat.spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            # Some tokenizers give a lone space no width. Before a control token, it is not the turn's.
            while first and offsets[first - 1][0] >= start and not self._spelled.match(chat.frame, start):
                first -= 1
            ranges.append((first, bisect_left(offsets, end, key=itemgetter(0))))
        return encoding.ids, ranges
