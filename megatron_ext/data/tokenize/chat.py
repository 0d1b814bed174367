"""Tokenizes conversations through a chat template, and finds each assistant turn's tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

from megatron_ext.data.records.messages import Message
from megatron_ext.data.records.reasoning import END_THINK
from megatron_ext.data.report import InvalidRow
from megatron_ext.data.tokenize.documents import Range
from megatron_ext.data.tokenize.template import ChatTemplate, shared_start
from megatron_ext.data.tokenize.tokenizer import Tokenizer
from megatron_ext.data.tokenize.words import check_tokenizable
from megatron_ext.util.text import quote

_INERT = "\ue000"  # a private-use character
_SHIELDED = "\ue001/think\ue001"
_STAND_IN = "\ue002answer\ue002"


class Chat(NamedTuple):
    text: str
    frame: str  # the same, with any control token that the row itself spells made inert
    answers: list[Message]  # the assistant turns
    spans: list[Range]  # of each one, the characters that are trained
    has_headers: bool  # whether the template's usual header opens each


def _rewrite(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _rewrite(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_rewrite(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class ChatEncoder:
    def __init__(
        self, tokenizer: Tokenizer, train_header: bool = False, arguments: dict[str, Any] | None = None
    ) -> None:
        self.template = template = ChatTemplate(tokenizer, arguments)
        self._backend = tokenizer.backend_tokenizer
        self._train_header = train_header
        spellings = sorted(set(template.controls.values()))
        self._spelled = re.compile("|".join(map(re.escape, spellings)))
        if not self._spelled.search(template.header):  # a header of ordinary words can be spelled too
            self._spelled = re.compile("|".join(map(re.escape, [*spellings, template.header.strip()])))
        self._header_is_anchored = template.header_ids[0] in template.controls

    def _disarm(self, text: str) -> str:
        return self._spelled.sub(lambda match: _INERT * len(match[0]), text)

    def _render(self, messages: list[Message], tools: list[Any] | None, shield: bool) -> str:
        if not shield:
            return self.template.render(messages, tools)
        last = messages[-1] | {"content": messages[-1]["content"].replace(END_THINK, _SHIELDED)}
        return self.template.render([*messages[:-1], last], tools).replace(_SHIELDED, END_THINK)

    def render(self, messages: list[Message], tools: list[Any] | None, *, shield: bool = False) -> Chat:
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
        if len(spans) == len(answers):
            return Chat(text, frame, answers, spans, has_headers=True)
        return Chat(text, frame, answers, self._without_headers(frame, *disarmed, shield), has_headers=False)

    def answer_ranges(self, chat: Chat, ids: list[int]) -> list[Range]:
        """For each assistant turn, the tokens that overlap its content or its end-of-turn token."""
        is_plain = self._header_is_anchored and chat.has_headers and chat.frame is chat.text
        if is_plain and (ranges := self._by_ids(chat, ids)):
            return ranges
        return self._by_offsets(chat)

    def _has_own_filler(self, answer: Message) -> bool:
        return answer["content"].lstrip().startswith(self.template.filler.split()[0])

    def _by_ids(self, chat: Chat, ids: list[int]) -> list[Range] | None:
        """Needs no offsets, which slow the tokenizer down. None if a token merged across a turn's edge."""
        template = self.template
        header = self.template.header_ids
        if chat.text.count(template.header) != len(chat.answers):
            return None
        ranges = []
        end = 0
        try:
            for answer in chat.answers:
                first = ids.index(header[0], end)
                while ids[first : first + len(header)] != header:
                    first = ids.index(header[0], first + 1)
                start = first + len(header)
                end = ids.index(template.end_id, start) + 1
                if self._train_header:
                    if ids[end : end + len(template.tail_ids)] != template.tail_ids:
                        return None
                    start = first
                    end = end + len(template.tail_ids)
                elif template.filler.strip() and not self._has_own_filler(answer):
                    if ids[start : start + len(template.filler_ids)] == template.filler_ids:
                        start += len(template.filler_ids)
                    elif ids[start] == template.filler_ids[0]:
                        return None
                ranges.append((start, end))
        except ValueError:
            return None
        return ranges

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
            start += len(template.filler) * (not self._has_own_filler(answer))
        return start, end

    def _without_headers(self, frame: str, messages: list[Message], tools: Any, shield: bool) -> list[Range]:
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
            unmatched = before[start - done :].rstrip(" ")  # a call or reasoning may open another way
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

    def _by_offsets(self, chat: Chat) -> list[Range]:
        check_tokenizable(chat.text)
        starts, ends = zip(*self._backend.encode(chat.text, add_special_tokens=False).offsets, strict=True)
        ranges = []
        for start, end in chat.spans:
            first = bisect_right(ends, start)
            while first and starts[first - 1] >= start:  # some tokenizers give a lone space no width
                first -= 1
            ranges.append((first, bisect_left(starts, end)))
        return ranges
