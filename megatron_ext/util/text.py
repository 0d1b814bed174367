"""Keep users' text inside messages short, and unable to drive a terminal."""

import json
import re
import reprlib

# Control characters but tab and line break, the marks that reverse a line, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# JSON allows these raw: controls that a terminal obeys, and separators that would make one record two.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_QUOTE = 60

_brief = reprlib.Repr()  # it stops at a depth, so a YAML file's aliases are never expanded
_brief.maxlevel = 3
_brief.maxstring = _brief.maxother = _brief.maxlong = 4 * _LONGEST_QUOTE


def printable(text: str) -> str:
    """Return the text with each unsafe character escaped. Everything shown on a terminal passes through this."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def json_line(value: object, *, only_ascii: bool = False) -> str:
    """Return a value as JSON that is one line for every reader, and is safe to print."""
    line = json.dumps(value, ensure_ascii=only_ascii)
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def quote(value: object) -> str:
    """Return the start of `repr(value)`."""
    text = _brief.repr(value)
    return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."
