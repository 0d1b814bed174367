"""Columns that change the meaning of a whole row. Each is honoured, refused or counted in a warning."""

from collections.abc import Sequence
from math import isnan

from megatron_ext.data.read.columns import Columns, Fields
from megatron_ext.data.records.parts import MEDIA_KINDS, Record, as_text, text_of
from megatron_ext.data.records.reasoning import inline_reasoning, settle_reasoning
from megatron_ext.data.records.tool_calls import tools_of
from megatron_ext.data.report import InvalidRow, Note, UselessRow
from megatron_ext.util.text import quote


def _number(value: object) -> float | None:
    """A table's cells are text."""
    text = str(value).strip().lower()
    try:
        number = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return None
    return None if isnan(number) else number  # how pandas writes a missing value


def check_row_weight(fields: Fields) -> None:
    if "weight" not in fields:
        return
    value = fields.get("weight")
    weight = _number(value)
    if weight == 0:
        raise UselessRow("the row has weight 0")
    if weight not in (None, 1) or (value and isinstance(value, list)):
        raise InvalidRow(
            f"{fields.name('weight')} is {quote(value)}, and a row's weight must be 0 or 1; mark single turns, weigh "
            "whole files with --data-weights, or ignore the column with --columns weight="
        )


def is_undesirable(fields: Fields, note: Note) -> bool:
    """By KTO's label. A number may as well be that of a class, unless the columns are KTO's own."""
    if "label" not in fields or (number := _number(label := fields.get("label"))) is None or number > 0:
        return False
    is_ktos = fields.filled("label") != "label" or fields.filled("response") == "completion"
    if is_ktos or str(label).strip().lower() == "false":
        return True
    note(
        "`label` is 0 or less, and the row is trained; write false if that marks a bad answer, or give "
        "--columns label="
    )
    return False


def add_reasoning(record: Record, fields: Fields, columns: Columns, note: Note) -> None:
    """A column called `reasoning` may as well be a judge's, so it is trained only when asked for."""
    answers = [turn for turn in record.get("messages") or record["chosen"] if turn["role"] == "assistant"]
    for name in fields.names["reasoning"]:
        thought = fields.row[name]
        answer = answers[-1]
        own = (answer.get("reasoning_content") or inline_reasoning(text_of(answer))).strip()
        if thought is None or isinstance(thought, bool) or str(thought).strip() in ("", own):
            continue
        if "chosen" in record:
            note(f"the column `{name}` is not trained; put each side's reasoning in its own turn")
        elif name.strip().lower() != "reasoning_content" and not columns.is_chosen(name):
            note(
                f"the column `{name}` is not trained; --columns reasoning={name} makes it the answer's reasoning"
            )
        elif own:
            raise InvalidRow(f"`{name}` and the last answer hold different reasoning; keep one of them")
        else:
            answer["reasoning_content"] = as_text(thought, f"`{name}`")
            settle_reasoning(answer)


def refuse_rejected_inputs(fields: Fields) -> None:
    """ms-swift lets the rejected side have media and tools of its own."""

    def listed(kind: str, value: object) -> Sequence[object]:
        return tools_of(value) if kind == "tools" else value if isinstance(value, list) else [value]

    for kind in (*MEDIA_KINDS, "tools"):
        own = fields.get(f"rejected_{kind}")
        if own not in (None, "", []) and listed(kind, own) != listed(kind, fields.get(kind)):
            raise InvalidRow(
                f"chosen and rejected do not share a prompt: {fields.name(f'rejected_{kind}')} differs from "
                f"{fields.name(kind)}"
            )
