"""Read the columns that all kinds of record share, from a row in any dialect (docs/data.md)."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

from megatron_ext.data.read.columns import Columns, Fields
from megatron_ext.data.read.keys import Audit, list_unread, plain_name
from megatron_ext.data.records.labels import has_kto_columns
from megatron_ext.data.records.loss_weights import (
    apply_row_weight,
    refuse_weighted_turns,
    row_weight,
    train_only_last,
    train_only_last_round,
    weights_not_taken,
)
from megatron_ext.data.records.media.attachments import place_media, share_row_settings
from megatron_ext.data.records.media.unread import refuse_row_ranges, refuse_unread_media
from megatron_ext.data.records.messages import (
    holds_document,
    is_message,
    messages_of,
    transcript_of,
    turns_of,
)
from megatron_ext.data.records.parts import Message, Record, as_text, content_of, is_blank, is_part, turns_in
from megatron_ext.data.records.reasoning import add_reasoning
from megatron_ext.data.records.schemas import as_tools, functions_of, settle_arguments
from megatron_ext.data.records.template_arguments import row_arguments
from megatron_ext.data.report import InvalidRow, Note
from megatron_ext.options.base import flag
from megatron_ext.options.data import EncodingOptions, Task
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

_IDENTITY_OPTIONS = {"{{NAME}}": "model_name", "{{AUTHOR}}": "model_author"}
_WRAPPERS = ("data", "instances", "rows", "records", "examples", "items", "train")


def unknown_shape(fields: Fields, needed: str, example: str) -> InvalidRow:
    found = ", ".join(fields.row) or "none"
    return InvalidRow(
        f"found no {needed} among the columns ({found:.200}); name yours, as in --columns {example}"
    )


def with_system(messages: list[Message], fields: Fields) -> list[Message]:
    system = fields.get("system")
    if system in (None, "", []):
        return messages
    is_parts = isinstance(system, list) and all(map(is_part, system))  # as in Anthropic's requests
    read = content_of if is_parts else as_text
    turn = {"role": "system", "content": read(system, fields.name("system"))}
    if not messages or messages[0]["role"] != "system":
        return [turn, *messages]
    if messages[0] != turn:
        raise InvalidRow(f"{fields.name('system')} and the system turn differ; keep one of them")
    return messages


def is_lone_answer(fields: Fields) -> bool:
    """Return whether a row is ms-swift's older plain text: a `response`, and no column that might be a prompt."""
    weights = fields.names.get("weight", ())
    filled = sum(value not in (None, "") for name, value in fields.row.items() if name not in weights)
    return filled == 1 and fields.filled("response") == "response" and "prompt" not in fields


def _fill_identity(turns: list[Message], fields: Fields, options: EncodingOptions, note: Note) -> None:
    """Fill in the model's name and author, in the rows of ms-swift's self-cognition data.

    Those rows have a `tag` of zh or en. The same braces in any other row are text, such as a template for a letter,
    and ms-swift leaves them too.
    """
    is_tagged = fields.peek("tag") in ("zh", "en")
    if not (is_tagged or options.model_name or options.model_author):
        return
    for placeholder, option in _IDENTITY_OPTIONS.items():
        values = getattr(options, option)
        for turn in turns:
            if not isinstance(turn["content"], str) or placeholder not in turn["content"]:
                continue
            if is_tagged and values:
                value = values[0] if fields.get("tag") == "zh" else values[-1]
                turn["content"] = turn["content"].replace(placeholder, value)
            elif is_tagged:
                raise InvalidRow(
                    f"nothing fills {placeholder} in this row of ms-swift's self-cognition data; give "
                    f"{flag(option)}, or --ignore-keys tag to train the braces as text"
                )
            elif values:
                note(
                    f"{placeholder} is text here, since {flag(option)} fills only rows with a `tag` of zh or en"
                )


class RecordReader(ABC):
    """A record reader turns rows into one kind of canonical record. A subclass implements `_read`."""

    takes_loss_weights = False  # whether a weight may be other than 0 or 1

    def __init__(self, options: EncodingOptions, columns: Columns | None = None) -> None:
        self.options = options
        self.columns = columns or Columns(options.columns or (), options.ignore_keys or ())
        self.audit = Audit(options.ignore_keys or (), trains_prompts=options.train_on_prompt)
        self.media_kinds: Collection[str] = ()  # what the model takes, once the model is known

    @abstractmethod
    def _read(self, fields: Fields, folder: Path, note: Note) -> Record:
        """Return a row's record, or raise `InvalidRow` or `UselessRow`. Media paths start in `folder`."""

    def rows_in(self, value: object) -> list[object]:
        """Return the rows in a JSON value. Pai groups rows in lists, and some exports wrap them in an object."""
        if isinstance(value, dict):
            if value.keys().isdisjoint(_WRAPPERS):
                return [value]
            inner = [value[key] for key in _WRAPPERS if isinstance(value.get(key), list)]
            is_wrapper = len(inner) == 1 and inner[0] and not self.columns.known_fields(value)
            return inner[0] if is_wrapper else [value]
        if isinstance(value, list) and value:
            return [{"messages": value}] if is_message(value[0]) else value
        return [value]

    def suggested_task(self, row: object) -> Task | None:
        if not isinstance(row, dict):
            return None
        fields = self.columns.of(row)
        if "chosen" in fields or "rejected" in fields:
            return "dpo"
        if is_lone_answer(fields) or holds_document(fields.peek("messages")):
            return "pretrain"
        if has_kto_columns(fields):
            return "kto"
        if "messages" in fields or "response" in fields or "prompt" in fields:
            return "sft"
        if "text" in fields:
            return "pretrain" if self.options.sep_token is None else "sft"
        return None

    def _fields(self, row: JsonObject) -> Fields:
        return self.columns.of(row)

    def record(self, row: object, folder: Path, note: Note = lambda _: None, given: object = None) -> Record:
        """Return a row's canonical record. `given` is the row before dataset_info.json took any columns away."""
        if not isinstance(row, dict):
            raise InvalidRow(f"a row must be a JSON object, not {quote(row)}")
        if isinstance(row.get("input"), dict) and "messages" in row["input"]:  # OpenAI's preference format
            row = {**row, "input": None, **row["input"]}
        fields = self._fields(row)
        weight = row_weight(fields)
        if weight != 1 and not self.takes_loss_weights:
            fix = "weigh whole files with --data-weights, or ignore the column with --columns weight="
            raise weights_not_taken(fields.name("weight"), weight, fix)
        with self.audit:
            record = self._read(fields, folder, note)
            if weight != 1:
                apply_row_weight(record, weight, fields, note)
            if unread := fields.unread():
                refuse_row_ranges(record, unread, self.audit.ignored)
                list_unread(unread, "row", self.columns.turned_off)
        if self.media_kinds:
            self._refuse_unread_media(record, given if isinstance(given, dict) else row, fields, folder)
        return record

    def _refuse_unread_media(self, record: Record, row: JsonObject, fields: Fields, folder: Path) -> None:
        unread = {
            name: value
            for name, value in row.items()
            if name not in fields.read and plain_name(name) not in self.audit.ignored
        }
        kinds = [kind for kind in self.media_kinds if kind not in self.columns.turned_off]
        refuse_unread_media(record, unread, kinds, folder)

    def _completed(self, record: Record, fields: Fields, folder: Path, note: Note) -> Record:
        """Add the row's reasoning, media, tools and template arguments, and --system, to a record of turns."""
        if not self.takes_loss_weights:
            refuse_weighted_turns(record)
        if "reasoning" in fields:
            add_reasoning(record, fields, self.columns, note)
        turns = turns_in(record)
        _fill_identity(turns, fields, self.options, note)
        about_media = place_media(record, fields, self.options, folder)
        if self.options.system and not any(turn["role"] == "system" for turn in turns):
            opening = record["messages" if "messages" in record else "prompt"]
            opening.insert(0, {"role": "system", "content": self.options.system})
        for key in record.keys() - {"prompt"}:
            if self.options.train_turns == "last":
                train_only_last(record[key])
            elif self.options.train_turns == "last_round":
                train_only_last_round(record[key])
        functions = functions_of(fields.get("tools")) if "tools" in fields else []
        settle_arguments(turns, functions)
        if functions:
            record["tools"] = as_tools(functions)
        if arguments := row_arguments(fields):
            record["chat_template_kwargs"] = arguments
        share_row_settings(record, fields)
        return record | about_media

    def _question(self, fields: Fields, weight: int = 1) -> list[Message]:
        """Return the turns of the history, prompt and input columns. Answers inside the prompt get `weight`."""
        prompt = fields.get("prompt")
        extra = fields.get("input")
        history = fields.get("history")
        messages = messages_of(history, fields.name("history")) if history else []
        if extra is not None and extra != "":
            if prompt is None or prompt == "":
                return messages + turns_of(extra, "user", fields.name("input"))
            pieces = as_text(prompt, fields.name("prompt")), as_text(extra, fields.name("input"))
            prompt = ("\n" if self.options.alpaca_join is None else self.options.alpaca_join).join(pieces)
        elif prompt is None:
            return messages
        elif isinstance(prompt, str):
            turns = transcript_of(prompt)
            if turns and is_blank(turns[-1]):
                return messages + messages_of(turns[:-1], fields.name("prompt"), weight)
        return messages + turns_of(prompt, "user", fields.name("prompt"), weight)
