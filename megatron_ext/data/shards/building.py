"""Build shards from data files or from Pai's shards."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from megatron_ext.data.read.entries import DataEntry
from megatron_ext.data.records.dialects import RecordReader
from megatron_ext.data.records.kinds import RecordKind
from megatron_ext.data.records.parts import media_of, media_parts
from megatron_ext.data.records.reading import RowBatch, count_rows, read_batches, records_in
from megatron_ext.data.report import Report, count_of, place, stored_name
from megatron_ext.data.shards.checked_rows import CheckedRows, pack, read_records, unpack
from megatron_ext.data.shards.pai import ForeignShards
from megatron_ext.data.shards.storage import Manifest
from megatron_ext.data.shards.writing import Chunk, ShardWriter, writing_shards
from megatron_ext.data.tokenize.documents import within_limit
from megatron_ext.data.tokenize.media.placeholders import MediaEncoder, MediaTextEncoder
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.data.tokenize.record_encoder import Encoder, SeparatorEncoder, TemplateEncoder, TextEncoder
from megatron_ext.data.tokenize.spans import TRAINED, Document
from megatron_ext.data.tokenize.tokenizer import separator_id, special_tokens
from megatron_ext.data.unused_options import recorded_options
from megatron_ext.data.workers import map_in_order
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util import files, progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps
from megatron_ext.util.text import quote

MEDIA_ROWS = 32  # in a chunk; content digests depend on it, since the format is hashed after the first
_PAI_ROWS = 256
_NO_STOP = "no answer ends in a special token; were these shards made with this model's tokenizer?"


def _check_batch(
    reader: RecordReader, keep: bool, batch: RowBatch
) -> tuple[int, bytes | None, Report, set[tuple[str, str]]]:
    """Parse a batch of rows, and return its row count, pickled records, report and the user-named columns found.

    Each column is paired with the name of the dataset_info.json entry that named it.
    """
    read = read_records(reader, batch)
    owner = batch.row_format.name if batch.row_format else ""
    met = (batch.row_format or reader).columns.met
    # Rows with media are read again, by the rules of their model. A batch's first row is a cheap sign of them.
    has_media = any(media_of(record) for *_, record in read.records[:1])
    pickled = pack(read) if keep and not has_media else None
    return read.rows, pickled, read.report, {(owner, column) for column in met}


def _check_columns(entry: DataEntry, reader: RecordReader, met: set[tuple[str, str]]) -> None:
    described = entry.row_format
    if described and not described.spelled_out:
        return
    for column, field in (described or reader).columns.chosen.items():
        if (described.name if described else "", column) in met:
            continue
        naming = f"--columns {field}={column}"
        if described:
            naming = f"{described.name} reads {quote(described.names[field])}"
        if entry.limit is None:
            source = stored_name(entry.paths[0]) or entry.paths[0]
            raise InputError(f"{naming}: no row of {source} has that column; check its spelling")
        progress.warn(f"{naming}: none of the rows that are read has that column; check its spelling")


def check_rows(
    entries: list[DataEntry], kind: RecordKind, options: EncodingOptions, *, keep: bool = True
) -> CheckedRows:
    """Count the rows and refuse malformed ones, in a small part of the time that tokenizing takes."""
    reader = kind.reader(options)
    report = Report()
    rows = CheckedRows(keep=keep and not kind.windowed)  # plain text costs little to read again
    met: set[tuple[str, str]] = set()
    check = partial(_check_batch, reader, rows.are_kept)
    with progress.track("Checking rows") as advance:
        for count, pickled, found, columns in map_in_order(
            check, read_batches(entries, reader), options.workers
        ):
            rows.add(count, pickled)
            report.merge(found)
            met |= columns
            advance(count)
    if rows.count > report.total("invalid"):
        for entry in entries:
            _check_columns(entry, reader, met)
    if not options.skip_invalid:
        report.refuse_invalid()
    return rows


def warn_if_not_as_wanted(entries: list[DataEntry], kind: RecordKind, options: EncodingOptions) -> None:
    """Warn that an entry's count of rows is not applied, in a command that uses each row once."""
    for entry in entries:
        if not entry.wanted:
            continue
        rows = count_rows(entry, kind.reader(options))
        if rows != entry.wanted:
            progress.warn(
                f"each of the {count_of(rows, 'row')} of {entry.name} is used once here; only training on the "
                f"entry itself draws or repeats them to make {entry.wanted:,}"
            )


def _encode_batch(reader: RecordReader, encoder: Encoder, source: RowBatch | bytes) -> Chunk:
    batch = unpack(source) if isinstance(source, bytes) else read_records(reader, source)
    chunk = Chunk(str(batch.path), batch.report, batch.rows, batch.parsed)
    started = []
    # Each stage runs over the whole batch. Taking turns row by row would keep emptying the processor's caches.
    for index, line, record in batch.records:
        where = place(chunk.source, line)
        with chunk.report.row(where) as note:
            started.append((index, line, where, encoder.start_document(record, batch.folder, note)))
    for index, line, where, finish in started:
        with chunk.report.row(where):
            chunk.add(within_limit(finish(), reader.options, chunk.report, where), line)
            chunk.row_indices.append(index)
    return chunk


def _divided(batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
    """Yield smaller batches for the workers, since decoding media takes far longer than tokenizing."""
    for batch in batches:
        for start in range(0, len(batch.rows), MEDIA_ROWS):
            yield replace(batch, rows=batch.rows[start : start + MEDIA_ROWS])


def media_state(entry: DataEntry, kind: RecordKind, options: EncodingOptions) -> str:
    """Return a digest that changes when any media file of an entry's rows appears, goes or is written to."""
    reader = kind.reader(options)
    state = hashlib.sha256()
    for batch in read_batches([entry], reader):
        for _, record in records_in(batch, reader, Report()):
            for _, path in media_parts(record, batch.folder):
                state.update(json.dumps([str(path), path.stat().st_size, path.stat().st_ctime_ns]).encode())
        progress.tick()
    return state.hexdigest()


def _saving_row_numbers(chunks: Iterable[Chunk], path: Path) -> Iterator[Chunk]:
    """Yield the chunks, and write each document's row number within its source to a file."""
    rows_before = Counter[str]()
    with files.atomic(path) as temporary, temporary.open("wb") as file:
        for chunk in chunks:
            file.write((np.array(chunk.row_indices, "<i8") + rows_before[chunk.source] + 1).data)
            rows_before[chunk.source] += chunk.rows_parsed
            yield chunk


def fill(writer: ShardWriter, chunks: Iterable[Chunk], activity: str, rows: int) -> Report:
    report = Report()
    with progress.track(activity, rows) as advance:
        for chunk in chunks:
            report.merge(chunk.report)
            writer.append(chunk)
            advance(chunk.rows_read)
    return report


def _answer_endings(document: Document) -> Iterator[int]:
    end = 0
    for length, mode in zip(document.lengths, document.modes, strict=True):
        end += length
        if mode == TRAINED:
            yield from document.ids[end - min(length, 2) : end]  # Pai trains the line break after the end too


def check_unchanged(inputs: Stamps) -> None:
    changed = inputs.changed()
    if changed:
        raise InputError(f"{changed} changed while it was being read; run again once it is complete")


def _check_complete(writer: ShardWriter, report: Report, names: list[Path], inputs: Stamps) -> None:
    check_unchanged(inputs)
    if not writer.samples:
        raise report.nothing_left(names)


@dataclass(frozen=True)
class ShardBuilder:
    """A shard builder writes one kind of record for one model. Callers snapshot `inputs` before reading the files."""

    options: EncodingOptions
    kind: RecordKind
    model: TargetModel

    @property
    def reads_media(self) -> bool:
        """Return whether tokenizing applies the model's own media rules to rows, which `check_rows` cannot do."""
        return self.model.media_format is not None and (self.kind.windowed or self.options.sep_token is None)

    @cached_property
    def encoder(self) -> Encoder:
        tokenizer = self.model.tokenizer
        form = self.model.media_format
        if self.kind.windowed:
            return MediaTextEncoder(tokenizer, form, self.options) if form else TextEncoder(tokenizer)
        if self.options.sep_token is not None:
            separator = separator_id(self.options.sep_token, tokenizer)
            return SeparatorEncoder(tokenizer, separator, only_last=self.options.trains_only_the_end)
        if form:
            return MediaEncoder(tokenizer, form, self.options, self.model.processor_bos_ids())
        return TemplateEncoder(tokenizer, self.options)

    def from_files(
        self,
        entries: list[DataEntry],
        rows: CheckedRows,
        prefix: Path,
        inputs: Stamps,
        row_numbers: Path | None = None,
    ) -> Manifest:
        tokenizer = self.model.tokenizer
        encoder = self.encoder
        reader = self.kind.reader(self.options)
        if self.reads_media and self.model.media_format:
            reader.media_kinds = tuple(self.model.media_format.tokens)
        user = "the chat template" if encoder.chat_template else "the separator or end of text"
        self.model.check_embedded(max(encoder.extra_ids), user)
        largest_possible_id = max(*encoder.extra_ids, *tokenizer.backend_tokenizer.get_vocab().values())
        with writing_shards(prefix, largest_possible_id) as writer:
            batches: Iterable[RowBatch | bytes]
            if self.reads_media:
                batches = _divided(read_batches(entries, reader))
            else:
                batches = rows.batches() if rows.are_kept else read_batches(entries, reader)
            chunks = map_in_order(partial(_encode_batch, reader, encoder), batches, self.options.workers)
            if row_numbers:
                chunks = _saving_row_numbers(chunks, row_numbers)
            report = fill(writer, chunks, "Tokenizing", rows.count)
            if not self.options.skip_invalid:
                report.refuse_invalid()
            self.model.check_embedded(writer.largest_id, "the data")
            _check_complete(writer, report, [path for entry in entries for path in entry.paths], inputs)
            stops = encoder.stop_ids
            made_with = recorded_options(self.options)
            return writer.publish(
                report, self.kind, tokenizer, stops, encoder.separator, encoder.chat_template, made_with
            )

    def _unpacked(self, shards: ForeignShards, endings: Counter[int]) -> Iterator[Chunk]:
        for first in range(0, len(shards.lengths), _PAI_ROWS):
            chunk = Chunk(str(shards.prefix), rows_read=min(_PAI_ROWS, len(shards.lengths) - first))
            for row in range(first, first + chunk.rows_read):
                where = place(shards.prefix, row + 1)
                for document in shards.samples_in(row, chunk.report):
                    endings.update(_answer_endings(document))
                    with chunk.report.row(where):
                        chunk.add(within_limit(document, self.options, chunk.report, where), row + 1)
            yield chunk

    def from_pai(self, sources: list[ForeignShards], prefix: Path, inputs: Stamps) -> Manifest:
        """Rewrite Pai's SFT shards without packing or padding. The tokens and targets stay as they were."""
        endings = Counter[int]()
        names = [shards.prefix for shards in sources]
        chunks = (chunk for shards in sources for chunk in self._unpacked(shards, endings))
        with writing_shards(prefix, 2**31 - 1) as writer:
            report = fill(
                writer, chunks, "Reading Pai's shards", sum(len(shards.lengths) for shards in sources)
            )
            self.model.check_embedded(writer.largest_id, names[0])
            special = special_tokens(self.model.tokenizer)
            stops = [token for token, _ in endings.most_common() if token in special][:1]
            if not stops:
                report.add("noted", _NO_STOP, str(names[0]), writer.samples)
            _check_complete(writer, report, names, inputs)
            return writer.publish(report, self.kind, self.model.tokenizer, stops, sources[0].separator, None)
