"""Build cached prompts from the rows of data files."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megatron_ext.data.origins import RowOrigin
from megatron_ext.data.prompts.encoding import PromptEncoder
from megatron_ext.data.prompts.records import PROMPT
from megatron_ext.data.prompts.storage import PromptChunk, RowPlace, RowSummary, saving_rows
from megatron_ext.data.read.entries import DataEntry
from megatron_ext.data.records.reading import RowBatch, indexed_records, parsed_rows, read_batches
from megatron_ext.data.report import Report, place, stored_name
from megatron_ext.data.shards.building import MEDIA_ROWS, check_rows, check_unchanged, fill
from megatron_ext.data.shards.storage import Manifest
from megatron_ext.data.shards.writing import ShardWriter, writing_shards
from megatron_ext.data.workers import map_in_order
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps


class _Rows(NamedTuple):
    """This tuple holds some parsed rows of one file, for a worker to read."""

    batch: RowBatch  # without its unparsed rows
    values: list[object]
    places: list[RowPlace]


def _numbered(
    entry: DataEntry, encoder: PromptEncoder, wanted: Collection[RowOrigin] | None
) -> Iterator[_Rows]:
    """Yield an entry's rows with their places. If only some are `wanted`, positions count those alone."""
    numbers = Counter[str]()
    position = 0
    for batch in read_batches([entry], encoder.reader):
        source = str(batch.path)
        values = []
        places = []
        for line, value in parsed_rows(batch, encoder.reader):
            numbers[source] += 1
            if wanted is None or RowOrigin(source, numbers[source]) in wanted:
                values.append(value)
                places.append(RowPlace(position, numbers[source], line))
                position += 1
        progress.tick()
        step = MEDIA_ROWS if encoder.reader.media_kinds else max(1, len(values))
        for start in range(0, len(values), step):
            yield _Rows(replace(batch, rows=[]), values[start : start + step], places[start : start + step])
        if wanted is not None and position == len(wanted):
            return


def _encode(encoder: PromptEncoder, rows: _Rows) -> PromptChunk:
    chunk = PromptChunk(str(rows.batch.path), rows_read=len(rows.values), rows_parsed=len(rows.values))
    parsed = [(where.line, value) for where, value in zip(rows.places, rows.values, strict=True)]
    for index, line, record in list(indexed_records(parsed, rows.batch, encoder.reader, chunk.report)):
        with chunk.report.row(place(chunk.source, line)) as note:
            chunk.add_prompt(encoder.encode(record, rows.batch.folder, note), rows.places[index])
    return chunk


def write_prompts(
    writer: ShardWriter, chunks: Iterable[PromptChunk], prefix: Path, rows: int
) -> tuple[Report, RowSummary]:
    summary = RowSummary()
    report = fill(writer, saving_rows(chunks, prefix, summary), "Tokenizing prompts", rows)
    return report, summary


def refuse_empty(writer: ShardWriter, report: Report, names: Sequence[object]) -> None:
    if not writer.samples:
        shown = ", ".join(stored_name(name) or str(name) for name in names)
        raise InputError("\n".join([f"{shown} has no prompts:", *(report.warnings() or ["it has no rows"])]))


def build_from_files(
    entry: DataEntry,
    encoder: PromptEncoder,
    prefix: Path,
    inputs: Stamps,
    wanted: Collection[RowOrigin] | None = None,
) -> Manifest:
    """Tokenize the prompts of an entry's rows, or only of those that are `wanted`."""
    options = encoder.options
    model = encoder.model
    count = check_rows([entry], PROMPT, options, keep=False).count if wanted is None else len(wanted)
    with writing_shards(prefix, 2**31 - 1) as writer:
        chunks = map_in_order(partial(_encode, encoder), _numbered(entry, encoder, wanted), options.workers)
        report, summary = write_prompts(writer, chunks, prefix, count)
        if not options.skip_invalid:
            report.refuse_invalid()
        model.check_embedded(writer.largest_id, "the data")
        check_unchanged(inputs)
        refuse_empty(writer, report, entry.paths)
        is_used = {False: summary.is_answered, True: summary.is_continued}
        first, *others = (encoder.encoder(of_text=of_text) for of_text in is_used if is_used[of_text])
        stops = [token for used in (first, *others) for token in used.stop_ids]
        return writer.publish(report, PROMPT, model.tokenizer, stops, first.separator, first.chat_template)
