"""What was wrong with the rows of a source, counted and located."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.text import printable

Kind = Literal["invalid", "dropped", "cut", "noted"]
Note = Callable[[str], None]  # takes a fixed phrase, so that the rows it is said of can be counted
_LISTED = 20
PLACES_SHOWN = 3
ROW_COUNTS: dict[str, Kind] = {"cut": "cut", "dropped": "dropped", "skipped": "invalid"}  # by stored key
STORED_SUFFIX = ".stored-rows.jsonl"  # of the files that hold rows from Python or from the hub
_LINE_BITS = 32
_LONGEST_CAUSE = 600  # characters; a cause may quote a name, a path or a template's error


class InvalidRow(Exception):
    """A malformed row. The message is the cause; whoever catches it knows the file and line."""


class UselessRow(Exception):
    """A well-formed row that teaches nothing. The message is a fixed phrase, so that rows can be counted."""


def row_on_line(line: int, row: int) -> int:
    """One number for the `row`-th of several rows that start on a line. Shards store these."""
    return line + (row << _LINE_BITS) if row > 1 and line >> _LINE_BITS == 0 else line


def stored_name(source: object) -> str | None:
    """What the user knows stored rows as. None for any other source."""
    path = str(source)
    if not path.endswith(STORED_SUFFIX):
        return None
    return unquote(path.rpartition("/")[2].removesuffix(STORED_SUFFIX))


def place(source: object, line: int) -> str:
    if name := stored_name(source):
        return f"row {line} of {name}"
    row, line = divmod(line, 1 << _LINE_BITS)
    return f"{source}:{line}" + (f" (row {row})" if row else "")


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


@dataclass
class Report:
    """Keeps every count but only the first places, so its size does not grow with the data."""

    counts: Counter[tuple[Kind, str]] = field(default_factory=Counter)
    places: dict[tuple[Kind, str], list[str]] = field(default_factory=dict)

    def add(self, kind: Kind, cause: str, place: str, count: int = 1) -> None:
        if len(cause) > _LONGEST_CAUSE:
            cause = f"{cause[: _LONGEST_CAUSE // 2]} ... {cause[-_LONGEST_CAUSE // 2 :]}"
        cause = printable(cause).replace("\n", "\\n")
        if kind == "invalid":  # causes quote the row, so they are listed and not grouped
            self.extend((kind, ""), [f"{place}: {cause}"], count)
        else:
            self.extend((kind, cause), [place], count)

    @contextmanager
    def row(self, place: str) -> Iterator[Note]:
        """Surrounds the work on one row. Counts and swallows its refusal, and counts each of its notes once."""
        notes: list[str] = []
        try:
            yield notes.append
        except InvalidRow as problem:
            self.add("invalid", str(problem), place)
            return
        except UselessRow as problem:
            self.add("dropped", str(problem), place)
        for note in dict.fromkeys(notes):
            self.add("noted", note, place)

    def merge(self, other: "Report") -> None:
        for key, count in other.counts.items():
            self.extend(key, other.places[key], count)

    def extend(self, key: tuple[Kind, str], places: list[str], count: int) -> None:
        self.counts[key] += count
        known = self.places.setdefault(key, [])
        known += places[: _LISTED - len(known)]

    def total(self, kind: Kind) -> int:
        return sum(count for key, count in self.counts.items() if key[0] == kind)

    def _invalid_rows(self) -> str:
        count = self.total("invalid")
        heading = count_of(count, "malformed row") + (f" (the first {_LISTED} follow)" * (count > _LISTED))
        return "\n".join([heading + ":", *self.places["invalid", ""]])

    def refuse_invalid(self) -> None:
        if self.total("invalid"):
            raise InputError(
                f"{self._invalid_rows()}\nFix the data, or pass --skip-invalid to go on without it."
            )

    def nothing_left(self, names: Iterable[object]) -> InputError:
        shown = (stored_name(name) or str(name) for name in names)
        heading = f"{', '.join(shown)} is empty of samples to train on:"
        return InputError("\n".join([heading, *(self.warnings() or ["it has no rows"])]))

    def warnings(self) -> list[str]:
        lines = []
        for (kind, cause), count in sorted(self.counts.items()):
            if kind == "invalid":
                lines.append(f"skipped {self._invalid_rows()}")
                continue
            places = self.places[kind, cause][:PLACES_SHOWN]
            where = ", ".join(places) + ", ..." * (count > len(places))
            rows = count_of(count, "row") if kind == "noted" else f"{kind} {count_of(count, 'row')}"
            lines.append(f"{rows}: {cause} ({where})")
        return lines

    def warn(self) -> None:
        for line in self.warnings():
            progress.warn(line)
