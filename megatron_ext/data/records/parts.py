"""The shapes of a canonical record, and a turn's content: text, or parts in any API's spelling."""

from pathlib import Path

from megatron_ext.data.media.modalities import Kind
from megatron_ext.data.read.json_rows import Decimal
from megatron_ext.data.report import InvalidRow
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

Record = JsonObject  # a row in the canonical form, as `inspect --json` prints it
Message = JsonObject  # a canonical turn: `role`, `content`, and perhaps reasoning, calls or a weight
Part = JsonObject  # a canonical part: `type`, and its `text` or `path`
TURN_KEYS = ("messages", "prompt", "chosen", "rejected")  # a record's keys that hold turns
MEDIA_KINDS = ("image", "audio", "video")


def first_of(row: JsonObject, names: tuple[str, ...]) -> object:
    for name in names:
        if (value := row.get(name)) is not None:
            return value
    return None


def as_text(value: object, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Decimal):
        return value.spelling
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    fault = "is missing or null" if value is None else f"must be text, not {quote(value)}"
    raise InvalidRow(f"{what} {fault}")


def media_path(value: object, kind: str) -> str:
    if isinstance(value, dict):
        value = first_of(value, ("path", "url"))
    if not isinstance(value, str) or not value:
        raise InvalidRow(
            f"each {kind} must be a file's path, not {quote(value)}; save embedded media as files"
        )
    return value


def part_type(part: object) -> str:
    """The type that a part declares, without OpenAI's affixes. Empty if it declares none."""
    declared = part.get("type") if isinstance(part, dict) else None
    return str(declared or "").removeprefix("input_").removeprefix("output_").removesuffix("_url")


def is_part(value: object) -> bool:
    """Tells a part from a tool's own data, which may have a key such as `image` too."""
    is_bare_text = isinstance(value, dict) and value.keys() == {"text"}
    return is_bare_text or part_type(value) in ("text", *MEDIA_KINDS)


def _part(part: object) -> Part:
    if not isinstance(part, dict):
        return {"type": "text", "text": as_text(part, "a content part")}
    kind = part_type(part) or next((key for key in ("text", *MEDIA_KINDS) if part.get(key) is not None), "")
    if kind == "text":
        return {"type": "text", "text": as_text(first_of(part, ("text", "value", "content")), "a text part")}
    if kind not in MEDIA_KINDS:
        raise InvalidRow(
            f"unknown content part {quote(part)}; parts are text, image, audio, video, reasoning or calls"
        )
    source = first_of(part, (kind, f"{kind}_url", f"input_{kind}", "path", "url", "value"))
    # Without a path here, the row's media column gives it.
    return {"type": kind, "path": None if source is None else media_path(source, kind)}


def join_parts(parts: list[Part]) -> str | list[Part]:
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return [part for part in parts if part.get("text") != ""]


def content_of(value: object, what: str) -> str | list[Part]:
    return join_parts([_part(part) for part in value]) if isinstance(value, list) else as_text(value, what)


def parts_of(message: Message) -> list[Part]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def media_in(messages: list[Message]) -> list[Part]:
    return [part for message in messages for part in parts_of(message) if part["type"] != "text"]


def text_of(message: Message) -> str:
    return "\n".join(part.get("text", "") for part in parts_of(message))


def is_blank(message: Message) -> bool:
    content = message["content"]
    is_bare = message.keys() <= {"role", "content", "weight"}
    return is_bare and isinstance(content, str) and not content.strip()


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def after_last_question(messages: list[Message]) -> int:
    """Where the last round's answers, calls and results start."""
    return max(
        (index + 1 for index, turn in enumerate(messages) if turn["role"] in ("user", "system")), default=0
    )


def media_parts(record: Record, folder: Path) -> list[tuple[Kind, Path]]:
    """The kind and file of each item in a canonical record, in order."""
    parts = media_in(record.get("messages") or record.get("prompt") or [])
    return [(part["type"], folder / part["path"].removeprefix("file://")) for part in parts]
