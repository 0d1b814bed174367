"""The base of every command's options: one typed model serves flags, YAML and Python keywords."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from megatron_ext.errors import InputError


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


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
