"""Read any row that `train` reads, or one that has no answer, as a prompt with its other columns."""

from contextlib import suppress
from pathlib import Path

from megatron_ext.data.read.columns import FIELDS, Columns, Fields
from megatron_ext.data.read.keys import plain_name
from megatron_ext.data.records.conversations import TextReader, is_plain_text, without_prompt
from megatron_ext.data.records.dialects import is_lone_answer, with_system
from megatron_ext.data.records.kinds import RecordKind
from megatron_ext.data.records.labels import is_undesirable
from megatron_ext.data.records.messages import (
    holds_document,
    is_message,
    messages_of,
    transcript_of,
    turns_of,
)
from megatron_ext.data.records.pairs import PairReader
from megatron_ext.data.records.parts import Message, Record
from megatron_ext.data.report import InvalidRow, Note
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.files import JsonObject

SOLUTION = "solution"
# The columns of these fields only say how to train, so they are not read at all.
_OF_TRAINING = ("weight", "margin", "reasoning")
# The columns of every other field make up the prompt.
_KEPT = (*_OF_TRAINING, "response", "chosen", "rejected", "label", "tag")
_RIVAL_ANSWERS = (
    "several columns could be the answer, so the row has no `solution`; choose one, as in --columns "
    "response=answer"
)
_UNCLEAR_LABEL = (
    "`label` is 0 or less, which may mark a bad answer, so that answer is no `solution`; --columns label= "
    "makes it one"
)


def is_filled(value: object) -> bool:
    return value not in (None, "", [])


def _has_solution(fields: Fields) -> bool:
    return any(plain_name(name) == SOLUTION and is_filled(value) for name, value in fields.row.items())


def _is_pair(fields: Fields) -> bool:
    rejected = fields.peek("rejected")
    return isinstance(rejected, str | list | dict) and is_filled(rejected)


def _is_document(fields: Fields) -> bool:
    if is_plain_text(fields):
        text = fields.peek("text")
        return not (isinstance(text, str) and transcript_of(text))
    return is_lone_answer(fields) or holds_document(fields.peek("messages"))


def _answer_column(fields: Fields, note: Note) -> str | None:
    """Return the name of the column that holds a row's answer, or None if none is filled or several disagree."""
    names = fields.names.get("response") or fields.names.get("chosen") or []
    if not names and fields.names.get("text") == ["content"] and not is_plain_text(fields):
        names = ["content"]  # as Pai calls the answer
    names = [name for name in names if is_filled(fields.row[name])]
    if any(fields.row[name] != fields.row[names[0]] for name in names):
        names = [name for name in names if plain_name(name) == SOLUTION]
        if not _has_solution(fields):
            note(_RIVAL_ANSWERS)
    return next(iter(names), None)


def _answer_turns(fields: Fields, column: str) -> list[Message]:
    """Return the turns in a row's answer column. There are none if it holds other data, such as right answers."""
    value = fields.row[column]
    is_two_texts = isinstance(value, list) and [type(item) for item in value] == [str, str]
    if is_two_texts and plain_name(column) in ("output", "response"):
        value = value[0]  # early LLaMA-Factory lists a pair's better answer first
    what = f"the answer (`{column}`)"
    if is_message(value[0] if isinstance(value, list) else value):
        return turns_of(value, "assistant", what)
    with suppress(InvalidRow):
        return turns_of(value, "assistant", what)
    return []


def _is_bad_answer(fields: Fields, note: Note) -> bool:
    try:
        return is_undesirable(fields)
    except InvalidRow:
        if not _has_solution(fields):
            note(_UNCLEAR_LABEL)
        return True


class PromptReader(PairReader, TextReader):
    """A prompt reader gives the record of a conversation, a pair or a text, whichever the row is, with `columns`.

    A conversation may lack its last answer. It has a `label` of False if that answer is marked as bad.
    """

    takes_loss_weights = True

    def __init__(self, options: EncodingOptions, columns: Columns | None = None) -> None:
        super().__init__(options.changed(train_turns="all"), columns)
        self.audit.reads_prompts = True

    def _fields(self, row: JsonObject) -> Fields:
        names = self.columns.of(row).names
        return Fields(row, {field: names[field] for field in names if field not in _OF_TRAINING})

    def record(self, row: object, folder: Path, note: Note = lambda _: None, given: object = None) -> Record:
        record = super().record(row, folder, note, given)
        whole = given if isinstance(given, dict) else row
        assert isinstance(whole, dict)
        of_prompt = record.pop("prompt_columns")
        columns = {name: value for name, value in whole.items() if name not in of_prompt}
        if SOLUTION in record:
            columns[SOLUTION] = record.pop(SOLUTION)
        return record | {"columns": columns}

    def _conversation(self, fields: Fields, note: Note) -> tuple[list[Message], str | None]:
        """Return a row's turns, and the name of its answer column if that holds data and no turn."""
        turns = fields.get("messages")
        messages = messages_of(turns, fields.name("messages")) if is_filled(turns) else []
        if messages and messages[-1]["role"] == "assistant":
            return messages, None
        messages = messages or self._question(fields)
        if not messages:
            return without_prompt(fields), None
        column = _answer_column(fields, note)
        answer = _answer_turns(fields, column) if column else []
        if not answer:
            return messages, column
        if messages[-1] in answer[:-1]:  # it may repeat the prompt
            return answer, None
        return messages + answer, None

    def _record(self, fields: Fields, folder: Path, note: Note) -> Record:
        if _is_pair(fields):
            return self._completed(self._pair(fields), fields, folder, note)
        if _is_document(fields):
            if self.options.given("system"):
                raise InvalidRow("--system has no effect on a row of plain text; remove the option")
            record = TextReader._read(self, fields, folder, note)
            column = _answer_column(fields, note) if "text" in fields else None
        else:
            messages, column = self._conversation(fields, note)
            record = self._completed({"messages": with_system(messages, fields)}, fields, folder, note)
            if messages[-1]["role"] == "assistant" and _is_bad_answer(fields, note):
                record["label"] = False
        if column and not _has_solution(fields):
            record[SOLUTION] = fields.row[column]
        return record

    def _read(self, fields: Fields, folder: Path, note: Note) -> Record:
        record = self._record(fields, folder, note)
        names = {name for field in FIELDS if field not in _KEPT for name in fields.names.get(field, ())}
        return record | {"prompt_columns": names & fields.read}


PROMPT = RecordKind("sft", "prompts", PromptReader, answers=1, reads_any=True)
