"""Keep the records that checking a file made, so that tokenizing need not read its rows again."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from megatron_ext.data.records.dialects import RecordReader
from megatron_ext.data.records.parts import Record
from megatron_ext.data.records.reading import RowBatch, indexed_records, parsed_rows
from megatron_ext.data.report import Report

MOST_KEPT = 1 << 30  # bytes of temporary disk


class BatchRecords(NamedTuple):
    path: Path
    folder: Path  # where media paths start
    rows: int
    records: list[tuple[int, int, Record]]  # each after its index among the parsed rows, and its line
    report: Report
    parsed: int  # there are more of these than `rows` if a line holds several


def read_records(reader: RecordReader, batch: RowBatch) -> BatchRecords:
    report = Report()
    rows = parsed_rows(batch, reader)
    records = list(indexed_records(rows, batch, reader, report))
    return BatchRecords(batch.path, batch.folder, len(batch.rows), records, report, len(rows))


class CheckedRows:
    """This store counts validated rows, and keeps their records for tokenizing while they fit in a temporary file."""

    def __init__(self, keep: bool) -> None:
        self.count = 0
        self._sizes: list[int] = []
        self._file: IO[bytes] | None = None
        if keep:
            with suppress(OSError):
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)

    @property
    def are_kept(self) -> bool:
        return self._file is not None

    def add(self, rows: int, pickled: bytes | None) -> None:
        """Count a batch's rows and store its pickled records. If they are None or do not fit, give up storing any."""
        self.count += rows
        if self._file is None:
            return
        if pickled and self._file.tell() + len(pickled) <= MOST_KEPT:
            with suppress(OSError):  # the disk may be full
                if self._file.write(pickled) == len(pickled):
                    self._sizes.append(len(pickled))
                    return
        self._file.close()
        self._file = None

    def batches(self) -> Iterator[bytes]:
        assert self._file is not None
        self._file.seek(0)
        for size in self._sizes:
            yield self._file.read(size)


def pack(records: BatchRecords) -> bytes:
    return pickle.dumps(records, pickle.HIGHEST_PROTOCOL)


def unpack(pickled: bytes) -> BatchRecords:
    """Unpickle a batch's records. That is safe, since only this process and its workers ever had the bytes."""
    return pickle.loads(pickled)
