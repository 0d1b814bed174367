"""Apply the column names and role tags that an entry of dataset_info.json gives its rows."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from megatron_ext.data.read.columns import MEDIA_FIELDS, Columns
from megatron_ext.data.read.json_rows import parse_embedded
from megatron_ext.data.read.keys import current_audit, list_unread, plain_name
from megatron_ext.data.report import InvalidRow, Note
from megatron_ext.options.data import Task
from megatron_ext.util.files import JsonObject

_NEEDED = ("messages", "prompt", "response", "chosen", "rejected", "text", "label")
_NEEDED_IN_PROMPTS = ("messages", "prompt", "text")
# A file that is given by its path would have these read, so leaving one out deserves a warning.
_MISSED = ("system", "history", "input", "tools", "label", "weight", "chat_template_kwargs", *MEDIA_FIELDS)
# LLaMA-Factory has no name for these, so an entry cannot list them. They say what the row's media and boxes mean.
_ALWAYS = ("objects", "rejected_objects", "box_frame", "box_image", "literal_tags", "use_audio_in_video")


def _located(item: object, folder: Path) -> object:
    """Return a media cell with an absolute path for each file that is found only from the current folder."""
    if isinstance(item, list):
        return [_located(inner, folder) for inner in item]
    if isinstance(item, str) and not os.path.isfile(folder / item) and os.path.isfile(item):
        return os.path.abspath(item)
    return item


@dataclass(frozen=True)
class RowFormat:
    """A row format lists the columns and role tags of an entry of dataset_info.json. Other columns are not read."""

    name: str  # the entry's, for messages
    task: Task
    names: dict[str, str]  # column by field
    spelled_out: bool  # the entry has `columns`, so each of them must be in the data
    role_key: str
    content_key: str
    roles: dict[str, str]  # the canonical role of each role tag

    @cached_property
    def columns(self) -> Columns:
        return Columns.named(self.names)

    def _turn(self, turn: object) -> object:
        if not isinstance(turn, dict) or not isinstance(turn.get(self.role_key), str):
            return turn
        role = turn[self.role_key]
        rest = {key: value for key, value in turn.items() if key not in (self.role_key, self.content_key)}
        content = {"content": turn[self.content_key]} if self.content_key in turn else {}
        return rest | {"role": self.roles.get(role, role)} | content

    def _retag(self, row: JsonObject, names: dict[str, str]) -> None:
        for field in names.keys() & {"chosen", "rejected"}:
            row[names[field]] = self._turn(row[names[field]])
        turns = row[names["messages"]]
        if isinstance(turns, str) and turns.strip():
            turns = parse_embedded(turns, f"`{names['messages']}`")
        if not isinstance(turns, list) or not turns:
            return
        row[names["messages"]] = [first, *_] = list(map(self._turn, turns))
        if "system" in names and isinstance(first, dict) and first.get("role") == "system":
            row[names["system"]] = None  # the turn comes before the column

    def apply(self, row: object, folder: Path, note: Note) -> object:
        """Return a row with only the columns that are read, and with the usual keys and roles in its turns."""
        if not isinstance(row, dict):
            return row
        kept = {}
        names = {}  # the column of each field, as this row writes it
        unread = {}
        for name, value in row.items():
            field = self.columns.field_of(name)
            if field and (
                self.columns.is_chosen(name) or field in _ALWAYS or plain_name(name) == "loss_weight"
            ):
                kept[name] = _located(value, folder) if field in MEDIA_FIELDS else value
                names[field] = name
                continue
            unread[name] = value
            if field in _MISSED and value not in (None, "", []):
                note(f"the column `{name}` is not read, since {self.name} does not name it")
        needed = _NEEDED_IN_PROMPTS if current_audit().reads_prompts else _NEEDED
        for field in needed:
            if field in self.names and field not in names:
                raise InvalidRow(
                    f"found no `{self.names[field]}` among the columns ({', '.join(row) or 'none':.200}); "
                    f"check `formatting` and `columns` of {self.name}"
                )
        list_unread(unread, "row")
        if "messages" in names:
            self._retag(kept, names)
        return kept
