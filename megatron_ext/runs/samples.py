"""Write `samples.json`, which holds a few of a run's answers as plain text (docs/formats.md)."""

import json
from contextlib import suppress
from pathlib import Path

from megatron_ext.data.records.parts import parts_of
from megatron_ext.data.records.reasoning import with_reasoning_inline
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject, read_json, write_json

_NAME = "samples.json"
FORMAT = 2  # the first had no `format` and no `validation`


def _part_text(part: JsonObject) -> str:
    return part["text"] if "text" in part else f"<{part['type']}>"


def turn_text(turn: JsonObject) -> str:
    """Return a turn as text: its reasoning, its content with a tag for each media item, and a line for each call."""
    content = "".join(map(_part_text, parts_of({"content": turn.get("content") or ""})))
    text = with_reasoning_inline(turn | {"content": content})["content"]
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls") or ()]
    return "\n".join(filter(None, [text, *calls]))


def prompt_text(prompt: list[JsonObject] | str) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return turn_text(prompt[0])
    return "\n".join(f"{turn['role']}: {turn_text(turn)}" for turn in prompt)


def _stored(path: Path) -> JsonObject:
    try:
        return read_json(path)
    except InputError:
        return {}


def retire_samples(folder: Path, step: int) -> None:
    """Clear `samples.json` for a run that goes on after `step`. Only a validation up to that step stays."""
    validation = _stored(folder / _NAME).get("validation")
    (folder / _NAME).unlink(missing_ok=True)
    with suppress(TypeError, KeyError):
        if validation and 0 < validation["step"] <= step:
            update_samples(folder, validation=validation)


def update_samples(folder: Path, **sections: object) -> None:
    """Replace some sections of a run's `samples.json`. A fault in writing does not end the run."""
    path = folder / _NAME
    try:
        write_json(path, _stored(path) | {"format": FORMAT} | sections)
    except OSError as error:
        progress.warn(f"cannot write {path}: {error.strerror}")
