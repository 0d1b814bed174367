"""Write the file of `evaluate --rows`: a line for each sample, in the data's order (docs/evaluating.md)."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import IO, NamedTuple

from megatron_ext.data.origins import RowOrigin
from megatron_ext.generation.judging import JudgedRow
from megatron_ext.objectives.inputs import Arrays
from megatron_ext.util import progress
from megatron_ext.util.errors import RunError
from megatron_ext.util.files import JsonObject, atomic
from megatron_ext.util.text import json_line


class Section(NamedTuple):
    """A section is the samples of `--data`, or those of the validation data."""

    is_validation: bool
    entries: Sequence[tuple[str, int]]  # the name and the number of samples of each consecutive part
    origin: Callable[[int], RowOrigin]
    figures: Arrays


def _answers_of(row: JudgedRow) -> JsonObject:
    """Return a row's generated answers with their rewards, and the mean of those."""
    answers = [
        {"message": message, "finish": answer.finish, "reward": reward.total, "rewards": reward.values}
        | ({"extra": reward.extra} if reward.extra else {})
        for answer, message, reward in zip(
            row.answered.answers, row.answered.messages, row.rewards, strict=True
        )
    ]
    totals = [reward.total for reward in row.rewards if reward.total is not None]
    return {"reward": fmean(totals) if totals else None, "answers": answers}


@dataclass
class RowsFile:
    """A rows file gathers samples' figures in memory, and their generated answers in a scratch file."""

    path: Path
    scratch: IO[bytes]
    splits_entries: bool  # whether the validation samples are rows of `--data` too
    sections: list[Section] = field(default_factory=list)
    _offsets: dict[tuple[bool, int], int] = field(default_factory=dict)

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"could not write --rows {self.path}: {error.strerror}; fix that and run again"
            ) from None

    def add_answers(self, is_validation: bool, rows: Sequence[JudgedRow]) -> None:
        with self._reporting_failure():
            for row in rows:
                self._offsets[is_validation, row.sample] = self.scratch.tell()
                self.scratch.write(json.dumps(_answers_of(row)).encode() + b"\n")
            self.scratch.flush()

    def _in_order(self) -> list[tuple[int, int, RowOrigin, int, int]]:
        """Return each sample's entry, file, origin, section and index, sorted. A split or a draw has shuffled them."""
        entries: dict[tuple[str, bool], int] = {}
        files: dict[tuple[int, str], int] = {}
        places = []
        for number, section in enumerate(self.sections):
            is_apart = section.is_validation and not self.splits_entries
            names = (name for name, size in section.entries for _ in range(size))
            for index, name in enumerate(names):
                progress.tick()
                origin = section.origin(index)
                entry = entries.setdefault((name, is_apart), len(entries))
                places.append(
                    (entry, files.setdefault((entry, origin.file), len(files)), origin, number, index)
                )
        return sorted(places)

    def _lines(self) -> Iterator[JsonObject]:
        for _, _, origin, number, index in self._in_order():
            section = self.sections[number]
            line: JsonObject = {"row": origin.row, "file": origin.file}
            if len(self.sections) > 1:
                line["validation"] = section.is_validation
            line |= {name: values[index].item() for name, values in section.figures.items()}
            if (section.is_validation, index) in self._offsets:
                self.scratch.seek(self._offsets[section.is_validation, index])
                line |= json.loads(self.scratch.readline())
            yield line

    def write(self) -> None:
        with self._reporting_failure(), atomic(self.path) as temporary, temporary.open("wb") as file:
            for line in self._lines():
                progress.tick()
                file.write(json_line(line).encode() + b"\n")
