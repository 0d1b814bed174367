"""Reads documents of plain text."""

from pathlib import Path

from megatron_ext.data.read.columns import Fields
from megatron_ext.data.records.dialects import RecordReader, text_record, unknown_shape
from megatron_ext.data.records.messages import messages_of
from megatron_ext.data.records.parts import Record, as_text, is_blank, is_trained
from megatron_ext.data.records.reasoning import with_reasoning_inline
from megatron_ext.data.report import InvalidRow, Note, UselessRow

_QUESTIONS = ("messages", "prompt", "input", "history", "system", "rejected")


class TextReader(RecordReader):
    """Gives `{"text": ...}`."""

    def _read(self, fields: Fields, folder: Path, note: Note) -> Record:
        if "text" in fields:
            return text_record(as_text(fields.get("text"), fields.name("text")))
        if fields.filled("response") == "response" and not any(map(fields.filled, _QUESTIONS)):
            return text_record(as_text(fields.get("response"), fields.name("response")))
        # xtuner and ms-swift store plain text as a lone answer.
        turns = messages_of(fields.get("messages") or [], fields.name("messages"))
        turns = [turn for turn in turns if not is_blank(turn)]
        if [turn["role"] for turn in turns] != ["assistant"]:
            if task := self.suggested_task(fields.row):
                raise InvalidRow(f"this is {task.upper()} data, with no `text`; use --task {task}")
            raise unknown_shape(fields, "`text`", "text=body")
        if not is_trained(turns[0]):
            raise UselessRow("the text has weight 0")
        if "tool_calls" in turns[0]:
            raise InvalidRow("plain text cannot hold tool calls; use --task sft")
        as_text(turns[0]["content"], "the text")
        return text_record(with_reasoning_inline(turns[0])["content"])
