"""From data files to canonical records, in batches that any process can finish."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from megatron_ext.data.read.columns import Columns
from megatron_ext.data.read.json_rows import json_rows, parse_values
from megatron_ext.data.read.streams import read_blocks
from megatron_ext.data.read.table_rows import arrow_rows, delimited_rows, is_arrow, text_rows
from megatron_ext.data.records.dialects import RecordReader
from megatron_ext.data.records.kinds import CONVERSATION, KINDS, RecordKind
from megatron_ext.data.records.parts import Record
from megatron_ext.data.report import InvalidRow, Report, place, row_on_line
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.files import JsonObject

Row = bytes | JsonObject | InvalidRow  # unparsed JSON, a table's row, or what was wrong with either

_BATCH_ROWS = 512
_BATCH_BYTES = 1 << 19


@dataclass(frozen=True)
class Batch:
    path: Path
    rows: list[tuple[int, Row]]  # with the line that each starts on


def read_rows(path: Path, columns: Columns) -> Iterator[tuple[int, Row]]:
    """The content chooses the container. The name only tells a table or plain text from broken JSON."""
    if is_arrow(path):
        return arrow_rows(path, columns)
    blocks = read_blocks(path)
    head = next(blocks, b"")
    suffixes = {suffix.lower() for suffix in path.suffixes}
    start = b"".join(head[:4096].split())
    is_json = start.startswith((b'{"', b'[{"', b'[[{"')) or suffixes & {".json", ".jsonl", ".ndjson"}
    if is_json or (start[:1] in b"{[" and not suffixes & {".csv", ".tsv", ".txt"}):
        return json_rows(head, blocks, path)
    read = text_rows if ".txt" in suffixes else delimited_rows
    return read(head, chain([head], blocks), path, columns)


def read_batches(paths: Iterable[Path], columns: Columns) -> Iterator[Batch]:
    for path in paths:
        rows = []
        size = 0
        for line, row in read_rows(path, columns):
            rows.append((line, row))
            if isinstance(row, bytes):
                size += len(row)
            elif isinstance(row, dict):
                size += sum(len(value) for value in row.values() if isinstance(value, str))
            if len(rows) == _BATCH_ROWS or size >= _BATCH_BYTES:
                yield Batch(path, rows)
                rows = []
                size = 0
        if rows:
            yield Batch(path, rows)


def _parsed(row: Row, reader: RecordReader) -> list[object]:
    if isinstance(row, InvalidRow):
        raise row
    if isinstance(row, dict):
        return [row]
    return [inner for value in parse_values(row) for inner in reader.rows_in(value)]


def records_in(batch: Batch, reader: RecordReader, report: Report) -> Iterator[tuple[int, Record]]:
    """Each good row's line and record. The other rows go to `report`."""
    folder = reader.options.media_folder or batch.path.parent
    for line, row in batch.rows:
        values: list[object] = []
        with report.row(place(batch.path, line)):
            values = _parsed(row, reader)
        for number, value in enumerate(values, 1):
            own = row_on_line(line, number)
            with report.row(place(batch.path, own)) as note:
                yield own, reader.record(value, folder, note)


def detect_kind(path: Path, options: EncodingOptions) -> RecordKind:
    """The kind that the first recognisable row suggests."""
    reader = CONVERSATION.reader(options)
    for _, row in islice(read_rows(path, reader.columns), 100):
        with suppress(InvalidRow):
            if task := next(filter(None, map(reader.suggested_task, _parsed(row, reader))), None):
                return KINDS[task]
    return CONVERSATION
