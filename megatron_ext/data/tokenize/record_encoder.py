"""Turns canonical records into documents: by chat template, by separator, or as plain text."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

from megatron_ext.data.records.dialects import Record, is_trained
from megatron_ext.data.records.messages import Message
from megatron_ext.data.records.reasoning import with_reasoning_inline
from megatron_ext.data.records.template_arguments import option_arguments
from megatron_ext.data.report import InvalidRow, Note, Report, UselessRow, place
from megatron_ext.data.tokenize.chat import ChatEncoder
from megatron_ext.data.tokenize.documents import (
    TRAINED,
    Document,
    Range,
    after_separators,
    from_answers,
    from_ranges,
)
from megatron_ext.data.tokenize.rendering import render_checked
from megatron_ext.data.tokenize.tokenizer import Tokenizer, end_of_text_id, own_opening
from megatron_ext.data.tokenize.words import WordCache
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.errors import InputError

_SPELLED = "the text spells a special token or a turn's header; it is tokenized as written and moves no mask"
_SETTINGS_KEPT = 64  # distinct template arguments whose framing is remembered


def _conversations(record: Record, refusal: str | None) -> list[list[Message]]:
    """`refusal` says why media cannot be taken, if they cannot."""
    if "messages" in record:
        conversations = [record["messages"]]
    else:
        conversations = [record["prompt"] + record["chosen"], record["prompt"] + record["rejected"]]
    for messages in conversations if refusal else []:
        for message in messages:
            if not isinstance(message["content"], str):
                kind = next(part["type"] for part in message["content"] if part["type"] != "text")
                raise InvalidRow(f"the row has {kind} input, and {refusal}")
    return conversations


@dataclass
class Encoder(ABC):
    """A subclass names the texts of a record, and builds its document once a whole batch is tokenized."""

    tokenizer: Tokenizer
    own_ids: list[int]  # what it adds to the rows' own tokens
    stop_id: int
    chat_template: str | None = None
    takes_media = False

    def __post_init__(self) -> None:
        self._words = WordCache(self.tokenizer)

    @abstractmethod
    def texts(self, record: Record, note: Note) -> tuple[list[str], Any]:
        """The texts to tokenize, and whatever `document` needs beside their ids."""

    @abstractmethod
    def document(self, state: Any, ids: list[list[int]]) -> Document: ...

    def encode(
        self, records: Iterable[tuple[int, Record]], path: Path, report: Report
    ) -> Iterator[tuple[int, Document]]:
        pending = []
        texts: list[str] = []
        for line, record in records:
            notes: list[str] = []
            try:
                own, state = self.texts(record, notes.append)
                for text in own:
                    self._words.check_size(text)
            except (InvalidRow, UselessRow) as problem:
                report.reject(problem, place(path, line))
                continue
            for note in dict.fromkeys(notes):
                report.add("noted", note, place(path, line))
            pending.append((line, state, slice(len(texts), len(texts) + len(own))))
            texts += own
        ids = self._words.encode(texts)
        for line, state, span in pending:
            try:
                yield line, self.document(state, ids[span])
            except (InvalidRow, UselessRow) as problem:
                report.reject(problem, place(path, line))


class TextEncoder(Encoder):
    """A document opens with whatever token the tokenizer itself puts first, and ends with end-of-text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._opening = own_opening(tokenizer)
        stop_id = end_of_text_id(tokenizer)
        super().__init__(tokenizer, [*self._opening, stop_id], stop_id)

    def texts(self, record: Record, note: Note) -> tuple[list[str], None]:
        return [record["text"]], None

    def document(self, state: None, ids: list[list[int]]) -> Document:
        tokens = self._opening + ids[0] + [self.stop_id] * (ids[0][-1:] != [self.stop_id])
        return Document(tokens, [len(tokens)], [TRAINED])


class TemplateEncoder(Encoder):
    def __init__(self, tokenizer: Tokenizer, options: EncodingOptions) -> None:
        self._arguments = option_arguments(options.chat_template_kwargs or ())
        self._train_header = options.train_header
        self.chats = ChatEncoder(tokenizer, options.train_header, self._arguments)
        self._chats_with = lru_cache(_SETTINGS_KEPT)(self._learn)
        template = self.chats.template
        for name in self._arguments:
            if not template.reads(name):
                raise InputError(f"--chat-template-kwargs: the chat template never reads {name}; remove it")
        super().__init__(tokenizer, template.ids, template.end_id, template.text)

    def _learn(self, arguments: str) -> ChatEncoder:
        """A row's arguments may change how the template frames a turn."""
        try:
            return ChatEncoder(self.tokenizer, self._train_header, self._arguments | json.loads(arguments))
        except InputError as error:
            raise InvalidRow(f"with the row's chat_template_kwargs, {error}") from None

    def texts(self, record: Record, note: Note) -> tuple[list[str], Any]:
        chats = self.chats
        if arguments := record.get("chat_template_kwargs"):
            chats = self._chats_with(json.dumps(arguments, default=str))
            if not all(map(chats.template.reads, arguments)):
                note("the chat template never reads one of the row's chat_template_kwargs")
        refusal = None if self.takes_media else "this model reads text only"
        sides = [
            render_checked(chats, messages, record.get("tools"), note, only_last="chosen" in record)
            for messages in _conversations(record, refusal)
        ]
        if {"role": "user", "content": ""} in record["messages" if "messages" in record else "prompt"]:
            note("a user turn is empty")
        if any(side.chat.frame is not side.chat.text for side in sides):
            note(_SPELLED)
        return [side.chat.text for side in sides], (chats, sides)

    def document(self, state: Any, ids: list[list[int]]) -> Document:
        chats, sides = state
        ranges = [chats.answer_ranges(side.chat, tokens) for side, tokens in zip(sides, ids, strict=True)]
        if len(sides) == 1:
            return from_ranges(ids[0], compress(ranges[0], sides[0].trained))
        return from_answers(ids[0], ranges[0][-1], ids[1], ranges[1][-1])


class SeparatorEncoder(Encoder):
    """Plain text holds its own separators. Turns become Pai's `sep prompt sep answer end-of-text`."""

    def __init__(self, tokenizer: Tokenizer, separator: int) -> None:
        self.separator = separator
        super().__init__(tokenizer, [separator, end_of_text_id(tokenizer)], end_of_text_id(tokenizer))

    def texts(self, record: Record, note: Note) -> tuple[list[str], list[list[bool]] | None]:
        if "text" in record:
            return [record["text"]], None
        texts = []
        trained = []  # a prompt and an answer for each assistant turn
        for messages in _conversations(record, "--sep-token reads text only"):
            if "tools" in record or any("tool_calls" in message for message in messages):
                raise InvalidRow("tools need a chat template; remove --sep-token")
            if "chat_template_kwargs" in record:
                raise InvalidRow("chat_template_kwargs need a chat template; remove --sep-token")
            if any("reasoning_content" in message for message in messages):
                note("reasoning is trained as a <think> block before its reply")
            prompt: list[str] = []
            trained.append([is_trained(message) for message in messages if message["role"] == "assistant"])
            for message in messages:
                if message["role"] == "assistant":
                    texts += ["\n".join(prompt), with_reasoning_inline(message)["content"]]
                    prompt.clear()
                else:
                    prompt.append(message["content"])
        return texts, trained

    def _join(self, pieces: Iterator[list[int]], turns: list[bool]) -> tuple[list[int], list[Range]]:
        ids: list[int] = []
        ranges = []
        for trained in turns:
            ids += [self.separator, *next(pieces), self.separator]
            start = len(ids)
            ids += [*next(pieces), self.stop_id]
            ranges += [(start, len(ids))] * trained
        return ids, ranges

    def document(self, state: list[list[bool]] | None, ids: list[list[int]]) -> Document:
        if state is None:
            tokens = ids[0]
            if not any(start < end for start, end in after_separators(tokens, self.separator)):
                raise UselessRow("nothing follows the separator")
            if tokens[-1] != self.stop_id:
                tokens.append(self.stop_id)
            return from_ranges(tokens, after_separators(tokens, self.separator))
        pieces = iter(ids)
        sides = [self._join(pieces, turns) for turns in state]
        if len(sides) == 1:
            return from_ranges(*sides[0])
        return from_answers(sides[0][0], sides[0][1][-1], sides[1][0], sides[1][1][-1])
