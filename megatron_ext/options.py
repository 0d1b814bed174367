"""The base of every command's options: one typed model serves flags, YAML and Python keywords."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from megatron_ext.errors import InputError


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike) or type(value) is int else value


def as_list(value: Any) -> Any:
    if isinstance(value, dict):
        return [f"{key}={item}" for key, item in value.items()]
    return value if isinstance(value, list | tuple) else [value]


Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1)]


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def flags(options: Mapping[str, object]) -> list[str]:
    """Keywords as command-line arguments."""
    words = []
    for name, value in options.items():
        if value is not None:
            values = [] if isinstance(value, bool) else value if isinstance(value, list) else [value]
            words += [flag(f"no_{name}" if value is False else name), *map(str, values)]
    return words


class Options(BaseModel):
    """Each field's docstring is its help text. Subclasses import nothing heavy, so `--help` stays fast."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise InputError("\n".join(cls._explain(problem) for problem in error.errors())) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        field = str(problem["loc"][0])
        if problem["type"] == "missing":
            return f"{flag(field)} is required"
        if problem["type"] == "extra_forbidden":
            close = get_close_matches(field, cls.model_fields, n=1)
            return f"unknown option {field!r}; " + (f"did you mean {close[0]!r}?" if close else "see --help")
        return f"{flag(field)} {problem['input']!r}: {message[0].lower()}{message[1:]}"

    def given(self, *fields: str) -> list[str]:
        """Those of `fields` that the user set."""
        return [name for name in fields if name in self.model_fields_set and getattr(self, name) is not None]

    def refuse(self, *fields: str, because: str) -> None:
        """Refuses options that the chosen path would ignore."""
        if given := self.given(*fields):
            raise InputError(f"{flag(given[0])} has no effect {because}; remove it")
