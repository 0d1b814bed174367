"""Derives a command's flags from its options model."""

import argparse
from collections.abc import Collection
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from megatron_ext.options.base import Options, flag

_METAVARS = {int: "N", float: "X"}


def _plain(annotation: Any) -> Any:
    """The type without its constraints and without `| None`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _plain(next(member for member in get_args(annotation) if member is not NoneType))
    return annotation


def add_options(parser: argparse.ArgumentParser, model: type[Options], *, skip: Collection[str] = ()) -> None:
    """Adds a flag per field, grouped by the class that declares it. Flags left out stay out of the result."""
    seen = set(skip)
    for owner in model.__mro__:
        names = [name for name in vars(owner).get("__annotations__", {}) if name in model.model_fields]
        group = parser.add_argument_group((owner.__doc__ or "").split("\n")[0].rstrip("."))
        for name in (name for name in names if name not in seen):
            seen.add(name)
            field = model.model_fields[name]
            kind = _plain(field.annotation)
            text = " ".join((field.description or "").split())
            if not field.is_required() and field.default not in (None, False, (), [], {}):
                text += f" (default: {field.default})"
            shape: dict[str, Any]
            if kind is bool:
                shape = {"action": argparse.BooleanOptionalAction if field.default else "store_true"}
            elif get_origin(kind) is Literal:
                shape = {"metavar": "|".join(get_args(kind))}
            elif get_origin(kind) in (list, tuple):
                shape = {"nargs": "+", "action": "extend", "metavar": name.upper()}
            else:
                shape = {"metavar": _METAVARS.get(kind, name.rpartition("_")[2].upper())}
            group.add_argument(flag(name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **shape)
