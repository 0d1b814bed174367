"""Turn canonical records into documents: by a chat template, by a separator, or as plain text."""

import json
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from megatron_ext.data.records.parts import Message, Record, is_trained, loss_weight_of, media_in
from megatron_ext.data.records.reasoning import with_reasoning_inline
from megatron_ext.data.records.template_arguments import option_arguments
from megatron_ext.data.report import InvalidRow, Note, UselessRow
from megatron_ext.data.tokenize import documents
from megatron_ext.data.tokenize.branches import tokenize_tree
from megatron_ext.data.tokenize.chat.encoder import ChatEncoder
from megatron_ext.data.tokenize.chat.rendering import Conversation, RenderedTree
from megatron_ext.data.tokenize.chat.template import is_only_text
from megatron_ext.data.tokenize.documents import Tokens, after_separators
from megatron_ext.data.tokenize.spans import TRAINED, UNDESIRABLE, Document
from megatron_ext.data.tokenize.tokenizer import Tokenizer, bos_ids, encode, end_of_text_id
from megatron_ext.data.tokenize.weighing import Weigher
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.errors import InputError
from megatron_ext.util.text import quote

_SPELLS_CONTROL = (
    "the text spells a special token or a turn's header; it is tokenized as written and moves no mask"
)
_STOPS_AT_ANSWER = (
    "the turns after the last trained answer are not trained, since they make the chat template rewrite it; "
    "--train-turns rendered trains them"
)
_CALLS_NOT_WEIGHED = "--loss-scale finds none of its markers in a tool call as this chat template writes it"
_SETTINGS_KEPT = 64  # distinct template arguments whose framing is remembered


def _conversations(record: Record) -> list[list[Message]]:
    if "messages" in record:
        return [record["messages"]]
    return [record["prompt"] + record["chosen"], record["prompt"] + record["rejected"]]


def _trained_answers(record: Record, messages: list[Message]) -> list[int]:
    """Return the numbers of a conversation's trained answers. Answers in a pair's prompt are context."""
    answers = [(index, turn) for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    first = len(record.get("prompt", ()))
    return [number for number, (index, turn) in enumerate(answers) if index >= first and is_trained(turn)]


# Finishes a document, and may still raise `InvalidRow` or `UselessRow`.
PendingDocument = Callable[[], Document]


# Puts a conversation's media items in its document. The slice says which of the row's items the document holds.
PlaceMedia = Callable[[Document, slice], Document]


def _document(tokens: Tokens, place_media: PlaceMedia | None, earlier_items: int = 0) -> Document:
    document = documents.from_ranges(tokens.ids, tokens.trained, tokens.weights)
    return place_media(document, slice(earlier_items, tokens.media_items)) if place_media else document


def _side_documents(side: list[Tokens], place_media: PlaceMedia | None) -> list[tuple[int, Document]]:
    """Return each conversation's count of tokens shared with the trunk, once media are inserted, and its document."""
    trunk, *branches = side
    whole = _document(trunk, place_media)
    ends = list({branch.ids[0] for branch in branches if branch.fork})
    before, after = (np.flatnonzero(np.isin(ids, ends))[::-1].tolist() for ids in (trunk.ids, whole.ids))
    moved = dict(zip(before, after, strict=False))
    starts = [item.start for item in whole.media]
    found = [(0, whole)]
    for branch in branches:
        fork = moved[branch.fork] if branch.fork else 0
        found.append((fork, _document(branch, place_media, bisect_left(starts, fork))))
    return found


def build_document(
    record: Record, sides: list[list[Tokens]], place_media: PlaceMedia | None = None
) -> Document:
    """Join the tokenized conversations of a record's one or two sides into the document that shards store."""
    if len(sides) == 1 and len(sides[0]) == 1:
        document = _document(sides[0][0], place_media)
    elif max(map(len, (*sides, record.get("chosen", ()), record.get("rejected", ())))) == 1:
        (chosen,), (rejected,) = sides
        document = documents.from_pair(chosen.ids, chosen.trained[-1], rejected.ids, rejected.trained[-1])
        if place_media:
            document = place_media(document, slice(chosen.media_items))
    else:
        document = documents.from_conversations([_side_documents(side, place_media) for side in sides])
    if record.get("label") is False:
        document.modes[0] |= UNDESIRABLE
    return document


def refuse_media(messages: list[Message], because: str) -> None:
    media = media_in(messages)
    if media:
        raise InvalidRow(f"the row has {media[0]['type']} input, and {because}")


@dataclass
class Encoder(ABC):
    """An encoder tokenizes records by one method, such as a chat template. The shards' manifest records its fields."""

    tokenizer: Tokenizer
    extra_ids: list[int]  # the tokens that it adds to the rows' text
    stop_id: int
    chat_template: str | None = None
    separator: int | None = None
    call_stop_id: int | None = None
    takes_media = False

    @property
    def stop_ids(self) -> list[int]:
        if self.call_stop_id in (None, self.stop_id):
            return [self.stop_id]
        return [self.stop_id, self.call_stop_id]

    @abstractmethod
    def document(self, record: Record, folder: Path, note: Note) -> Document:
        """Tokenize a record whose media paths start in `folder`. Raise `InvalidRow` or `UselessRow`."""

    def start_document(self, record: Record, folder: Path, note: Note) -> PendingDocument:
        """Begin a record's document. Beginning many before finishing any lets the tokenizer take batches."""
        document = self.document(record, folder, note)
        return lambda: document


class TextEncoder(Encoder):
    """A text encoder trains every token, from any that the tokenizer puts first to the end-of-text token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bos_ids = bos_ids(tokenizer)
        stop_id = end_of_text_id(tokenizer)
        super().__init__(tokenizer, [*self._bos_ids, stop_id], stop_id)

    def document(self, record: Record, folder: Path, note: Note) -> Document:
        if not isinstance(record["text"], str):
            because = "this model reads text only; --columns image= audio= video= trains the text alone"
            refuse_media([{"content": record["text"]}], because)
        ids = encode(self.tokenizer, record["text"]).ids
        if ids[-1:] != [self.stop_id]:
            ids.append(self.stop_id)
        ids = self._bos_ids + ids
        weights = [loss_weight_of(record)] if "loss_weight" in record else None
        return Document(ids, [len(ids)], [TRAINED], weights=weights)


class TemplateEncoder(Encoder):
    def __init__(self, tokenizer: Tokenizer, options: EncodingOptions) -> None:
        self._arguments = option_arguments(options.chat_template_kwargs or ())
        self._options = options
        self._branching = options.train_turns != "rendered"
        self._has_rules = bool(options.loss_rules)
        self.chats = ChatEncoder(tokenizer, options, self._arguments)
        self._chats_with = lru_cache(_SETTINGS_KEPT)(self._learn)
        template = self.chats.template
        for name in self._arguments:
            if not (template.reads(name) or options.is_lenient("chat_template_kwargs")):
                raise InputError(f"--chat-template-kwargs: the chat template never reads {name}; remove it")
        super().__init__(tokenizer, template.ids, template.id_of(template.end), template.text)
        self.call_stop_id = template.id_of(template.call_end)

    def _learn(self, arguments: str) -> ChatEncoder:
        """Probe the template with a row's arguments, which may change how it frames a turn."""
        try:
            return ChatEncoder(self.tokenizer, self._options, self._arguments | json.loads(arguments))
        except InputError as error:
            raise InvalidRow(f"with the row's chat_template_kwargs, {error}") from None

    def document(self, record: Record, folder: Path, note: Note) -> Document:
        return self.start_document(record, folder, note)()

    def start_document(self, record: Record, folder: Path, note: Note) -> PendingDocument:
        sides = self._sides(record, note)
        return lambda: build_document(record, sides())

    def chats_for(self, record: Record, note: Note) -> ChatEncoder:
        """Return the encoder that renders with a record's own template arguments."""
        chats = self.chats
        arguments = record.get("chat_template_kwargs")
        if arguments:
            chats = self._chats_with(json.dumps(arguments, default=str))
            for name in arguments:
                if not chats.template.reads(name):
                    note(
                        f"the chat template never reads one of the row's chat_template_kwargs, {quote(name)}"
                    )
        return chats

    def _sides(self, record: Record, note: Note) -> Callable[[], list[list[Tokens]]]:
        """Render each side of a record, and return the function that tokenizes them."""
        chats = self.chats_for(record, note)
        is_pair = "chosen" in record
        if {"role": "user", "content": ""} in record["prompt" if is_pair else "messages"]:
            note("a user turn is empty")
        sides = [self._side(chats, record, turns, note) for turns in _conversations(record)]
        return lambda: [tokenize() for tokenize in sides]

    def _side(
        self, chats: ChatEncoder, record: Record, messages: list[Message], note: Note
    ) -> Callable[[], list[Tokens]]:
        """Render one conversation, and return the function that tokenizes its trunk and its branches."""
        is_plain = all(map(is_only_text, messages))
        if not self.takes_media and not is_plain:
            refuse_media(messages, "this model reads text only")
        wanted = _trained_answers(record, messages)
        if not wanted:
            raise UselessRow("no token is trained")
        weigher = None
        is_weighted = not is_plain and any("loss_weight" in turn for turn in messages)
        if is_weighted or self._has_rules or self._options.train_on_prompt:
            weigher = Weigher(chats, self._options, messages, record.get("prompt_loss_weight", 1.0))
            messages = [{key: turn[key] for key in turn if key != "loss_weight"} for turn in messages]
        conversation = Conversation(chats, messages, record.get("tools"), note)
        if conversation.spells_control:
            note(_SPELLS_CONTROL)
        tree = conversation.tree(wanted, branching=self._branching)
        if self._options.train_on_prompt and tree.turns < len(messages):
            note(_STOPS_AT_ANSWER)
        if weigher and weigher.misses_a_call(tree.trunk, wanted):
            note(_CALLS_NOT_WEIGHED)
        if not self._has_rules:  # a rule may need offsets, which the call for a batch does not give
            chats.expect(tree.trunk)
        return partial(self._tokens, chats, messages, tree, weigher)

    def _tokens(
        self, chats: ChatEncoder, messages: list[Message], tree: RenderedTree, weigher: Weigher | None
    ) -> list[Tokens]:
        side = tokenize_tree(chats, tree, weigher)
        if not self.takes_media or not media_in(messages):
            return side
        items = list(accumulate(len(media_in([turn])) for turn in messages))
        return [tokens._replace(media_items=items[tokens.turns - 1]) for tokens in side]


class SeparatorEncoder(Encoder):
    """A separator encoder lays turns out as Pai does: `sep prompt sep answer end-of-text`.

    A record of plain text must hold its separators already.
    """

    separator: int

    def __init__(self, tokenizer: Tokenizer, separator: int, only_last: bool = False) -> None:
        self._only_last = only_last
        stop_id = end_of_text_id(tokenizer)
        super().__init__(tokenizer, [separator, stop_id], stop_id, separator=separator)

    def _from_text(self, text: str, weight: float) -> Document:
        ids = encode(self.tokenizer, text).ids
        if not any(start < end for start, end in after_separators(ids, self.separator)):
            raise UselessRow("nothing follows the separator")
        if ids[-1] != self.stop_id:
            ids.append(self.stop_id)
        answers = after_separators(ids, self.separator)
        if self._only_last:
            answers = answers[-1:]
        return documents.from_ranges(ids, answers, [weight] * len(answers))

    def _join(self, messages: list[Message], trained: list[int]) -> Tokens:
        ids: list[int] = []
        ranges = []
        weights = []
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
            weights.append(loss_weight_of(message))
        return Tokens(ids, [ranges[number] for number in trained], [weights[number] for number in trained])

    def document(self, record: Record, folder: Path, note: Note) -> Document:
        if "text" in record:
            return self._from_text(record["text"], loss_weight_of(record))
        conversations = _conversations(record)
        turns = [message for messages in conversations for message in messages]
        refuse_media(turns, "--sep-token reads text only")
        if "tools" in record or any("tool_calls" in message for message in turns):
            raise InvalidRow("tools need a chat template; remove --sep-token")
        if "chat_template_kwargs" in record:
            raise InvalidRow("chat_template_kwargs need a chat template; remove --sep-token")
        if any("reasoning_content" in message for message in turns):
            note("reasoning is trained as a <think> block before its reply")
        return build_document(
            record, [[self._join(side, _trained_answers(record, side))] for side in conversations]
        )
