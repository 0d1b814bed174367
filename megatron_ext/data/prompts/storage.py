"""Store prompts in the cache, as shards of untrained tokens with a table of their rows, and read them back."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from megatron_ext.data.batch.datasets import Recipe, unchanged_shards
from megatron_ext.data.media.modalities import MediaFormat
from megatron_ext.data.prompts.encoding import EncodedPrompt
from megatron_ext.data.prompts.rows import PromptRow
from megatron_ext.data.report import PLACES_SHOWN, Report
from megatron_ext.data.samples import Sample
from megatron_ext.data.shards.indexed import map_bytes
from megatron_ext.data.shards.storage import Shards
from megatron_ext.data.shards.writing import Chunk
from megatron_ext.util import files
from megatron_ext.util.digests import digest, file_digest, file_digests
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps

# These files lie beside the shards.
_ROWS = "rows.jsonl"
# [documents, 3] of int64: where a row ends in `_ROWS`, and its position and number, as in `RowPlace`.
_TABLE = "rows.table"
_END, _POSITION = range(2)
_SUMMARY = "rows.json"
_STORED = ("prompt", "tools", "reference", "columns", "settings", "is_continued")


@dataclass(frozen=True)
class RowPlace:
    position: int  # from 0, among all the rows that were read, with those that gave no prompt
    number: int  # from 1, within its file
    line: int


class RowSummary(BaseModel):
    rows: int = 0  # that were read
    has_text: bool = False  # whether any prompt is a string
    is_continued: bool = False  # whether any prompt is plain text
    is_answered: bool = False  # whether any prompt is not
    digest: str = ""  # of what rewards read; it has no paths
    checksums: list[str] = []


def _as_json(value: object) -> bytes:
    """Encode a value as JSON. A table's cell of bytes becomes null."""
    return json.dumps(value, default=lambda cell: None if isinstance(cell, bytes) else str(cell)).encode()


@dataclass
class PromptChunk(Chunk):
    """A prompt chunk also carries each document's row, encoded for the file."""

    rows: list[tuple[RowPlace, bytes]] = field(default_factory=list)
    row_digests: bytearray = field(default_factory=bytearray)
    has_text: bool = False
    is_continued: bool = False
    is_answered: bool = False

    def add_prompt(self, prompt: EncodedPrompt, place: RowPlace) -> None:
        row = prompt.row
        self.add(prompt.document, place.line)
        self.rows.append((place, _as_json({name: getattr(row, name) for name in _STORED}) + b"\n"))
        self.row_digests += hashlib.sha256(_as_json([place.position, row.reference, row.columns])).digest()
        self.has_text |= isinstance(row.prompt, str)
        self.is_continued |= row.is_continued
        self.is_answered |= not row.is_continued


def _paths(prefix: Path) -> list[Path]:
    return [prefix.with_name(_ROWS), prefix.with_name(_TABLE)]


def saving_rows(chunks: Iterable[PromptChunk], prefix: Path, summary: RowSummary) -> Iterator[PromptChunk]:
    """Yield the chunks, and write their rows beside `prefix`. `summary` is filled in, and written last."""
    rows_path, table_path = _paths(prefix)
    content = hashlib.sha256()
    with (
        files.atomic(rows_path) as new_rows,
        files.atomic(table_path) as new_table,
        new_rows.open("wb") as rows,
        new_table.open("wb") as table,
    ):
        end = 0
        for chunk in chunks:
            entries = []
            for place, row in chunk.rows:
                end += rows.write(row)
                entries.append((end, place.position, place.number))
            table.write(np.array(entries, "<i8").tobytes())
            content.update(chunk.row_digests)
            summary.rows += chunk.rows_parsed
            summary.has_text |= chunk.has_text
            summary.is_continued |= chunk.is_continued
            summary.is_answered |= chunk.is_answered
            yield chunk
    summary.digest = content.hexdigest()[:32]
    summary.checksums = list(map(file_digest, _paths(prefix)))
    files.write_json(prefix.with_name(_SUMMARY), summary.model_dump())


def read_summary(prefix: Path) -> RowSummary:
    return RowSummary.model_validate(files.read_json(prefix.with_name(_SUMMARY)))


def has_intact_rows(shards: Shards) -> bool:
    paths = _paths(shards.prefix)
    try:
        return all(map(Path.is_file, paths)) and read_summary(shards.prefix).checksums == file_digests(paths)
    except ValueError:  # the summary is missing or damaged
        return False


def row_stamps(prefix: Path) -> Stamps:
    return Stamps(_paths(prefix))


@dataclass(frozen=True)
class Room:
    """The room is the count of tokens that a prompt must stay below, so that one more fits."""

    tokens: int
    is_option: bool  # whether it is --max-length, and not the model's context

    @property
    def cause(self) -> str:
        limit = "--max-length" if self.is_option else "the model's context of"
        return f"the prompt leaves no room for an answer in {limit} {self.tokens:,}"

    def refusal(self, place: str, length: int, advice: str = "") -> InputError:
        remedy = "raise --max-length" if self.is_option else "shorten it"
        return InputError(f"{place}: {self.cause}, since it has {length:,} tokens", remedy + advice)


@dataclass(frozen=True)
class StoredPrompts(Recipe):
    """This dataset serves the cached prompts that leave room for an answer."""

    prefix: Path
    content_digest: str
    rows_digest: str
    room: Room
    media_format: MediaFormat | None
    rows_before: int | None  # in the data's earlier entries; None numbers each row within its file

    @cached_property
    def _shards(self) -> Shards:
        return unchanged_shards(self.prefix, self.content_digest, self.media_format)

    @cached_property
    def _rows(self) -> NDArray[np.uint8]:
        return map_bytes(self.prefix.with_name(_ROWS))

    @cached_property
    def _table(self) -> NDArray[np.int64]:
        return map_bytes(self.prefix.with_name(_TABLE)).view("<i8").reshape(-1, 3)

    @cached_property
    def _overlong(self) -> NDArray[np.int64]:
        return np.flatnonzero(self._shards.lengths >= self.room.tokens)  # a document is one sequence

    @cached_property
    def _kept_before(self) -> NDArray[np.int64]:
        """Return how many prompts are kept before each overlong one."""
        return self._overlong - np.arange(len(self._overlong))

    def _documents(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return indices + self._kept_before.searchsorted(indices, "right")

    def _document(self, index: int) -> int:
        return int(self._documents(np.array(range(len(self))[index])))

    def refuse_overlong(self) -> None:
        for document in self._overlong[:1].tolist():
            length = int(self._shards.lengths[document])
            raise self.room.refusal(self._shards.locate(document), length, ", or use --overlong drop")

    @property
    def report(self) -> Report:
        report = Report()
        if len(self._overlong):
            places = list(map(self._shards.locate, self._overlong[:PLACES_SHOWN].tolist()))
            report.extend(("dropped", self.room.cause), places, len(self._overlong))
        return report

    @property
    def positions(self) -> NDArray[np.int64]:
        """Return each prompt's `RowPlace.position`."""
        return np.delete(self._table[:, _POSITION], self._overlong)

    @property
    def fingerprint(self) -> str:
        return digest([self.content_digest, self.rows_digest, len(self._overlong), self.rows_before])

    def __len__(self) -> int:
        return self._shards.documents - len(self._overlong)

    def __getitem__(self, index: int) -> Sample:
        sample = self._shards.sample(self._document(index))
        assert isinstance(sample, Sample)
        return sample

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._shards.lengths[self._documents(np.asarray(indices, np.int64))].astype(np.int64)

    def locate(self, index: int) -> str:
        return self._shards.locate(self._document(index))

    def row(self, index: int) -> PromptRow:
        document = self._document(index)
        start = self._table[document - 1, _END] if document else 0
        end, position, number = self._table[document].tolist()
        if self.rows_before is not None:
            number = self.rows_before + position + 1
        stored = json.loads(self._rows[start:end].tobytes())
        return PromptRow(number, self._shards.locate(document), **stored)
