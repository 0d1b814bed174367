"""Trace a dataset's samples back to the rows that they were made from."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.batch.datasets import Chain, Conversations, Recipe, Selection, Windows
from megatron_ext.data.read.entries import DataEntry
from megatron_ext.data.report import stored_name
from megatron_ext.data.samples import Dataset
from megatron_ext.data.shards.indexed import map_bytes
from megatron_ext.data.shards.storage import Shards

# A file beside cached shards. It has each document's row number within its source file, as an int64.
ROW_NUMBERS = "row-numbers"


class RowOrigin(NamedTuple):
    """A row origin names a sample's file, and its row there. Shards and plain text count their own samples instead."""

    file: str
    row: int  # from 1


def innermost(dataset: Dataset, index: int) -> tuple[Dataset, int]:
    """Return the dataset that holds a sample of a chain or a selection, and the sample's index there."""
    while isinstance(dataset, Chain | Selection):
        dataset, index = dataset.find(index)
    return dataset, index


def has_row_numbers(shards: Shards) -> bool:
    path = shards.prefix.with_name(ROW_NUMBERS)
    return path.is_file() and path.stat().st_size == 8 * shards.documents


class _Numbered(NamedTuple):
    files: list[str]
    ends: NDArray[np.int64]  # [files]: the count of documents up to the end of each
    rows: NDArray[np.int64]  # [documents]


@dataclass(frozen=True)
class RowOrigins(Recipe):
    """Row origins say where a job's samples came from. They hold its datasets as they were before any view."""

    trained: Dataset | None = None
    validated: Dataset | None = None
    # What the user gave for each prefix that the datasets read: the entry of data files, or the prefix of shards.
    sources: dict[Path, DataEntry | Path] = field(default_factory=dict)

    @cached_property
    def _numbered(self) -> dict[Path, _Numbered]:
        return {}

    def row_of(self, prefix: Path, document: int) -> RowOrigin:
        """Return the row behind a document of the shards at `prefix`, with its file's path as the shards store it."""
        source = self.sources[prefix]
        if isinstance(source, Path):
            return RowOrigin(str(source), document + 1)
        if prefix not in self._numbered:
            files, counts = zip(*Shards(prefix).manifest.sources, strict=True)
            rows = map_bytes(prefix.with_name(ROW_NUMBERS)).view("<i8")
            self._numbered[prefix] = _Numbered(list(files), np.cumsum(counts), rows)
        numbered = self._numbered[prefix]
        file = numbered.files[numbered.ends.searchsorted(document, "right")]
        return RowOrigin(file, int(numbered.rows[document]))

    def _origin(self, dataset: Dataset | None, index: int) -> RowOrigin:
        assert dataset is not None
        part, index = innermost(dataset, index)
        if isinstance(part, Windows):
            return RowOrigin(part.name, index + 1)
        assert isinstance(part, Conversations)
        file, row = self.row_of(part.prefix, part.document(index))
        return RowOrigin(stored_name(file) or file, row)

    def train(self, index: int) -> RowOrigin:
        return self._origin(self.trained, index)

    def held_out(self, index: int) -> RowOrigin:
        return self._origin(self.validated, index)
