"""Write shards, which appear whole or not at all."""

import hashlib
import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from megatron_ext.data import _indices
from megatron_ext.data.media.modalities import Media
from megatron_ext.data.read.sources import MANIFEST_SUFFIX, shard_file
from megatron_ext.data.records.kinds import RecordKind
from megatron_ext.data.report import ROW_COUNTS, Report
from megatron_ext.data.shards.indexed import IndexedTokens
from megatron_ext.data.shards.media_table import EMBEDDED_SUFFIX, MediaWriter
from megatron_ext.data.shards.storage import (
    FORMAT_VERSION,
    WEIGHTS_SUFFIX,
    Manifest,
    joined_digest,
    tables_digest,
)
from megatron_ext.data.tokenize.spans import Document, is_target
from megatron_ext.data.tokenize.tokenizer import Tokenizer, splitting_fingerprint, vocabulary_fingerprint
from megatron_ext.util import files
from megatron_ext.util.digests import file_digest, sealed
from megatron_ext.util.errors import InputError

# The files in the order in which they are published. Nothing opens without the index.
_PARTS = (".bin", ".lines", WEIGHTS_SUFFIX, EMBEDDED_SUFFIX, ".media", MANIFEST_SUFFIX, ".idx")


@dataclass
class Chunk:
    """A chunk packs documents from one source for the trip from a worker to the writer."""

    source: str
    report: Report = field(default_factory=Report)
    rows_read: int = 0
    rows_parsed: int = 0  # there are more of these than `rows_read` if a line holds several
    row_indices: array = field(default_factory=lambda: array("q"))  # of each document, among those parsed
    ids: array = field(default_factory=lambda: array("i"))
    lengths: array = field(default_factory=lambda: array("i"))
    modes: array = field(default_factory=lambda: array("b"))
    span_counts: array = field(default_factory=lambda: array("i"))
    lines: array = field(default_factory=lambda: array("q"))
    media: list[tuple[int, Media]] = field(default_factory=list)  # each with its document's number here
    # Of the spans, up to the last weighted document.
    weights: array = field(default_factory=lambda: array("f"))

    def add(self, document: Document, line: int) -> None:
        self.media += [(len(self.lines), item) for item in document.media]
        if document.weights and document.has_weighted_targets:
            self.weights.fromlist([1.0] * (len(self.lengths) - len(self.weights)) + document.weights)
        self.ids.fromlist(document.ids)
        self.lengths.fromlist(document.lengths)
        self.modes.fromlist(document.modes)
        self.span_counts.append(len(document.lengths))
        self.lines.append(line)


class _WeightWriter:
    """A weight writer stores a float32 loss weight for each span of tokens. If all are 1, it makes no file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spans = 0  # in the file
        self.digest = hashlib.sha256()

    def write(self, first_span: int, weights: NDArray[np.float32] | tuple[()] = ()) -> None:
        """Write the weights of the spans from `first_span` on, after a 1 for each span that was skipped."""
        with self._path.open("ab") as file:
            for table in (np.ones(first_span - self._spans, "<f4"), np.asarray(weights, "<f4")):
                file.write(table.data)
                self.digest.update(table.data)
        self._spans = first_span + len(weights)

    def is_intact(self) -> bool:
        if not self._spans:
            return True
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest() == self.digest.digest()


class ShardWriter:
    """A shard writer fills a hidden folder beside the prefix. `writing_shards` makes one."""

    def __init__(self, prefix: Path, folder: Path, dtype: type[np.integer]) -> None:
        self._prefix = prefix
        self._temporary = folder / "new"
        self._dtype = dtype
        self._index = _indices.IndexWriter(
            os.fsencode(shard_file(self._temporary, ".idx")), np.dtype(dtype).itemsize
        )
        self._digests = [hashlib.sha256() for _ in range(4)]  # one per table, so chunk edges do not matter
        self._media = MediaWriter(prefix, self._temporary)
        self._sources: list[tuple[str, int]] = []
        self._weights = _WeightWriter(shard_file(self._temporary, WEIGHTS_SUFFIX))
        self._spans = self._weighted_tokens = 0
        self.samples = self.tokens = self.trained_tokens = self.largest_id = 0

    def append(self, chunk: Chunk) -> None:
        if not chunk.lines:
            return
        tables = [np.asarray(table) for table in (chunk.ids, chunk.lengths, chunk.modes, chunk.span_counts)]
        ids, lengths, modes, span_counts = tables
        self._index.append(lengths, modes, span_counts)
        for suffix, table in ((".bin", ids.astype(self._dtype)), (".lines", np.asarray(chunk.lines))):
            with shard_file(self._temporary, suffix).open("ab") as file:
                file.write(table.data)
        for running, table in zip(self._digests, tables, strict=True):
            running.update(table.data)
        if chunk.media:
            self._media.append([(self.samples + number, item) for number, item in chunk.media])
        trained_lengths = lengths * is_target(modes)
        if chunk.weights:
            weights = np.asarray(chunk.weights)
            self._weighted_tokens += int(trained_lengths[np.flatnonzero(weights != 1)].sum())
            self._weights.write(self._spans, weights)
        earlier = 0
        if self._sources and self._sources[-1][0] == chunk.source:
            _, earlier = self._sources.pop()
        self._sources.append((chunk.source, earlier + len(span_counts)))
        self._spans += len(lengths)
        self.samples += len(span_counts)
        self.tokens += len(ids)
        self.trained_tokens += int(trained_lengths.sum())
        self.largest_id = max(self.largest_id, int(ids.max()))

    def publish(
        self,
        report: Report,
        kind: RecordKind,
        tokenizer: Tokenizer,
        stops: list[int],
        separator: int | None,
        chat_template: str | None,
        made_with: dict[str, str] | None = None,
    ) -> Manifest:
        """Finish the files, check them, and move them to the prefix with their manifest."""
        self._index.finish()
        if self._weighted_tokens:
            self._weights.write(self._spans)
        # The checksums are taken from the disk, so they would vouch for anything that went wrong on the way there.
        stored_digest = tables_digest(IndexedTokens(self._temporary))
        if stored_digest != joined_digest(self._digests) or not self._weights.is_intact():
            raise InputError(f"{self._prefix} read back differently from what was written; check its disk")
        counts = {"samples": self.samples, "tokens": self.tokens, "trained_tokens": self.trained_tokens}
        counts |= {key: report.total(outcome) for key, outcome in ROW_COUNTS.items()}
        digests = list(self._digests)
        checked = [".bin", ".idx"]
        media = self._media.manifest
        if media:
            self._media.write(shard_file(self._temporary, ".media"))
            digests.append(self._media.digest)
            checked.append(".media")
        if self._weighted_tokens:
            counts["weighted_tokens"] = self._weighted_tokens
            digests.append(self._weights.digest)
            checked.append(WEIGHTS_SUFFIX)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            largest_id=self.largest_id,
            counts=counts,
            sources=self._sources,
            warnings=report.warnings(),
            unread_keys=sorted(report.unread),
            content_digest=joined_digest(digests),
            checksums={suffix: file_digest(shard_file(self._temporary, suffix)) for suffix in checked},
            task=kind.task,
            tokenizer_fingerprint=vocabulary_fingerprint(tokenizer),
            splitting_fingerprint=splitting_fingerprint(tokenizer),
            chat_template=chat_template,
            sep_token_id=separator,
            stop_token_ids=stops,
        )
        if made_with:
            manifest.made_with = made_with
        if media:
            manifest.media = media
        if report.has_overlong_sounds:
            manifest.has_overlong_sounds = True
        stored = manifest.model_dump(by_alias=True, exclude_unset=True)  # so a new default is not stored
        files.write_json(shard_file(self._temporary, MANIFEST_SUFFIX), sealed(stored))
        shard_file(self._prefix, ".idx").unlink(missing_ok=True)
        for suffix in _PARTS:
            if shard_file(self._temporary, suffix).exists():
                files.publish(shard_file(self._temporary, suffix), shard_file(self._prefix, suffix))
            else:
                files.remove(shard_file(self._prefix, suffix))
        return manifest


def temporary_folder(prefix: Path) -> Path:
    return files.temporary_path(prefix, shared=True)


@contextmanager
def writing_shards(prefix: Path, largest_possible_id: int) -> Iterator[ShardWriter]:
    """Yield a shard writer in a cleared temporary folder. The files at `prefix` change only if `publish` is called."""
    folder = temporary_folder(prefix)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock", blocking=False):
            try:
                for stale in set(folder.iterdir()) - {folder / "lock"}:
                    files.remove(stale)
                yield ShardWriter(prefix, folder, np.uint16 if largest_possible_id < 65_500 else np.int32)
            finally:
                files.remove(folder)
    except Timeout:
        raise InputError(
            f"another process is writing {prefix}; wait for it, or choose another --output"
        ) from None
    except OSError as error:
        raise InputError(f"cannot write {prefix}: {error.strerror or error}") from None
