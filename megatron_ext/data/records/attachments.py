"""Puts a row's images, sounds and videos where its messages refer to them."""

import os
import re
from collections import Counter
from pathlib import Path

from megatron_ext.data.records.parts import MEDIA_KINDS, Message, join_parts, media_in, media_path, parts_of
from megatron_ext.data.report import InvalidRow, count_of
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

_LONGEST_PATH = 300  # characters; anything longer is likelier the content itself


def _mark_placeholders(message: Message, kinds: list[str]) -> None:
    parts = []
    for part in parts_of(message):
        if part["type"] != "text":
            parts.append(part)
            continue
        for position, piece in enumerate(re.split(f"<({'|'.join(kinds)})>", part["text"])):
            parts.append({"type": piece, "path": None} if position % 2 else {"type": "text", "text": piece})
    message["content"] = join_parts(parts)


def _check_file(kind: str, path: str, folder: Path) -> None:
    if re.match(r"(?!file://)[a-z][a-z0-9+]+://|data:", path, re.IGNORECASE):
        raise InvalidRow(f"{kind} {quote(path)} is a URL, which is never fetched; save it and give its path")
    if not os.path.isfile(folder / path.removeprefix("file://")):
        shown = path if len(path) < _LONGEST_PATH else quote(path)
        raise InvalidRow(
            f"{kind} file {shown} does not exist in {folder}; --media-folder says where paths start"
        )


def attach_media(messages: list[Message], columns: JsonObject, folder: Path) -> None:
    """Fills placeholders from `columns`, in order. Without an image column, `<image>` is ordinary text."""
    listed = {
        kind: [media_path(item, kind) for item in (value if isinstance(value, list) else [value])]
        for kind in MEDIA_KINDS
        if (value := columns.get(kind)) not in (None, "", [])
    }
    if not listed and all(isinstance(message["content"], str) for message in messages):
        return
    if listed:
        for message in messages:
            if message["role"] != "assistant":
                _mark_placeholders(message, list(listed))
    media = media_in(messages)
    wanted = Counter(part["type"] for part in media if part["path"] is None)
    leading = []
    for kind in MEDIA_KINDS:
        paths = listed.get(kind, [])
        own = [part["path"] for part in media if part["type"] == kind]
        if not own:
            leading += [{"type": kind, "path": path} for path in paths]
        elif wanted[kind] != len(paths) and own != paths:
            tags = count_of(wanted[kind], f"<{kind}> placeholder")
            raise InvalidRow(f"{tags} but {count_of(len(paths), kind)}")
    for part in media:
        part["path"] = part["path"] or listed[part["type"]].pop(0)
    if leading:
        first_user = next((message for message in messages if message["role"] == "user"), None)
        if first_user is None:
            raise InvalidRow("the row has media but no user turn to hold it")
        first_user["content"] = join_parts(leading + parts_of(first_user))
    for part in leading + media:
        _check_file(part["type"], part["path"], folder)
