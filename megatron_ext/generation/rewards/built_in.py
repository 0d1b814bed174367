"""Define the built-in rewards. Each gives 1 to a right answer and 0 to any other."""

import json
import math
from abc import ABC, abstractmethod
from decimal import Decimal
from fractions import Fraction
from typing import Any, NoReturn

from megatron_ext.data.prompts.rows import Answered, PromptRow
from megatron_ext.data.records.parts import text_of
from megatron_ext.generation.rewards.mathematics import Grader, check_installed
from megatron_ext.generation.rewards.replies import final_number, reply_in, unfenced
from megatron_ext.generation.rewards.tool_calls import Expected, expected_calls, has_calls
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

_FLOAT_ERROR = Fraction(1, 10**12)  # relative; a column of floats cannot hold 1/3


def _as_text(solution: object) -> str:
    """Return a solution as an answer would write it. A table may hold 72 as 72.0."""
    if isinstance(solution, str):
        return reply_in(solution)
    if isinstance(solution, bool):
        return json.dumps(solution)
    if isinstance(solution, float) and math.isfinite(solution):
        return format(Decimal(repr(solution)).normalize(), "f")
    if isinstance(solution, int):
        return str(solution)
    raise InputError(
        f"its solution is {quote(solution)}", "give a text, a number, or a list of right answers"
    )


def _solutions(row: PromptRow) -> list[str]:
    """Return the answers that a row accepts. A list in `solution` holds several."""
    solution = row.columns.get("solution")
    texts = [
        _as_text(each)
        for each in (solution if isinstance(solution, list) else [solution])
        if each is not None
    ]
    if not any(texts) and row.reference and row.reference.get("tool_calls"):
        raise InputError("its answer is only a tool call", "use --reward tool_calls")
    if not any(texts):
        raise InputError(
            "it has no solution",
            "end it with the right answer, or add a `solution` column",
        )
    return [text for text in texts if text]


def _reply(message: JsonObject) -> str:
    return reply_in(text_of(message))


class BuiltIn(ABC):
    """A built-in reward compares an assistant turn with what the turn's row expects."""

    def check_usable(self) -> None:  # noqa: B027
        """Refuse the reward if a library that it needs is missing."""

    def close(self) -> None:  # noqa: B027
        """End any process that the reward has started."""

    def expected(self, row: PromptRow) -> Any:
        """Return what the row's answers are compared with. Raise `InputError` if the row lacks it."""
        return None

    @abstractmethod
    def is_right(self, message: JsonObject, expected: Any) -> bool: ...

    def score(self, answered: Answered) -> list[float | None]:
        """Score a row's answers. One that was cut short is wrong: its 72 may have been the start of 720."""
        expected = self.expected(answered.row)
        pairs = zip(answered.answers, answered.messages, strict=True)
        return [float(answer.finish == "stop" and self.is_right(turn, expected)) for answer, turn in pairs]


class ExactMatch(BuiltIn):
    def expected(self, row: PromptRow) -> list[str]:
        return [unfenced(solution) for solution in _solutions(row)]

    def is_right(self, message: JsonObject, expected: list[str]) -> bool:
        return unfenced(_reply(message)) in expected


class FinalNumber(BuiltIn):
    def expected(self, row: PromptRow) -> list[Fraction]:
        numbers = []
        for solution in _solutions(row):
            number = final_number(solution)
            if number is None:
                problem = f"its solution {quote(solution)} states no plain number"
                raise InputError(problem, "correct it, or use --reward math or exact_match")
            numbers.append(number)
        return numbers

    def is_right(self, message: JsonObject, expected: list[Fraction]) -> bool:
        found = final_number(_reply(message))
        if found is None:
            return False
        return found in expected or any(
            number.denominator > 1 and abs(found - number) <= _FLOAT_ERROR * abs(number)
            for number in expected
        )


class Mathematics(BuiltIn):
    def __init__(self) -> None:
        self._grader = Grader()

    def check_usable(self) -> None:
        check_installed()

    def close(self) -> None:
        self._grader.close()

    def expected(self, row: PromptRow) -> list[str]:
        return _solutions(row)

    def is_right(self, message: JsonObject, expected: list[str]) -> bool:
        return any(self._grader.is_equal(solution, _reply(message)) for solution in expected)

    def score(self, answered: Answered) -> list[float | None]:
        """Score a row's answers, or give them all None if its solution cannot be parsed, as TRL does."""
        if not any(map(self._grader.can_read, self.expected(answered.row))):
            return [None] * len(answered.answers)
        return super().score(answered)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


class ValidJson(BuiltIn):
    """This reward asks for an object or an array, since any bare number would be valid JSON too."""

    def is_right(self, message: JsonObject, expected: None) -> bool:
        try:
            value = json.loads(unfenced(_reply(message)), parse_constant=_refuse_constant, parse_int=float)
        except (ValueError, RecursionError):
            return False
        return isinstance(value, dict | list)


class ToolCalls(BuiltIn):
    def expected(self, row: PromptRow) -> Expected:
        return expected_calls(row)

    def is_right(self, message: JsonObject, expected: Expected) -> bool:
        return has_calls(message, expected)


BUILT_INS: dict[str, type[BuiltIn]] = {
    "exact_match": ExactMatch,
    "final_number": FinalNumber,
    "math": Mathematics,
    "json": ValidJson,
    "tool_calls": ToolCalls,
}
