"""Tokenize a record up to where the model starts to answer, as serving does."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from megatron_ext.data.media.modalities import Media
from megatron_ext.data.prompts.records import PROMPT, SOLUTION, is_filled
from megatron_ext.data.prompts.rows import PromptRow
from megatron_ext.data.read.keys import plain_name
from megatron_ext.data.records.dialects import RecordReader
from megatron_ext.data.records.kinds import CONVERSATION, TEXT
from megatron_ext.data.records.parts import Message, Part, Record, files_of, is_blank, media_in, parts_of
from megatron_ext.data.report import InvalidRow, Note
from megatron_ext.data.shards.building import ShardBuilder
from megatron_ext.data.tokenize.chat.coverage import check_context
from megatron_ext.data.tokenize.chat.encoder import ChatEncoder
from megatron_ext.data.tokenize.chat.turn_format import REPLY, block_in
from megatron_ext.data.tokenize.documents import after_separators
from megatron_ext.data.tokenize.media.measuring import absolute_path
from megatron_ext.data.tokenize.media.placeholders import MediaEncoder
from megatron_ext.data.tokenize.model import TargetModel, placeholder_texts
from megatron_ext.data.tokenize.record_encoder import Encoder, TemplateEncoder, refuse_media
from megatron_ext.data.tokenize.spans import CONTEXT, TRAINED, Document
from megatron_ext.data.tokenize.tokenizer import encode
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject

_WEIGHTS = ("weight", "loss_weight")


class EncodedPrompt(NamedTuple):
    """An encoded prompt is a document of one untrained span, and its row, which has no number or place yet."""

    document: Document
    row: PromptRow


def untrained(ids: list[int], media: tuple[Media, ...] = ()) -> Document:
    if not ids:
        raise InvalidRow("the prompt has no tokens")
    return Document(ids, [len(ids)], [CONTEXT], media)


def with_solution(columns: JsonObject, reference: Message | None) -> JsonObject:
    """Return a row's columns with `solution`: the row's own if it is filled, or else the reference's text."""
    for name, value in columns.items():
        if plain_name(name) == SOLUTION and is_filled(value):
            return columns | {SOLUTION: value}
    if reference is None:
        return columns
    return columns | {SOLUTION: "".join(part.get("text", "") for part in parts_of(reference))}


def _without_weights(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key not in _WEIGHTS}


def _split(record: Record) -> tuple[list[Message], Message | None]:
    """Return a record's turns before its last answer, and that answer. A pair's is its first chosen turn."""
    turns = record["messages"] if "messages" in record else [*record["prompt"], record["chosen"][0]]
    turns = list(map(_without_weights, turns))
    if turns[-1]["role"] != "assistant":
        return turns, None
    if len(turns) == 1:
        raise InvalidRow("the row has an answer and no prompt")
    return turns[:-1], turns[-1]


def _reference(answer: Message | None, record: Record) -> Message | None:
    """Return a row's last answer with its reasoning apart, or None if it is empty or labelled as bad."""
    if answer is None or is_blank(answer) or record.get("label") is False:
        return None
    block = block_in(answer["content"]) if isinstance(answer["content"], str) else None
    if block is None or "reasoning_content" in answer:
        return answer
    thought, reply = block
    if not thought.strip():
        return answer | {"content": reply}
    return answer | {"content": reply, "reasoning_content": thought}


def _located(part: Part, folder: Path) -> Part:
    paths = list(map(absolute_path, files_of(part, folder)))
    return part | {"path": paths if isinstance(part["path"], list) else paths[0]}


def _with_paths(given: Message, measured: Message, folder: Path) -> Message:
    """Return a measured turn with all the media parts that it was given, by their absolute paths.

    Measuring converts the boxes in a turn's text, but also takes out a sound that belongs to a video.
    """
    if isinstance(given["content"], str):
        return measured
    texts: Iterator[Part] = (part for part in parts_of(measured) if part["type"] == "text")
    parts = [next(texts) if part["type"] == "text" else _located(part, folder) for part in given["content"]]
    return measured | {"content": parts}


def _rendered_ids(chats: ChatEncoder, turns: list[Message], record: Record, encoder: Encoder) -> list[int]:
    """Tokenize turns with the generation prompt, and refuse them if the template leaves any of them out."""
    template = chats.template
    tools = record.get("tools")
    turns = template.turn_format.settled(turns)
    answered = [*turns, REPLY]
    chat = chats.render(answered, tools)
    check_context(template, chat, answered, tools, len(chat.answers) - 1)
    return encode(encoder.tokenizer, template.render(turns, tools, prompt=True)).ids


@dataclass
class PromptEncoder:
    """A prompt encoder tokenizes conversations and plain texts with the encoders that train them."""

    options: EncodingOptions
    model: TargetModel
    _encoders: dict[bool, Encoder] = field(default_factory=dict)

    @cached_property
    def reader(self) -> RecordReader:
        reader = PROMPT.reader(self.options)
        if self.model.media_format and self.options.sep_token is None:
            reader.media_kinds = tuple(self.model.media_format.tokens)
        return reader

    def encoder(self, *, of_text: bool) -> Encoder:
        """Return the encoder of plain text or of conversations. Only the second needs a chat template."""
        if of_text not in self._encoders:
            options = self.options
            if not (of_text or options.sep_token or self.model.tokenizer.chat_template):
                raise InputError(
                    "this model has no chat template, as is usual for base models",
                    "pass --chat-template chatml, llama3, plain, or a Jinja file, or continue the prompts as "
                    "plain text, as with --columns text=prompt",
                )
            encoder = ShardBuilder(options, TEXT if of_text else CONVERSATION, self.model).encoder
            user = "the chat template" if encoder.chat_template else "the separator or end of text"
            self.model.check_embedded(max(encoder.extra_ids), user)
            self._encoders[of_text] = encoder
        return self._encoders[of_text]

    def _decoded(self, ids: list[int]) -> str:
        return self.model.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _text(self, record: Record, folder: Path, note: Note) -> EncodedPrompt:
        encoder = self.encoder(of_text=True)
        document = encoder.document(record, folder, note)
        text = record["text"]
        if not isinstance(text, str):
            assert self.model.media_format
            shown = placeholder_texts(encoder.tokenizer, self.model.media_format)
            text = "".join(shown.get(part["type"]) or part["text"] for part in text)
        row = PromptRow(0, "", text, None, None, with_solution(record["columns"], None), is_continued=True)
        return EncodedPrompt(untrained(document.ids[:-1], document.media), row)  # without the end of text

    def _separated_text(self, record: Record) -> EncodedPrompt:
        """Tokenize a text that holds the separators of --sep-token, up to the one before its last answer."""
        encoder = self.encoder(of_text=False)
        assert encoder.separator is not None
        refuse_media([{"content": record["text"]}], "--sep-token reads text only")
        ids = encode(encoder.tokenizer, record["text"]).ids
        start, end = after_separators(ids, encoder.separator)[-1]
        answer = self._decoded([token for token in ids[start:end] if token != encoder.stop_id])
        reference = _reference({"role": "assistant", "content": answer}, record)
        columns = with_solution(record["columns"], reference)
        row = PromptRow(0, "", self._decoded(ids[:start]), None, reference, columns)
        return EncodedPrompt(untrained(ids[:start]), row)

    def _separated(self, turns: list[Message], record: Record, folder: Path, note: Note) -> Document:
        answered = {key: record[key] for key in ("tools", "chat_template_kwargs") if key in record}
        document = self.encoder(of_text=False).document(
            answered | {"messages": [*turns, REPLY]}, folder, note
        )
        assert document.modes[-1] == TRAINED
        return untrained(document.ids[: -document.lengths[-1]])

    def _conversation(self, record: Record, folder: Path, note: Note) -> EncodedPrompt:
        encoder = self.encoder(of_text=False)
        turns, answer = _split(record)
        if {"role": "user", "content": ""} in turns:
            note("a user turn is empty")
        settings = {key: record[key] for key in ("literal_tags",) if key in record}
        if not isinstance(encoder, TemplateEncoder):
            document = self._separated(turns, record, folder, note)
        else:
            chats = encoder.chats_for(record, note)
            if chats.template.arguments:
                settings["chat_template_kwargs"] = chats.template.arguments
            if isinstance(encoder, MediaEncoder):
                measured, media = encoder.measured(record, folder, note)
                shown, _ = _split(encoder.for_template(measured, media))
                ids = _rendered_ids(chats, shown, record, encoder)
                document = encoder.prompt_document(shown, ids, media)
                converted, answer = _split(measured)
                turns = [_with_paths(*both, folder) for both in zip(turns, converted, strict=True)]
            else:
                refuse_media(turns, "this model reads text only")
                document = untrained(_rendered_ids(chats, turns, record, encoder))
        if any(part["type"] != "audio" for part in media_in(turns)):
            settings["box_frame"] = "as-written"  # any boxes are now in the model's coordinates
        reference = _reference(answer, record)
        columns = with_solution(record["columns"], reference)
        return EncodedPrompt(
            document, PromptRow(0, "", turns, record.get("tools"), reference, columns, settings)
        )

    def encode(self, record: Record, folder: Path, note: Note) -> EncodedPrompt:
        """Tokenize a `PromptReader`'s record, whose media paths start in `folder`. This may raise `InvalidRow`."""
        if "text" not in record:
            return self._conversation(record, folder, note)
        if self.options.sep_token is not None:
            return self._separated_text(record)
        return self._text(record, folder, note)
