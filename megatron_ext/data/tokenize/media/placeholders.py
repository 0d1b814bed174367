"""Encode conversations and plain text with media. An item's placeholder is repeated for each of its features."""

from bisect import bisect_right
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, takewhile
from pathlib import Path

from megatron_ext.data.media.modalities import Media, MediaFormat
from megatron_ext.data.records.media.tags import LiteralTags, parts_at_tags
from megatron_ext.data.records.parts import (
    TURN_KEYS,
    Message,
    Part,
    Record,
    join_parts,
    media_in,
    parts_of,
    text_of,
)
from megatron_ext.data.report import InvalidRow, Note, count_of
from megatron_ext.data.tokenize.documents import Tokens, from_ranges, token_weights, weighted_ranges
from megatron_ext.data.tokenize.media.grounding import Grounding
from megatron_ext.data.tokenize.media.measuring import RowMedia
from megatron_ext.data.tokenize.model import placeholder_texts
from megatron_ext.data.tokenize.record_encoder import (
    PendingDocument,
    TemplateEncoder,
    TextEncoder,
    build_document,
)
from megatron_ext.data.tokenize.spans import CONTEXT, Document
from megatron_ext.data.tokenize.tokenizer import Tokenizer, encode
from megatron_ext.options.data import EncodingOptions


@lru_cache(1)
def _added_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return frozenset(tokenizer.backend_tokenizer.get_added_tokens_decoder())


def _followed_by(ids: list[int], most: int, text: str, tokenizer: Tokenizer) -> list[int]:
    """Append `text` to `ids`, re-tokenizing up to `most` trailing non-special tokens with it so that they can merge."""
    backend = tokenizer.backend_tokenizer
    added = _added_ids(tokenizer)
    count = sum(1 for _ in takewhile(lambda token: token not in added, ids[::-1][:most]))
    kept = len(ids) - count
    return ids[:kept] + encode(tokenizer, backend.decode(ids[kept:]) + text).ids


def expand(
    document: Document, media: list[Media], tokenizer: Tokenizer, *, in_context: bool = False
) -> Document:
    """Replace each media placeholder in a document by its item's tokens.

    `media` are in the row's order. A template may move an item, but not past another of its kind. With
    `in_context`, an item in a trained span is refused.
    """
    ids = document.ids
    form = media[0].format
    found = list[tuple[int, Media]]()
    for kind, tokens in form.tokens.items():
        of_kind = [item for item in media if item.kind == kind]
        placeholder = form.placeholder(kind)
        starts = [index - len(tokens) // 2 for index, token in enumerate(ids) if token == placeholder]
        opened = sum(form.tokens[item.kind][0] == tokens[0] for item in media)
        framed = all(tuple(ids[start : start + len(tokens)]) == tokens for start in starts)
        if len(starts) != len(of_kind) or ids.count(tokens[0]) != opened or not framed:
            text = placeholder_texts(tokenizer, form).get(kind, kind)
            raise InvalidRow(
                f"the row has {count_of(len(of_kind), kind)}, and its tokens hold {text} another number of times; "
                "remove those tokens from its text, and check that each is one token of the tokenizer"
            )
        found += zip(starts, of_kind, strict=True)
    ends = list(accumulate(document.lengths))
    lengths = list(document.lengths)
    placed = []
    expanded: list[int] = []
    done = 0
    for start, item in sorted(found, key=lambda entry: entry[0]):
        span = bisect_right(ends, start)
        written = len(form.tokens[item.kind])
        if (in_context and document.modes[span] != CONTEXT) or start + written > ends[span]:
            raise InvalidRow(f"the chat template puts the {item.kind} among the trained tokens")
        (lead, first), *later = form.pieces(item)
        before = ids[done:start]
        if lead:  # it may merge with the row's text, though never across the edge of a span
            in_span = min(len(before), start - (ends[span] - document.lengths[span]))
            before = _followed_by(before, in_span, lead, tokenizer)
        inside = first.tolist()
        for text, run in later:
            inside += [*encode(tokenizer, text).ids, *run.tolist()]
        placed.append(replace(item, start=len(expanded) + len(before), placed_length=len(inside)))
        expanded += before + inside
        lengths[span] += len(before) + len(inside) - (start + written - done)
        done = start + written
    return Document(expanded + ids[done:], lengths, document.modes, tuple(placed), document.weights)


def _first_token(ids: list[int], item: Media, tokenizer: Tokenizer) -> int:
    """Return where a media item starts, counting text that leads it, such as a video's first timestamp."""
    lead = item.format.pieces(item)[0][0]
    start = item.start
    while lead not in tokenizer.backend_tokenizer.decode(ids[start : item.start]) and start:
        start -= 1
    return start


def with_media_untrained(document: Document, tokenizer: Tokenizer) -> Document:
    """Return a document with its media items' tokens untrained, including their markers and timestamps.

    Items with no text between them share one span, so that no window parts them.
    """
    weights = token_weights(document.lengths, document.modes, document.weights or [1] * len(document.modes))
    for item in document.media:
        weights[_first_token(document.ids, item, tokenizer) : item.start + item.length] = 0
    masked = from_ranges(document.ids, *weighted_ranges(weights), first_target=0)
    return masked._replace(media=document.media)


def _without_paths(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    if message["role"] == "assistant":
        raise InvalidRow("an assistant turn holds media, and these models write only text")
    parts = [part if part["type"] == "text" else {"type": part["type"]} for part in message["content"]]
    return message | {"content": parts}


def _images_at_tags(message: Message, tag: str) -> Message:
    """Return a turn with an image at each `tag` in its text, in place of the images that it had."""
    if message["role"] == "assistant":
        return message
    first, *others = "".join(part.get("text", "") for part in parts_of(message)).split(tag)
    parts: list[Part] = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image", "tagged": True}, {"type": "text", "text": text}]
    return message | {"content": join_parts(parts)}


class MediaEncoder(TemplateEncoder):
    """A media encoder is a template encoder that also measures each file, and inserts its placeholders."""

    takes_media = True

    def __init__(
        self, tokenizer: Tokenizer, form: MediaFormat, options: EncodingOptions, bos_ids: list[int]
    ) -> None:
        super().__init__(tokenizer, options)
        self._bos_ids = bos_ids  # these come before the template's text
        self._form = form
        self._media = RowMedia(tokenizer, form, options)
        self._grounding = Grounding(form, self._media.placeholders, options)
        self.extra_ids = [*self.extra_ids, *self._media.extra_ids]

    def measured(self, record: Record, folder: Path, note: Note) -> tuple[Record, list[Media]]:
        """Return a record with its boxes as the model writes them, and its media items."""
        record, media = self._media.measure(record, folder, note)
        return self._grounding.applied(record, media, note), media

    def for_template(self, record: Record, media: list[Media]) -> Record:
        """Return a measured record with media parts as a chat template takes them."""
        turns = {key: list(map(_without_paths, record[key])) for key in TURN_KEYS if key in record}
        tag = self._form.image_tag
        asked = (turn for turn in turns.get("messages") or turns["prompt"] if turn["role"] != "assistant")
        tags = sum(text_of(turn).count(tag) for turn in asked) if tag else 0
        if tag and tags:
            if tags != len(media):
                raise InvalidRow(
                    f"{count_of(tags, f'{tag} placeholder')} but {count_of(len(media), 'image')}"
                )
            turns = {key: [_images_at_tags(turn, tag) for turn in side] for key, side in turns.items()}
        return record | turns

    def start_document(self, record: Record, folder: Path, note: Note) -> PendingDocument:
        record, media = self.measured(record, folder, note)
        record = self.for_template(record, media)
        tokenized = self._sides(record, note)

        def document() -> Document:
            sides = tokenized()
            self._check_system_media(record.get("messages") or record["prompt"], sides[0][0])
            if self._bos_ids:
                sides = [list(map(self._after_bos, side)) for side in sides]
            return build_document(record, sides, partial(self._place_media, media))

        return document

    def prompt_document(self, turns: list[Message], ids: list[int], media: list[Media]) -> Document:
        """Return the untrained document of a prompt's rendered `turns`, with its media placed."""
        self._check_system_media(turns, Tokens(ids, [], media_items=len(media)))
        ids = self._bos_ids + ids
        document = Document(ids, [len(ids)], [CONTEXT])
        return expand(document, media, self.tokenizer) if media else document

    def _check_system_media(self, turns: list[Message], whole: Tokens) -> None:
        for part in media_in([turn for turn in turns if turn["role"] == "system"]):
            kind = part["type"]
            items = sum(item["type"] == kind for item in media_in(turns)[: whole.media_items])
            if whole.ids.count(self._form.placeholder(kind)) < items:
                raise InvalidRow(
                    f"the chat template leaves out the {kind} in the system turn; move it to a user turn"
                )

    def _after_bos(self, tokens: Tokens) -> Tokens:
        """Prepend the processor's BOS tokens to a conversation. For a branch, only shift where it leaves the trunk."""
        shift = len(self._bos_ids)
        if tokens.fork:
            return tokens._replace(fork=tokens.fork + shift)
        trained = [(start + shift, end + shift) for start, end in tokens.trained]
        return tokens._replace(ids=self._bos_ids + tokens.ids, trained=trained)

    def _place_media(self, media: list[Media], document: Document, items: slice) -> Document:
        if not media[items]:
            return document
        if self._options.train_on_prompt:
            return with_media_untrained(expand(document, media[items], self.tokenizer), self.tokenizer)
        return expand(document, media[items], self.tokenizer, in_context=True)


class MediaTextEncoder(TextEncoder):
    """A media text encoder reads plain text for a multimodal model. Text without media is encoded as usual."""

    def __init__(self, tokenizer: Tokenizer, form: MediaFormat, options: EncodingOptions) -> None:
        super().__init__(tokenizer)
        self._form = form
        self._options = options
        self._media = RowMedia(tokenizer, form, options)
        self._grounding = Grounding(form, self._media.placeholders, options)

    def document(self, record: Record, folder: Path, note: Note) -> Document:
        if isinstance(record["text"], str):
            return super().document(record, folder, note)
        turn = {"role": "user", "content": record["text"]}
        tag = self._form.image_tag
        if tag and tag not in LiteralTags.of(record, self._options):
            turn = parts_at_tags(turn, tag, "image")
            if any(part.get("path", "") is None for part in parts_of(turn)):
                raise InvalidRow(f"the text has {tag} and the row has no image")
        as_turn = {key: value for key, value in record.items() if key != "text"} | {"messages": [turn]}
        as_turn, media = self._media.measure(as_turn, folder, note)
        (turn,) = self._grounding.applied(as_turn, media, note)["messages"]
        placeholders = self._media.placeholders
        text = "".join(placeholders.get(part["type"]) or part["text"] for part in parts_of(turn))
        document = super().document(record | {"text": text}, folder, note)
        return with_media_untrained(expand(document, media, self.tokenizer), self.tokenizer)
