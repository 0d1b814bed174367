"""Define the datasets: views of shards, and selections from other datasets."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data import _indices
from megatron_ext.data.batch.sampling import blend_order, hold_out
from megatron_ext.data.media.modalities import MediaFormat
from megatron_ext.data.report import PLACES_SHOWN, Kind, Report, UselessRow
from megatron_ext.data.samples import Dataset, Pair, Sample, longest_conversation, token_count
from megatron_ext.data.shards.indexed import REBUILD, IndexedTokens
from megatron_ext.data.shards.storage import Shards
from megatron_ext.data.tokenize.documents import OVERLONG, overlong_error
from megatron_ext.data.tokenize.trees import NOTHING_FITS, SAME_WHEN_CUT
from megatron_ext.options.data import Overlong
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError

NO_LIMIT = 2**31 - 1
_FITS, _CUT, _NOTHING_LEFT, _TREE_TOO_LONG = range(4)


@dataclass(frozen=True)
class Recipe:
    """A recipe is a dataset that pickles only its fields. It rebuilds its memory maps and indices on first use."""

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def unchanged_shards(prefix: Path, content_digest: str, media_format: MediaFormat | None) -> Shards:
    """Open shards again, and refuse them if their content is no longer what the run checked."""
    shards = Shards(prefix, media_format)
    if shards.manifest.content_digest != content_digest:
        raise InputError(f"{prefix} was rewritten after this run checked it; start the run again")
    return shards


class _Fitted(NamedTuple):
    kept: NDArray[np.int64]  # the documents that survive the limit
    tokens: NDArray[np.int32]  # [documents]
    report: Report


@dataclass(frozen=True)
class Conversations(Recipe):
    """This dataset serves the conversations or preference pairs in our shards, cut or dropped to fit `max_length`."""

    prefix: Path
    content_digest: str
    max_length: int = NO_LIMIT
    overlong: Overlong = "cut"
    media_format: MediaFormat | None = None  # the model's, for its rules
    documents: int | None = None  # a limit on the documents that are used

    @cached_property
    def _shards(self) -> Shards:
        return unchanged_shards(self.prefix, self.content_digest, self.media_format)

    @cached_property
    def _fitted(self) -> _Fitted:
        shards = self._shards
        report = Report()
        try:
            tokens, fits = _indices.measure(shards.index, self.max_length)
        except ValueError as error:
            raise InputError(f"{self.prefix}.idx {error}; {REBUILD}") from None
        tokens = tokens[: self.documents]
        fits = fits[: self.documents]

        def count(kind: Kind, cause: str, documents: NDArray[np.int64]) -> None:
            if len(documents):
                places = [shards.locate(document) for document in documents[:PLACES_SHOWN].tolist()]
                report.extend((kind, cause), places, len(documents))

        if shards.media:  # a cut stops short of an item that it would divide
            documents, starts = shards.media.straddling(self.max_length)
            used = documents < len(tokens)
            tokens[documents[used]] = np.minimum(tokens[documents[used]], starts[used])
        long = np.flatnonzero(fits != _FITS)
        if len(long) and self.overlong == "error":
            length = longest_conversation(shards.sample(long[0]))
            raise overlong_error(shards.locate(long[0]), length, self.max_length)
        if self.overlong == "drop":
            count("dropped", OVERLONG, long)
            tokens[long] = 0
        else:
            count("dropped", NOTHING_FITS, np.flatnonzero(fits == _NOTHING_LEFT))
            if shards.kind.answers > 1:
                shortened = np.flatnonzero(fits == _CUT)
                same = shortened[[self._sides_match(document) for document in shortened.tolist()]]
                count("dropped", SAME_WHEN_CUT, same)
                tokens[same] = 0
            for document in np.flatnonzero(fits == _TREE_TOO_LONG).tolist():
                try:
                    tokens[document] = token_count(shards.sample(document, self.max_length))
                except UselessRow as problem:
                    count("dropped", str(problem), np.array([document]))
                    tokens[document] = 0
            count("cut", OVERLONG, long[tokens[long] > 0])
        return _Fitted(np.flatnonzero(tokens), tokens, report)

    def _sides_match(self, document: int) -> bool:
        pair = self._shards.sample(document, self.max_length)
        return isinstance(pair, Pair) and np.array_equal(pair.chosen.ids, pair.rejected.ids)

    @property
    def report(self) -> Report:
        return self._fitted.report

    @property
    def fingerprint(self) -> str:
        limit = [self.max_length, self.overlong] if self.report.counts else None
        return digest([self.content_digest, limit, *filter(None, [self.documents])])

    def __len__(self) -> int:
        return len(self._fitted.kept)

    def __getitem__(self, index: int) -> Sample | Pair:
        return self._shards.sample(self._fitted.kept[index], self.max_length)

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        kept, tokens, _ = self._fitted
        return tokens[kept[indices]].astype(np.int64)

    def document(self, index: int) -> int:
        return int(self._fitted.kept[index])

    def locate(self, index: int) -> str:
        return self._shards.locate(self.document(index))


@dataclass(frozen=True)
class Windows(Recipe):
    """A dataset of windows lays documents end to end and cuts them to one length. Any remainder is not used."""

    prefix: Path
    content_digest: str
    length: int
    name: str
    documents: int | None = None  # a limit on the documents that are used
    media_format: MediaFormat | None = None  # the model's, for its rules
    is_weighted: bool = False

    @cached_property
    def _shards(self) -> Shards:
        """Open the shards with their manifest, which another tool's shards lack."""
        return unchanged_shards(self.prefix, self.content_digest, self.media_format)

    @cached_property
    def _windows(self) -> NDArray[np.integer]:
        stored = self._shards if self.is_weighted else IndexedTokens(self.prefix)
        tokens = stored.tokens
        if self.documents:
            tokens = tokens[: stored.lengths[: stored.boundaries[self.documents]].sum(dtype=np.int64)]
        return tokens[: len(tokens) - len(tokens) % self.length].reshape(-1, self.length)

    @property
    def fingerprint(self) -> str:
        return digest([self.content_digest, self.length, *filter(None, [self.documents])])

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Sample:
        ids = self._windows[index].astype(np.int64)
        trained = np.arange(self.length) > 0
        if not self.is_weighted:
            return Sample(ids, trained)
        start = int(index) % len(self) * self.length
        return Sample(ids, trained, weights=self._shards.window_weights(start, trained))

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.full(len(indices), self.length, np.int64)

    def locate(self, index: int) -> str:
        return f"{self.name}, tokens {index * self.length:,} to {(index + 1) * self.length:,}"


@dataclass(frozen=True)
class Chain(Recipe):
    parts: tuple[Dataset, ...]

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(map(len, self.parts), initial=0))

    def find(self, index: int) -> tuple[Dataset, int]:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self.parts[number], index - self._starts[number]

    @property
    def fingerprint(self) -> str:
        return digest([part.fingerprint for part in self.parts])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample | Pair:
        part, position = self.find(index)
        return part[position]

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        indices = np.asarray(indices)
        parts = np.searchsorted(self._starts, indices, "right") - 1
        lengths = np.empty(len(indices), np.int64)
        order = np.argsort(parts, kind="stable")
        counts = np.bincount(parts)
        ends = np.cumsum(counts)
        for part in np.flatnonzero(counts):
            places = order[ends[part] - counts[part] : ends[part]]
            lengths[places] = self.parts[part].lengths(indices[places] - self._starts[part])
        return lengths

    def locate(self, index: int) -> str:
        part, position = self.find(index)
        return part.locate(position)


def chain(parts: list[Dataset]) -> Dataset:
    return parts[0] if len(parts) == 1 else Chain(tuple(parts))


@dataclass(frozen=True)
class Selection(Recipe, ABC):
    """A selection has the samples at some positions of another dataset, chosen by a seed."""

    source: Dataset
    seed: int

    @property
    @abstractmethod
    def _positions(self) -> NDArray[np.int64]: ...

    def _fingerprint(self, settings: dict[str, object]) -> str:
        return digest({"source": self.source.fingerprint, "seed": self.seed} | settings)

    def __len__(self) -> int:
        return len(self._positions)

    def find(self, index: int) -> tuple[Dataset, int]:
        return self.source, int(self._positions[index])

    def __getitem__(self, index: int) -> Sample | Pair:
        return self.source[int(self._positions[index])]

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.source.lengths(self._positions[indices])

    def locate(self, index: int) -> str:
        return self.source.locate(int(self._positions[index]))


@dataclass(frozen=True)
class Split(Selection):
    """A split is one side of a seeded division of a dataset, which holds out `held` samples."""

    held: int
    is_held_out: bool

    @property
    def fingerprint(self) -> str:
        return self._fingerprint({"held": self.held, "is_held_out": self.is_held_out})

    @cached_property
    def _positions(self) -> NDArray[np.int64]:
        held_out, trained = hold_out(len(self.source), self.held, self.seed)
        return held_out if self.is_held_out else trained


@dataclass(frozen=True)
class Blend(Selection):
    """A blend evenly mixes datasets that lie end to end in `source`. It takes `quotas[k]` of the kth's `sizes[k]`."""

    sizes: tuple[int, ...]
    quotas: tuple[int, ...]

    @property
    def fingerprint(self) -> str:
        return self._fingerprint({"sizes": self.sizes, "quotas": self.quotas})

    @cached_property
    def _positions(self) -> NDArray[np.int64]:
        return blend_order(list(self.sizes), list(self.quotas), self.seed)
