"""Marks and columns that change the meaning of a turn or a row. Each is honoured, refused or counted in a warning."""

from collections.abc import Sequence
from math import isnan

from megatron_ext.data.read.columns import Columns, Fields
from megatron_ext.data.records.parts import MEDIA_KINDS, Message, Record, as_text, is_trained, text_of
from megatron_ext.data.records.reasoning import settle_reasoning, thought_in
from megatron_ext.data.records.tool_calls import tools_of
from megatron_ext.data.report import InvalidRow, Note, UselessRow
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

_ON_ANY_TURN = ("train", "training", "trainable", "loss_weight")
# OpenAI's, ms-swift's and slime's marks speak only of answers, and exporters stamp them on every turn.
_WEIGHTS = ("weight", "loss", "loss_scale", "step_loss_mask", *_ON_ANY_TURN)
_SPANS = ("train_detail", "train_details", "training_detail")  # axolotl's ranges of characters
_ANY_MARK = frozenset((*_WEIGHTS, *_SPANS, "masked"))
PARTLY_TRAINED = (
    "part of an answer is marked as not trained, and only whole turns can be; give it a turn of its own"
)


def weight_of(item: JsonObject, names: tuple[str, ...] = _WEIGHTS) -> int | None:
    """Of a turn or a content part: 0, 1, or None if it has no mark. Any mark that says 0 decides."""
    if _ANY_MARK.isdisjoint(item):
        return None
    if any(item.get(name) for name in _SPANS):
        raise InvalidRow(PARTLY_TRAINED)
    weights = [item[name] for name in names if item.get(name) is not None]
    for weight in weights:
        if weight not in (0, 1):
            raise InvalidRow(f"a turn's weight must be 0 or 1, not {quote(weight)}")
    if item.get("masked") is True:  # torchtune's; false is only its default
        return 0
    return int(min(weights)) if weights else None


def turn_weight(turn: JsonObject, content: object) -> int | None:
    """With the marks on the parts of its content."""
    own = weight_of(turn)
    if not isinstance(content, list):
        return own
    parts = {weight_of(part) if isinstance(part, dict) else None for part in content}
    if parts <= {None}:
        return own
    weights = {(1 if own is None else own) if weight is None else weight for weight in parts}
    if len(weights) > 1 or (own == 0 and weights != {0}):
        raise InvalidRow(PARTLY_TRAINED)
    return weights.pop()


def refuse_trained_context(turn: JsonObject, content: object, role: str) -> None:
    parts = content if isinstance(content, list) else []
    if any(weight_of(item, _ON_ANY_TURN) for item in [turn, *parts] if isinstance(item, dict)):
        raise InvalidRow(
            f"a {role} turn is marked as trained, and only assistant turns can be; remove the mark"
        )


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


def train_only_last(messages: list[Message]) -> None:
    for answer in list(filter(is_trained, messages))[:-1]:
        answer["weight"] = 0


def kto_label(fields: Fields) -> bool:
    """Whether the row's answer is desirable."""
    if (number := _number(label := fields.get("label"))) not in (-1, 0, 1):
        raise InvalidRow(
            f"{fields.name('label')} is {quote(label)}; write true for a good answer and false for a bad one"
        )
    return number == 1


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
        own = (answer.get("reasoning_content") or thought_in(text_of(answer))).strip()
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
