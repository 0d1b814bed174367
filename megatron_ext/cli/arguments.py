"""Derives a command's flags from its options model."""

import argparse
from collections.abc import Collection
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from megatron_ext.options.base import Options, flag

_METAVARS: dict[object, str] = {int: "N", float: "X"}


def _plain(annotation: object) -> object:
    """The type without its constraints and without `| None`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _plain(next(member for member in get_args(annotation) if member is not NoneType))
    return annotation


def _form(name: str, field: FieldInfo) -> dict[str, Any]:
    """The keywords of `add_argument` that follow from a field's type. A field's title is its metavar."""
    kind = _plain(field.annotation)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction if field.default else "store_true"}
    if get_origin(kind) is Literal:
        return {"metavar": field.title or "|".join(get_args(kind))}
    if get_origin(kind) in (list, tuple):
        return {"nargs": "+", "action": "extend", "metavar": field.title or name.upper()}
    return {"metavar": _METAVARS.get(kind, name.rpartition("_")[2].upper())}


def add_options(parser: argparse.ArgumentParser, model: type[Options], *, skip: Collection[str] = ()) -> None:
    """Adds a flag per field, in groups. Flags left out stay out of the result."""
    for title, names in model.sections().items():
        group = parser.add_argument_group(title)
        for name in (name for name in names if name not in skip):
            field = model.model_fields[name]
            text = " ".join((field.description or "").split()).replace("%", "%%")
            if not field.is_required() and field.default not in (None, False, (), [], {}):
                text += f" (default: {field.default})"
            group.add_argument(flag(name), default=argparse.SUPPRESS, help=text, **_form(name, field))
