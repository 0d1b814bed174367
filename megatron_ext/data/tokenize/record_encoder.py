"""Turns canonical records into documents: by chat template, by separator, or as plain text."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from megatron_ext.data.records.parts import Message, Record, is_trained, media_in
from megatron_ext.data.records.reasoning import with_reasoning_inline
from megatron_ext.data.records.template_arguments import option_arguments
from megatron_ext.data.report import InvalidRow, Note, UselessRow
from megatron_ext.data.tokenize import documents
from megatron_ext.data.tokenize.chat import ChatEncoder
from megatron_ext.data.tokenize.documents import Range, after_separators
from megatron_ext.data.tokenize.rendering import render_checked
from megatron_ext.data.tokenize.spans import TRAINED, UNDESIRABLE, Document
from megatron_ext.data.tokenize.tokenizer import Tokenizer, bos_ids, encode, end_of_text_id
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.errors import InputError

_SPELLED = "the text spells a special token or a turn's header; it is tokenized as written and moves no mask"
_SETTINGS_KEPT = 64  # distinct template arguments whose framing is remembered


def _conversations(record: Record) -> list[list[Message]]:
    if "messages" in record:
        return [record["messages"]]
    return [record["prompt"] + record["chosen"], record["prompt"] + record["rejected"]]


def _trained_answers(record: Record, messages: list[Message]) -> list[int]:
    """Their numbers among one conversation's answers. Those of a pair's prompt are context."""
    answers = [(index, turn) for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    first = len(record.get("prompt", ()))
    return [number for number, (index, turn) in enumerate(answers) if index >= first and is_trained(turn)]


class Tokens(NamedTuple):
    """One conversation's."""

    ids: list[int]
    trained: list[Range]
    media_items: int = 0


# Completes a conversation's document, given how many of the row's media items it holds.
Finish = Callable[[Document, int], Document]


def build_document(
    record: Record, sides: list[list[Tokens]], finish: Finish = lambda own, _: own
) -> Document:
    if not all(sides):
        raise UselessRow("no token is trained")
    answers = (record.get(side, ()) for side in ("chosen", "rejected"))
    if all(len(several) <= 1 for several in (*sides, *answers)):
        plain = documents.from_sides([(own.ids, own.trained) for (own,) in sides])
        document = finish(plain, sides[0][0].media_items)
    else:
        document = documents.from_conversations(
            [
                [finish(documents.from_ranges(own.ids, own.trained), own.media_items) for own in side]
                for side in sides
            ]
        )
    if record.get("label") is False:
        document.modes[0] |= UNDESIRABLE
    return document


def _refuse_media(messages: list[Message], because: str) -> None:
    if media := media_in(messages):
        raise InvalidRow(f"the row has {media[0]['type']} input, and {because}")


@dataclass
class Encoder(ABC):
    """Owns one way to turn a record into tokens, and what a manifest says of that way."""

    tokenizer: Tokenizer
    own_ids: list[int]  # what it adds to the rows' own tokens
    stop_id: int
    chat_template: str | None = None
    separator: int | None = None
    takes_media = False

    @abstractmethod
    def document(self, record: Record, folder: Path, note: Note) -> Document:
        """Raises `InvalidRow` or `UselessRow`. Media paths start in `folder`."""


class TextEncoder(Encoder):
    """A document starts with whatever token the tokenizer itself puts first, and ends with end-of-text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bos_ids = bos_ids(tokenizer)
        stop_id = end_of_text_id(tokenizer)
        super().__init__(tokenizer, [*self._bos_ids, stop_id], stop_id)

    def document(self, record: Record, folder: Path, note: Note) -> Document:
        ids = encode(self.tokenizer, record["text"]).ids
        ids = self._bos_ids + ids + [self.stop_id] * (ids[-1:] != [self.stop_id])
        return Document(ids, [len(ids)], [TRAINED])


class TemplateEncoder(Encoder):
    """Trains each answer as the chat template renders it."""

    def __init__(self, tokenizer: Tokenizer, options: EncodingOptions) -> None:
        self._arguments = option_arguments(options.chat_template_kwargs or ())
        self._train_header = options.train_header
        self._branching = options.train_turns != "rendered"
        self.chats = ChatEncoder(tokenizer, options.train_header, self._arguments)
        self._chats_with = lru_cache(_SETTINGS_KEPT)(self._learn)
        template = self.chats.template
        for name in self._arguments:
            if not (template.reads(name) or options.is_lenient("chat_template_kwargs")):
                raise InputError(f"--chat-template-kwargs: the chat template never reads {name}; remove it")
        super().__init__(tokenizer, template.ids, template.end_id, template.text)

    def _learn(self, arguments: str) -> ChatEncoder:
        """A row's arguments may change how the template frames a turn."""
        try:
            return ChatEncoder(self.tokenizer, self._train_header, self._arguments | json.loads(arguments))
        except InputError as error:
            raise InvalidRow(f"with the row's chat_template_kwargs, {error}") from None

    def document(self, record: Record, folder: Path, note: Note) -> Document:
        return build_document(record, self._sides(record, note))

    def _sides(self, record: Record, note: Note) -> list[list[Tokens]]:
        chats = self.chats
        if arguments := record.get("chat_template_kwargs"):
            chats = self._chats_with(json.dumps(arguments, default=str))
            if not all(map(chats.template.reads, arguments)):
                note("the chat template never reads one of the row's chat_template_kwargs")
        is_pair = "chosen" in record
        if {"role": "user", "content": ""} in record["prompt" if is_pair else "messages"]:
            note("a user turn is empty")
        sides = []
        for messages in _conversations(record):
            if not self.takes_media:
                _refuse_media(messages, "this model reads text only")
            wanted = _trained_answers(record, messages)
            tools = record.get("tools")
            side = []
            for chat, turns, trained in render_checked(
                chats, messages, tools, note, wanted, branching=self._branching
            ):
                if chat.frame is not chat.text:
                    note(_SPELLED)
                ids, ranges = chats.tokenize(chat)
                items = len(media_in(messages[:turns])) if self.takes_media else 0
                side.append(Tokens(ids, [ranges[number] for number in trained], items))
            sides.append(side)
        return sides


class SeparatorEncoder(Encoder):
    """Plain text holds its own separators. Turns become Pai's `sep prompt sep answer end-of-text`."""

    separator: int

    def __init__(self, tokenizer: Tokenizer, separator: int, only_last: bool = False) -> None:
        self._only_last = only_last
        stop_id = end_of_text_id(tokenizer)
        super().__init__(tokenizer, [separator, stop_id], stop_id, separator=separator)

    def _from_text(self, text: str) -> Document:
        ids = encode(self.tokenizer, text).ids
        if not any(start < end for start, end in after_separators(ids, self.separator)):
            raise UselessRow("nothing follows the separator")
        if ids[-1] != self.stop_id:
            ids.append(self.stop_id)
        answers = after_separators(ids, self.separator)
        return documents.from_ranges(ids, answers[-1:] if self._only_last else answers)

    def _join(self, messages: list[Message], trained: list[int]) -> Tokens:
        ids: list[int] = []
        ranges = []
        prompt: list[str] = []
        for message in messages:
            if message["role"] != "assistant":
                prompt.append(message["content"])
                continue
            ids += [self.separator, *encode(self.tokenizer, "\n".join(prompt)).ids, self.separator]
            prompt.clear()
            start = len(ids)
            ids += [*encode(self.tokenizer, with_reasoning_inline(message)["content"]).ids, self.stop_id]
            ranges.append((start, len(ids)))
        return Tokens(ids, [ranges[number] for number in trained])

    def document(self, record: Record, folder: Path, note: Note) -> Document:
        if "text" in record:
            return self._from_text(record["text"])
        conversations = _conversations(record)
        turns = [message for messages in conversations for message in messages]
        _refuse_media(turns, "--sep-token reads text only")
        if "tools" in record or any("tool_calls" in message for message in turns):
            raise InvalidRow("tools need a chat template; remove --sep-token")
        if "chat_template_kwargs" in record:
            raise InvalidRow("chat_template_kwargs need a chat template; remove --sep-token")
        if any("reasoning_content" in message for message in turns):
            note("reasoning is trained as a <think> block before its reply")
        return build_document(
            record, [[self._join(own, _trained_answers(record, own))] for own in conversations]
        )
