"""Tokenizes conversations through a chat template, and finds each assistant turn's tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

from megatron_ext.data.documents import Range
from megatron_ext.data.messages import Message
from megatron_ext.data.report import InvalidRow
from megatron_ext.data.template import ChatTemplate
from megatron_ext.data.tokenizer import Tokenizer

_INERT = "\ue000"  # a private-use character


class Chat(NamedTuple):
    text: str
    frame: str  # the same, with any control token that the row itself spells made inert
    answers: list[Message]  # the assistant turns


def _rewrite(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _rewrite(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_rewrite(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, train_header: bool = False) -> None:
        self.template = template = ChatTemplate(tokenizer)
        self._backend, self._train_header = tokenizer.backend_tokenizer, train_header
        spellings = sorted(set(template.controls.values()))
        self._spelled = re.compile("|".join(map(re.escape, spellings)))
        if not self._spelled.search(template.header):  # a header of ordinary words can be spelled too
            self._spelled = re.compile("|".join(map(re.escape, [*spellings, template.header.strip()])))
        self._header_is_anchored = template.header_ids[0] in template.controls

    def _disarm(self, text: str) -> str:
        return self._spelled.sub(lambda match: _INERT * len(match[0]), text)

    def render(self, messages: list[Message], tools: list[Any] | None) -> Chat:
        text = frame = self.template.render(messages, tools)
        search = self._spelled.search
        if tools or any(len(message) > 2 or search(str(message["content"])) for message in messages):
            turns = [_rewrite(message, self._disarm) | {"role": message["role"]} for message in messages]
            disarmed = turns, _rewrite(tools, self._disarm)
            if disarmed != (messages, tools):
                frame = self.template.render(*disarmed)
            if len(frame) != len(text):
                raise InvalidRow("the row spells a special token that the chat template acts on; remove it")
        return Chat(text, frame, [message for message in messages if message["role"] == "assistant"])

    def answer_ranges(self, chat: Chat, ids: list[int]) -> list[Range]:
        """For each assistant turn, the tokens that overlap its content or its end-of-turn token."""
        if self._header_is_anchored and chat.frame is chat.text and (ranges := self._by_ids(chat, ids)):
            return ranges
        return self._by_offsets(chat)

    def _has_own_filler(self, answer: Message) -> bool:
        return answer["content"].lstrip().startswith(self.template.filler.split()[0])

    def _by_ids(self, chat: Chat, ids: list[int]) -> list[Range] | None:
        """Needs no offsets, which slow the tokenizer down. None if a token merged across a turn's edge."""
        template, header = self.template, self.template.header_ids
        if chat.text.count(template.header) != len(chat.answers):
            return None
        ranges, end = [], 0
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
                    start, end = first, end + len(template.tail_ids)
                elif template.filler.strip() and not self._has_own_filler(answer):
                    if ids[start : start + len(template.filler_ids)] == template.filler_ids:
                        start += len(template.filler_ids)
                    elif ids[start] == template.filler_ids[0]:
                        return None
                ranges.append((start, end))
        except ValueError:
            return None
        return ranges

    def _character_ranges(self, chat: Chat) -> list[Range]:
        template, frame = self.template, chat.frame
        ranges, end = [], 0
        for answer in chat.answers:
            first = frame.find(template.header, end)
            start = first + len(template.header)
            end = frame.find(template.end, start)
            if first < 0 or end < 0 or template.header in frame[start:end]:
                raise InvalidRow(
                    "the chat template does not frame each assistant turn; do the roles alternate?"
                )
            end += len(template.end)
            if self._train_header:
                start, end = first, end + len(template.tail) * frame.startswith(template.tail, end)
            elif template.filler.strip() and frame.startswith(template.filler, start):
                start += len(template.filler) * (not self._has_own_filler(answer))
            ranges.append((start, end))
        return ranges

    def _by_offsets(self, chat: Chat) -> list[Range]:
        starts, ends = zip(*self._backend.encode(chat.text, add_special_tokens=False).offsets, strict=True)
        ranges = []
        for start, end in self._character_ranges(chat):
            first = bisect_right(ends, start)
            while first and starts[first - 1] >= start:  # some tokenizers give a lone space no width
                first -= 1
            ranges.append((first, bisect_left(starts, end)))
        return ranges
