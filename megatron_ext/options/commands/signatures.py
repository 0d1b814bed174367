"""List each command's options, and derive its function's keywords for `help()` and for the editors' stub."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from megatron_ext.options.base import Options
from megatron_ext.options.commands.assemble import AssembleOptions
from megatron_ext.options.commands.chat import ChatOptions
from megatron_ext.options.commands.convert import ConvertOptions
from megatron_ext.options.commands.demo import DemoOptions
from megatron_ext.options.commands.evaluate import EvaluateOptions
from megatron_ext.options.commands.generate import GenerateOptions
from megatron_ext.options.commands.plan import PlanOptions
from megatron_ext.options.commands.report import ReportOptions
from megatron_ext.options.commands.shared import ModelOptions
from megatron_ext.options.commands.verify import CheckOptions, VerifyOptions
from megatron_ext.options.data import InspectOptions, PreprocessOptions
from megatron_ext.options.job import JobOptions
from megatron_ext.util.user_code import UserCode

COMMAND_OPTIONS: dict[str, type[Options]] = {
    "preprocess": PreprocessOptions,
    "inspect": InspectOptions,
    "train": JobOptions,
    "evaluate": EvaluateOptions,
    "generate": GenerateOptions,
    "chat": ChatOptions,
    "report": ReportOptions,
    "convert": ConvertOptions,
    "assemble": AssembleOptions,
    "verify": VerifyOptions,
    "check": CheckOptions,
    "plan": PlanOptions,
    "demo": DemoOptions,
}
READ_YAML = (JobOptions, ModelOptions)  # the options of the commands that take a run's file
_ACCEPTED = {Path: "str | Path", NoneType: "None", UserCode: "str | Callable[..., object] | Callback"}
_ROWS = "Iterable[Mapping[str, Any]]"  # a list of dicts, or a `datasets.Dataset`
_DATA = f"str | Path | {_ROWS} | Sequence[str | Path | {_ROWS}]"
# The options that take more than their fields' types say.
_PROMPT = "str | Path | Mapping[str, Any]"
_WIDER = {
    "sample_prompts": f"{_PROMPT} | Sequence[{_PROMPT}] | None",
    "data": _DATA,
    "eval_data": f"{_DATA} | None",
    "rope_scaling": "str | Mapping[str, Any] | None",
}


def _accepted(annotation: object) -> str:
    """Return, as source code, the type of what a caller may pass for a field with this annotation."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return "str | Path" if arguments[0] is str else _accepted(arguments[0])  # `Text` takes a path too
    if origin in (Union, UnionType):
        return " | ".join(map(_accepted, arguments))
    if origin is Literal:
        return f"Literal{list(arguments)}"
    if origin is list:  # one value stands for a list of one
        return f"{_accepted(arguments[0])} | Sequence[{_accepted(arguments[0])}]"
    assert isinstance(annotation, type)
    return _ACCEPTED.get(annotation, annotation.__name__)


def keyword(name: str, field: FieldInfo) -> inspect.Parameter:
    """Return an option as a parameter. A required one has `...` as its default, since a YAML file may give it."""
    default = ... if field.is_required() else field.default
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=_WIDER.get(name) or _accepted(field.rebuild_annotation()),
    )


def with_keywords(function: Callable[..., object]) -> inspect.Signature:
    """Return a command function's signature, with a parameter for each option in place of `**options`."""
    options = COMMAND_OPTIONS[function.__name__]
    signature = inspect.signature(function)
    named = {name: item for name, item in signature.parameters.items() if item.kind != item.VAR_KEYWORD}
    names = (name for section in options.sections().values() for name in section if name not in named)
    keywords = [keyword(name, options.model_fields[name]) for name in names]
    return signature.replace(parameters=[*named.values(), *keywords])
