"""Read data files into canonical records, in batches of rows that any process can finish."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from megatron_ext.data.read.entries import DataEntry
from megatron_ext.data.read.file_formats import read_rows
from megatron_ext.data.read.json_rows import parse_values
from megatron_ext.data.read.row_format import RowFormat
from megatron_ext.data.records.dialects import RecordReader
from megatron_ext.data.records.kinds import CONVERSATION, KINDS, RecordKind
from megatron_ext.data.records.parts import Record
from megatron_ext.data.report import InvalidRow, Report, place, row_on_line
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util import progress
from megatron_ext.util.files import JsonObject

# Unparsed JSON, a table's row, what was wrong with either, or the first of several rows that were read as one.
Row = bytes | JsonObject | InvalidRow | list[object]

_BATCH_ROWS = 512
_BATCH_BYTES = 1 << 19


@dataclass(frozen=True)
class RowBatch:
    """A row batch holds consecutive rows of one file, unparsed where they are JSON, for a worker to read."""

    path: Path
    rows: list[tuple[int, Row]]  # with the line that each starts on
    folder: Path  # where media paths start
    row_format: RowFormat | None


def _reader_for(row_format: RowFormat | None, reader: RecordReader) -> RecordReader:
    if not row_format:
        return reader
    adapted = type(reader)(reader.options, row_format.columns)
    adapted.media_kinds = reader.media_kinds
    return adapted


def _parsed(row: Row, reader: RecordReader) -> list[object]:
    if isinstance(row, InvalidRow):
        raise row
    if isinstance(row, dict):
        return [row]
    if isinstance(row, list):
        return row
    return [
        inner for value in parse_values(row, reader.columns.weight_keys) for inner in reader.rows_in(value)
    ]


def _files_of(entry: DataEntry, reader: RecordReader) -> Iterator[tuple[Path, Iterator[tuple[int, Row]]]]:
    """Yield each of an entry's files with its rows. Nothing after the entry's limit is read."""
    left = entry.limit

    def first(rows: Iterator[tuple[int, Row]]) -> Iterator[tuple[int, Row]]:
        nonlocal left
        assert left is not None
        for line, row in rows:
            values: list[object] = [row]
            with suppress(InvalidRow):
                values = _parsed(row, reader)
            yield line, row if len(values) <= left else values[:left]
            left = max(0, left - len(values))
            if not left:
                return

    for path in entry.paths:
        if left == 0:
            return
        rows = read_rows(path, reader.columns)
        yield path, rows if left is None else first(rows)


def _embedded_bytes(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_embedded_bytes, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes) else 0


def _grouped(rows: Iterator[tuple[int, Row]]) -> Iterator[list[tuple[int, Row]]]:
    group = []
    size = 0
    for line, row in rows:
        group.append((line, row))
        if isinstance(row, bytes):
            size += len(row)
        elif isinstance(row, dict):
            size += sum(len(value) for value in row.values() if isinstance(value, str))
            size += _embedded_bytes(row)
        if len(group) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group


def read_batches(entries: Iterable[DataEntry], reader: RecordReader) -> Iterator[RowBatch]:
    """Yield the rows of these entries in order, in batches that are bounded in rows and in bytes."""
    for entry in entries:
        for path, rows in _files_of(entry, _reader_for(entry.row_format, reader)):
            folder = reader.options.media_folder or entry.media_folder or path.parent
            for group in _grouped(rows):
                yield RowBatch(path, group, folder, entry.row_format)


def rows_digest(entry: DataEntry, reader: RecordReader) -> str:
    """Return a digest of the rows that are read from an entry, so that a capped file need not be hashed whole."""
    content = hashlib.sha256()
    for batch in read_batches([entry], reader):
        content.update(pickle.dumps((str(batch.path), batch.rows)))
        progress.tick()
    return content.hexdigest()


def count_rows(entry: DataEntry, reader: RecordReader) -> int:
    report = Report()
    good = sum(1 for batch in read_batches([entry], reader) for _ in records_in(batch, reader, report))
    return good + report.total("invalid") + report.total("dropped")


def parsed_rows(batch: RowBatch, reader: RecordReader) -> list[tuple[int, object]]:
    """Return each row of a batch with its line. An `InvalidRow` stands for one that cannot be parsed."""
    reader = _reader_for(batch.row_format, reader)
    rows: list[tuple[int, object]] = []
    for line, row in batch.rows:
        try:
            values = _parsed(row, reader)
        except InvalidRow as problem:
            values = [problem]
        rows += [(row_on_line(line, number), value) for number, value in enumerate(values, 1)]
    return rows


def indexed_records(
    rows: list[tuple[int, object]], batch: RowBatch, reader: RecordReader, report: Report
) -> Iterator[tuple[int, int, Record]]:
    """Yield the record of each good one among a batch's parsed `rows`, after its index there and its line."""
    reader = _reader_for(batch.row_format, reader)
    source = str(batch.path)
    for index, (line, value) in enumerate(rows):
        with report.row(place(source, line)) as note:
            if isinstance(value, InvalidRow):
                raise value
            kept = value
            if batch.row_format:
                with reader.audit:
                    kept = batch.row_format.apply(value, batch.folder, note)
            yield index, line, reader.record(kept, batch.folder, note, value)
    report.add_unread(reader.audit.unread)
    reader.audit.unread.clear()


def records_in(batch: RowBatch, reader: RecordReader, report: Report) -> Iterator[tuple[int, Record]]:
    for _, line, record in indexed_records(parsed_rows(batch, reader), batch, reader, report):
        yield line, record


def detect_kind(entry: DataEntry, options: EncodingOptions) -> RecordKind:
    """Return the kind of record that dataset_info.json states, or that the first recognizable row suggests."""
    if entry.row_format:
        return KINDS[entry.row_format.task]
    reader = CONVERSATION.reader(options)
    for _, row in islice(read_rows(entry.paths[0], reader.columns), 100):
        with suppress(InvalidRow):
            for value in _parsed(row, reader):
                if task := reader.suggested_task(value):
                    return KINDS[task]
    return CONVERSATION
