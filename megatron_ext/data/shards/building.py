"""Builds shards from data files or from Pai's shards."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from megatron_ext.data.records.attachments import media_parts
from megatron_ext.data.records.dialects import Dialects
from megatron_ext.data.records.reading import Batch, dialects_for, read_batches, records_in
from megatron_ext.data.report import Report, UselessRow, place
from megatron_ext.data.samples import Task
from megatron_ext.data.shards.pai import ForeignShards
from megatron_ext.data.shards.storage import Chunk, Manifest, ShardWriter, writing_shards
from megatron_ext.data.tokenize.documents import (
    OVERLONG,
    TRAINED,
    Document,
    cut,
    longest_side,
    overlong_error,
)
from megatron_ext.data.tokenize.record_encoder import Encoder
from megatron_ext.data.tokenize.tokenizer import (
    Tokenizer,
    check_embedded,
    special_tokens,
    vocabulary_fingerprint,
)
from megatron_ext.data.workers import map_in_order
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps

_MEDIA_ROWS = 32


def fitted(document: Document, options: EncodingOptions, report: Report, where: str) -> Document | None:
    """Applies the over-long policy. None if the sample is dropped."""
    if not options.max_length or longest_side(document) <= options.max_length:
        return document
    if options.overlong == "error":
        raise overlong_error(where, longest_side(document), options.max_length)
    try:
        if options.overlong == "drop":
            raise UselessRow(OVERLONG)
        document = cut(document, options.max_length)
    except UselessRow as problem:
        report.reject(problem, where)
        return None
    report.add("cut", OVERLONG, where)
    return document


def _add_fitted(chunk: Chunk, document: Document, line: int, options: EncodingOptions) -> None:
    if kept := fitted(document, options, chunk.report, place(chunk.source, line)):
        chunk.add(kept, line)


def _check_batch(dialects: Dialects, batch: Batch) -> tuple[int, Report, set[str]]:
    report = Report()
    for _ in records_in(batch, dialects, report):
        pass
    return len(batch.rows), report, dialects.columns.met


def check_rows(paths: list[Path], task: Task, options: EncodingOptions) -> int:
    """Counts the rows and refuses malformed ones, in a small part of the time that tokenizing takes."""
    dialects = dialects_for(options, task)
    report = Report()
    rows = 0
    batches = read_batches(paths, dialects.columns)
    with progress.track("Checking rows") as advance:
        for count, found, met in map_in_order(partial(_check_batch, dialects), batches, options.workers):
            rows += count
            report.merge(found)
            dialects.columns.met.update(met)
            advance(count)
    for column, field in dialects.columns.chosen.items():
        if column not in dialects.columns.met and rows > report.total("invalid"):
            raise InputError(
                f"--columns {field}={column}: no row of {paths[0]} has that column; check its spelling"
            )
    if not options.skip_invalid:
        report.refuse_invalid()
    return rows


def _encode_batch(dialects: Dialects, encoder: Encoder, options: EncodingOptions, batch: Batch) -> Chunk:
    chunk = Chunk(str(batch.path), rows_read=len(batch.rows))
    for line, document in encoder.encode(records_in(batch, dialects, chunk.report), batch.path, chunk.report):
        _add_fitted(chunk, document, line, options)
    return chunk


def _divided(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Decoding media takes far longer than tokenizing, so workers get fewer rows at a time."""
    for batch in batches:
        for start in range(0, len(batch.rows), _MEDIA_ROWS):
            yield Batch(batch.path, batch.rows[start : start + _MEDIA_ROWS])


def media_state(paths: list[Path], task: Task, options: EncodingOptions) -> str:
    """Changes when any media file that the rows name appears, goes or is written to."""
    dialects = dialects_for(options, task)
    state = hashlib.sha256()
    for batch in read_batches(paths, dialects.columns):
        for _, record in records_in(batch, dialects, Report()):
            for _, path in media_parts(record, options.media_folder or batch.path.parent):
                state.update(repr((path, path.stat().st_size, path.stat().st_ctime_ns)).encode())
        progress.tick()
    return state.hexdigest()


def _fill(writer: ShardWriter, chunks: Iterable[Chunk], activity: str, rows: int) -> Report:
    report = Report()
    with progress.track(activity, rows) as advance:
        for chunk in chunks:
            report.merge(chunk.report)
            writer.append(chunk)
            advance(chunk.rows_read)
    return report


def _publish(
    writer: ShardWriter, report: Report, names: Iterable[object], inputs: Stamps, **description: Any
) -> Manifest:
    if changed := inputs.changed():
        raise InputError(f"{changed} changed while it was being read; run again once it is complete")
    if not writer.samples:
        raise report.nothing_left(names)
    return writer.publish(report, **description)


def build_from_files(
    paths: list[Path],
    prefix: Path,
    *,
    rows: int,
    task: Task,
    options: EncodingOptions,
    encoder: Encoder,
    embedding_rows: int | None,
    inputs: Stamps,
) -> Manifest:
    """`rows` comes from `check_rows`."""
    tokenizer = encoder.tokenizer
    dialects = dialects_for(options, task)
    user = "the chat template" if encoder.chat_template else "the separator or end of text"
    check_embedded(max(encoder.own_ids), embedding_rows, tokenizer, user)
    work = partial(_encode_batch, dialects, encoder, options)
    largest_possible_id = max(*encoder.own_ids, *tokenizer.backend_tokenizer.get_vocab().values())
    with writing_shards(prefix, largest_possible_id) as writer:
        batches = read_batches(paths, dialects.columns)
        chunks = map_in_order(work, _divided(batches) if encoder.takes_media else batches, options.workers)
        report = _fill(writer, chunks, "Tokenizing", rows)
        if not options.skip_invalid:
            report.refuse_invalid()
        check_embedded(writer.largest_id, embedding_rows, tokenizer, "the data")
        return _publish(
            writer,
            report,
            paths,
            inputs,
            task=task,
            tokenizer_fingerprint=vocabulary_fingerprint(tokenizer),
            chat_template=encoder.chat_template,
            sep_token_id=getattr(encoder, "separator", None),
            stop_token_ids=[encoder.stop_id],
        )


def _answer_endings(document: Document) -> Iterator[int]:
    end = 0
    for length, mode in zip(document.lengths, document.modes, strict=True):
        end += length
        if mode == TRAINED:
            yield from document.ids[end - min(length, 2) : end]  # Pai trains the line break after the end too


def build_from_pai(
    sources: list[ForeignShards],
    prefix: Path,
    *,
    options: EncodingOptions,
    tokenizer: Tokenizer,
    embedding_rows: int | None,
    inputs: Stamps,
) -> Manifest:
    """Unpacks and unpads SFT rows. The tokens and targets stay as Pai stored them."""
    endings: Counter[int] = Counter()

    def chunks() -> Iterator[Chunk]:
        for shards in sources:
            for first in range(0, len(shards.lengths), 256):
                chunk = Chunk(str(shards.prefix), rows_read=min(256, len(shards.lengths) - first))
                for row in range(first, first + chunk.rows_read):
                    for document in shards.samples_in(row, chunk.report):
                        endings.update(_answer_endings(document))
                        _add_fitted(chunk, document, row + 1, options)
                yield chunk

    names = [shards.prefix for shards in sources]
    with writing_shards(prefix, 2**31 - 1) as writer:
        report = _fill(
            writer, chunks(), "Reading Pai's shards", sum(len(shards.lengths) for shards in sources)
        )
        check_embedded(writer.largest_id, embedding_rows, tokenizer, names[0])
        special = special_tokens(tokenizer)
        stops = [token for token, _ in endings.most_common() if token in special][:1]
        if not stops:
            cause = "no answer ends in a special token; were these shards made with this model's tokenizer?"
            report.add("noted", cause, str(names[0]), writer.samples)
        return _publish(
            writer,
            report,
            names,
            inputs,
            task="sft",
            tokenizer_fingerprint=vocabulary_fingerprint(tokenizer),
            chat_template=None,
            sep_token_id=sources[0].separator,
            stop_token_ids=stops,
        )
