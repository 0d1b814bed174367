"""From data files to canonical records, in batches that any process can finish."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from megatron_ext.data.read.columns import Columns
from megatron_ext.data.read.json_rows import json_rows, parse_values
from megatron_ext.data.read.streams import read_blocks
from megatron_ext.data.read.table_rows import arrow_rows, delimited_rows, is_arrow, text_rows
from megatron_ext.data.records.dialects import Dialects, Record
from megatron_ext.data.report import InvalidRow, Report, UselessRow, place, row_on_line
from megatron_ext.data.samples import Task
from megatron_ext.options.data import EncodingOptions

Row = bytes | dict[str, Any] | InvalidRow  # unparsed JSON, a table's row, or what was wrong with either

_BATCH_ROWS = 512
_BATCH_BYTES = 1 << 19


@dataclass(frozen=True)
class Batch:
    path: Path
    rows: list[tuple[int, Row]]  # with the line that each starts on


def dialects_for(options: EncodingOptions, task: Task) -> Dialects:
    join = "\n" if options.alpaca_join is None else options.alpaca_join
    return Dialects(
        task, Columns(options.columns or ()), join, options.sep_token is not None, options.media_folder
    )


def read_rows(path: Path, columns: Columns) -> Iterator[tuple[int, Row]]:
    """The content chooses the container. The name only tells a table or plain text from broken JSON."""
    if is_arrow(path):
        return arrow_rows(path, columns)
    blocks = read_blocks(path)
    head = next(blocks, b"")
    suffixes = {suffix.lower() for suffix in path.suffixes}
    start = b"".join(head[:4096].split())
    if start.startswith((b'{"', b'[{"', b'[[{"')) or suffixes & {".json", ".jsonl", ".ndjson"}:
        return json_rows(head, blocks, path)
    if not suffixes & {".csv", ".tsv", ".txt"} and start[:1] in b"{[":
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


def _parsed(row: Row, dialects: Dialects) -> list[Any]:
    if isinstance(row, InvalidRow):
        raise row
    if isinstance(row, dict):
        return [row]
    return [inner for value in parse_values(row) for inner in dialects.rows_in(value)]


def records_in(batch: Batch, dialects: Dialects, report: Report) -> Iterator[tuple[int, Record]]:
    """Each good row's line and record. The other rows go to `report`."""
    folder = batch.path.parent
    for line, row in batch.rows:
        try:
            values = _parsed(row, dialects)
        except InvalidRow as problem:
            report.reject(problem, place(batch.path, line))
            continue
        for number, value in enumerate(values, 1):
            own = row_on_line(line, number)
            notes = list[str]()
            try:
                record = dialects.record(value, folder, notes.append)
            except (InvalidRow, UselessRow) as problem:
                report.reject(problem, place(batch.path, own))
                continue
            for note in notes:
                report.add("noted", note, place(batch.path, own))
            yield own, record


def detect_task(path: Path, options: EncodingOptions) -> Task:
    """The task that the first recognisable row suggests."""
    dialects = dialects_for(options, "sft")
    for _, row in islice(read_rows(path, dialects.columns), 100):
        try:
            task = next(filter(None, map(dialects.suggested_task, _parsed(row, dialects))), None)
        except InvalidRow:
            continue
        if task:
            return task
    return "sft"
