"""Turns canonical records into documents: by chat template, by separator, or as plain text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.data.chat import Chat, ChatEncoder
from megatron_ext.data.dialects import Record, is_trained
from megatron_ext.data.documents import TRAINED, Document, Range, after_separators, from_answers, from_ranges
from megatron_ext.data.messages import Message
from megatron_ext.data.report import InvalidRow, Report, UselessRow
from megatron_ext.data.tokenizer import Tokenizer, end_of_text_id
from megatron_ext.data.words import WordCache

Note = Callable[[str], None]

_SPELLED = "the text spells a special token or a turn's header; it is tokenized as written and moves no mask"
_HIDDEN_CALLS = "the chat template omits tool calls, so those turns are untrained; try --chat-template chatml"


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
            except (InvalidRow, UselessRow) as problem:
                report.reject(problem, f"{path}:{line}")
                continue
            for note in dict.fromkeys(notes):
                report.add("noted", note, f"{path}:{line}")
            pending.append((line, state, slice(len(texts), len(texts) + len(own))))
            texts += own
        ids = self._words.encode(texts)
        for line, state, place in pending:
            try:
                yield line, self.document(state, ids[place])
            except (InvalidRow, UselessRow) as problem:
                report.reject(problem, f"{path}:{line}")


class TextEncoder(Encoder):
    """A document opens with whatever token the tokenizer itself puts first, and ends with end-of-text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        probe, stop_id = tokenizer.backend_tokenizer.encode("a"), end_of_text_id(tokenizer)
        self._opening = probe.ids[: probe.special_tokens_mask.index(0)]
        super().__init__(tokenizer, [*self._opening, stop_id], stop_id)

    def texts(self, record: Record, note: Note) -> tuple[list[str], None]:
        return [record["text"]], None

    def document(self, state: None, ids: list[list[int]]) -> Document:
        tokens = self._opening + ids[0] + [self.stop_id] * (ids[0][-1:] != [self.stop_id])
        return Document(tokens, [len(tokens)], [TRAINED])


class TemplateEncoder(Encoder):
    def __init__(self, tokenizer: Tokenizer, train_header: bool) -> None:
        self.chats = ChatEncoder(tokenizer, train_header)
        template = self.chats.template
        super().__init__(tokenizer, template.ids, template.end_id, template.text)

    def texts(self, record: Record, note: Note) -> tuple[list[str], list[Chat]]:
        template, tools = self.chats.template, record.get("tools")
        refusal = None if self.takes_media else "this model reads text only"
        chats = [self.chats.render(messages, tools) for messages in _conversations(record, refusal)]
        if {"role": "user", "content": ""} in record["messages" if "messages" in record else "prompt"]:
            note("a user turn is empty")
        if tools and not template.shows_tools:
            note("the chat template leaves out `tools`; --chat-template chatml shows them")
        for chat in chats:
            if chat.frame is not chat.text:
                note(_SPELLED)
            for answer in chat.answers:
                if "tool_calls" in answer and not template.shows_calls:
                    note(_HIDDEN_CALLS)
                if "reasoning_content" in answer and not template.shows_reasoning:
                    note(
                        "the chat template leaves out `reasoning_content`; put it in the content to train it"
                    )
        return [chat.text for chat in chats], chats

    def _trains(self, answer: Message) -> bool:
        return is_trained(answer) and ("tool_calls" not in answer or self.chats.template.shows_calls)

    def document(self, state: list[Chat], ids: list[list[int]]) -> Document:
        ranges = [self.chats.answer_ranges(chat, tokens) for chat, tokens in zip(state, ids, strict=True)]
        if len(state) == 1:
            turns = zip(ranges[0], state[0].answers, strict=True)
            return from_ranges(ids[0], [span for span, answer in turns if self._trains(answer)])
        if not all(self._trains(chat.answers[-1]) for chat in state):
            raise UselessRow("an answer is a tool call, which the chat template leaves out")
        return from_answers(ids[0], ranges[0][-1], ids[1], ranges[1][-1])


class SeparatorEncoder(Encoder):
    """Plain text holds its own separators. Turns become Pai's `sep prompt sep answer end-of-text`."""

    def __init__(self, tokenizer: Tokenizer, separator: int) -> None:
        self.separator = separator
        super().__init__(tokenizer, [separator, end_of_text_id(tokenizer)], end_of_text_id(tokenizer))

    def texts(self, record: Record, note: Note) -> tuple[list[str], list[list[bool]] | None]:
        if "text" in record:
            return [record["text"]], None
        texts, trained = [], []  # a prompt and an answer for each assistant turn
        for messages in _conversations(record, "--sep-token reads text only"):
            if "tools" in record or any("tool_calls" in message for message in messages):
                raise InvalidRow("tools need a chat template; remove --sep-token")
            prompt: list[str] = []
            trained.append([is_trained(message) for message in messages if message["role"] == "assistant"])
            for message in messages:
                if message["role"] == "assistant":
                    texts += ["\n".join(prompt), message["content"]]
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
