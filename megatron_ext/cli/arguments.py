"""Derive a command's argparse flags from its options model."""

import argparse
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from megatron_ext.options.base import Options, flag
from megatron_ext.options.commands.signatures import COMMAND_OPTIONS, READ_YAML

_METAVARS: dict[object, str] = {int: "N", float: "X"}
_POSITIONAL = {"files": "FILE", "source": "SRC", "destination": "DST", "run": "RUN"}
_AS_JSON = {
    "check": "the report",
    "evaluate": "the metrics",
    "generate": "the summary",
    "plan": "every layout",
}
_USAGE = {
    "preprocess": "FILE... --task TASK --tokenizer MODEL --output PREFIX ",
    "inspect": "FILE|PREFIX... ",
    "report": "RUN [RUN ...] ",
    "convert": "SRC DST --to hf|adapter|mcore ",
    "assemble": "--decoder MODEL --tower MODEL DST ",
}


def _plain(annotation: object) -> object:
    """Return a field's type without its constraints and without `| None`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _plain(next(member for member in get_args(annotation) if member is not NoneType))
    return annotation


def flag_form(name: str, field: FieldInfo) -> dict[str, Any]:
    """Return the keywords of `add_argument` that follow from a field's type. A field's title is its metavar."""
    kind = _plain(field.annotation)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction if field.default else "store_true"}
    if get_origin(kind) is Literal:
        return {"metavar": field.title or "|".join(get_args(kind))}
    if get_origin(kind) in (list, tuple):
        return {"nargs": "+", "action": "extend", "metavar": field.title or name.upper()}
    return {"metavar": field.title or _METAVARS.get(kind, name.rpartition("_")[2].upper())}


def _add_positional(parser: argparse.ArgumentParser, model: type[Options]) -> None:
    if issubclass(model, READ_YAML):
        parser.add_argument(
            "config", nargs="?", metavar="RUN.yaml", help="A file of these options. Flags override it."
        )
    for name, metavar in _POSITIONAL.items():
        if name in model.model_fields:
            nargs = "+" if name in ("files", "run") else None
            parser.add_argument(name, nargs=nargs, metavar=metavar, help=model.model_fields[name].description)


def _add_printing(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the flags that only choose what is printed. They are not keywords of the command's function."""
    if command in _AS_JSON:
        parser.add_argument(
            "--json", action="store_true", help=f"Print {_AS_JSON[command]} as one JSON object."
        )
    if command == "inspect":
        output = parser.add_mutually_exclusive_group()
        output.add_argument("--json", action="store_true", help="Print every sample as a line of JSON.")
        output.add_argument(
            "--samples", type=int, default=3, metavar="N", help="Samples to show. (default: 3)"
        )


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    """Add a flag for each option of a command. A flag that the user leaves out is absent from the result."""
    model = COMMAND_OPTIONS[command]
    parser.usage = f"%(prog)s {_USAGE.get(command, '')}[options]"
    _add_positional(parser, model)
    _add_printing(parser, command)
    for title, names in model.sections().items():
        group = parser.add_argument_group(title)
        for name in (name for name in names if name not in _POSITIONAL):
            field = model.model_fields[name]
            text = " ".join((field.description or "").split()).replace("%", "%%")
            has_default = not field.is_required() and field.default not in (None, False, (), [], {})
            if has_default and "(default: " not in text:
                text += f" (default: {field.default})"
            group.add_argument(flag(name), default=argparse.SUPPRESS, help=text, **flag_form(name, field))
