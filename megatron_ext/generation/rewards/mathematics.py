"""Decide whether two expressions are equal, with math-verify, in a process where an answer can do no harm.

math-verify's own timeouts cannot stop arithmetic in C, such as 9^{9^{9^9}}. So its process has a deadline instead.
"""

import logging
import re
import resource
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from megatron_ext.generation.rewards.replies import after_hashes, last_box
from megatron_ext.generation.rewards.worker import CallFailed, NoReply, Worker
from megatron_ext.util.errors import InputError, RunError

SECONDS = 10.0  # for one answer
_STARTING_SECONDS = 300.0
_MOST_BYTES = 4 << 30
_DELIMITER = re.compile(r"(?<!\\)\$|\\[(\[]")
# Two words in a row, a label, "is", a unit, or digits in groups. LaTeX would read each as a product.
_PROSE = re.compile(
    r"(?<![\\{A-Za-z])[A-Za-z]{2,}\s+[A-Za-z]{2,}|[A-Za-z]{3}\*{0,2}:|\bis\b|\d [A-Za-z]{3,}\.?$|\d \d{3}"
)
_LAST_LINE = re.compile(r"(?:A|(?:Final )?Answer): (-?\d+(?:\.\d+)?)\.?", re.IGNORECASE)
_TEXT_COMMAND = re.compile(r"\\(?:text|mathrm|mbox)\w*\{[^{}]*\}")
_HARMLESS = re.compile(r"[\d\s.,+\-*/()]*|[A-Za-z]\w*")  # arithmetic, or one name


def check_installed() -> None:
    if find_spec("math_verify") is None:
        raise InputError("--reward math needs math-verify", "run `pip install math-verify` (the math extra)")


def _start() -> None:
    """Import math-verify in the worker's process, with a limit on memory, and with no way to run a text as Python.

    SymPy gives `eval` any text that reaches it in place of an expression, always through `parse_expr`.
    """
    from sympy.parsing import sympy_parser

    as_code = sympy_parser.stringify_expr

    def only_harmless(text: str, *arguments: Any) -> str:
        if not _HARMLESS.fullmatch(text):
            raise ValueError("only arithmetic is evaluated")
        return as_code(text, *arguments)

    sympy_parser.stringify_expr = only_harmless
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it warns that its timeouts are off
    _is_equal("1", "1")
    with suppress(ValueError, OSError):  # the limit may be lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))


def _stated(text: str) -> str | None:
    """Return the number that a text marks as its result, or the whole text if it is one bare expression."""
    if number := after_hashes(text):
        return number
    if labelled := _LAST_LINE.fullmatch(text.rpartition("\n")[2]):
        return labelled[1]
    is_prose = "\n" in text or _DELIMITER.search(text) or _PROSE.search(_TEXT_COMMAND.sub("", text))
    return None if is_prose else text.removesuffix(".")


@lru_cache(maxsize=256)
def _parsed(text: str) -> list[object]:
    """Parse the expression that a text states. math-verify finds LaTeX only in a box or between delimiters."""
    from math_verify import LatexExtractionConfig, parse

    if last_box(text) is None:
        stated = _stated(text)
        if stated is None:
            return parse(text, parsing_timeout=None)
        text = f"\\boxed{{{stated}}}"
    return parse(text, [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)


def _has_expression(solution: str) -> bool:
    return bool(_parsed(solution))


def _is_equal(solution: str, reply: str) -> bool:
    from math_verify import verify

    return verify(_parsed(solution), _parsed(reply), timeout_seconds=None)


class Grader:
    """A grader compares answers with solutions. Its worker starts when it is first needed, and again once killed."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _started(self) -> Worker:
        if not (self._worker and self._worker.is_open):
            self._worker = Worker()
            try:
                self._worker.call(_start, seconds=_STARTING_SECONDS)
            except CallFailed as failure:
                self._worker.close()
                raise RunError(f"math-verify cannot be started: {failure}; install it again") from None
        return self._worker

    def can_read(self, solution: str) -> bool:
        try:
            return self._started().call(_has_expression, solution, seconds=SECONDS)
        except NoReply:
            return False

    def is_equal(self, solution: str, reply: str) -> bool:
        """Return whether a reply states the solution. One that takes too long to compare does not."""
        try:
            return self._started().call(_is_equal, solution, reply, seconds=SECONDS)
        except NoReply:
            return False
