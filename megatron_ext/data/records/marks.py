"""Other tools' marks of which turns are to be trained. Each is honoured or refused, never passed over."""

from megatron_ext.data.read.json_rows import JsonObject
from megatron_ext.data.report import InvalidRow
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
    marked = (
        [turn, *(part for part in content if isinstance(part, dict))] if isinstance(content, list) else [turn]
    )
    if any(weight_of(item, _ON_ANY_TURN) for item in marked):
        raise InvalidRow(
            f"a {role} turn is marked as trained, and only assistant turns can be; remove the mark"
        )
