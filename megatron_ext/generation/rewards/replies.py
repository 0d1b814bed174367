"""Find what a reply or a solution states: its text after any reasoning, its boxed part, and its final number."""

import re
from fractions import Fraction

from megatron_ext.data.records.reasoning import END_THINK, THINK

_FENCE = "```"
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen after a word, a number or a bracket is no sign: 3-5 ends with 5.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)\]-])-)?[$€£¥]?(?P<top>(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?)(?:/(?P<bottom>{_DIGITS}))?"
)
_LATEX_FRACTION = re.compile(
    r"(-?)\\[dt]?frac\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))"
)
_UNIT = re.compile(r"\^\{?\\circ\}?|(?<=[a-z}])\^\{?[23]\}?$")
_IRRATIONAL = re.compile(r"\\(?:sqrt|pi|infty|log|ln|sin|cos|tan|pm)(?![a-z])|[π√]")
_HASHES = re.compile(r"####[ \t]*(.*)")
_SPELLINGS = {"{,}": ",", ",\\!": ",", "\\,": "", "\\$": "$", "\N{MINUS SIGN}": "-"}


def reply_in(text: str) -> str:
    """Return a text without its reasoning, and only what is in its last <answer> tags if it has any."""
    reply = text.rpartition(END_THINK)[2].strip()
    if reply.startswith(THINK):  # the reasoning never ended
        return ""
    before, closed, _ = reply.rpartition("</answer>")
    if closed and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    return reply


def unfenced(text: str) -> str:
    """Return the code in a text that is one fenced block, or else the text."""
    _, has_lines, code = text.partition("\n")
    if has_lines and text.startswith(_FENCE) and code.endswith(_FENCE):
        return code.removesuffix(_FENCE).strip()
    return text


def last_box(text: str) -> str | None:
    r"""Return what is in a text's last \boxed{}, or None if it has none that is closed."""
    starts = [match.end() for match in _BOX.finditer(text)]
    if not starts:
        return None
    depth = 1
    for match in _BRACE.finditer(text, starts[-1]):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return text[starts[-1] : match.start()].strip()
    return None


def after_hashes(text: str) -> str | None:
    """Return the number after the last ####, as GSM8K writes its answers. A Markdown heading is no such line."""
    for line in reversed(_HASHES.findall(text)):
        stated: str = line.strip().removesuffix(".")
        if _NUMBER.fullmatch(stated):
            return stated
    return None


def _value(match: re.Match[str]) -> Fraction | None:
    try:
        top, bottom = (Fraction(part.replace(",", "")) for part in (match["top"], match["bottom"] or "1"))
        return (-top if match["sign"] else top) / bottom
    except (ValueError, ZeroDivisionError):  # Python refuses a number of thousands of digits
        return None


def final_number(text: str) -> Fraction | None:
    """Return the number in a text's last box, or else the one after ####, or else its last number."""
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    # The space keeps the whole part of a mixed number apart from its fraction.
    text = _LATEX_FRACTION.sub(
        lambda match: f" {match[1]}{match[2] or match[3]}/{match[4] or match[5]}", text
    )
    box = last_box(text)
    if box is not None:
        numbers = list(_NUMBER.finditer(_UNIT.sub("", box.replace("- ", "-"))))
        return _value(numbers[0]) if len(numbers) == 1 and not _IRRATIONAL.search(box) else None
    numbers = list(_NUMBER.finditer(after_hashes(text) or text))
    return _value(numbers[-1]) if numbers else None
