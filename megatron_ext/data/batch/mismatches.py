"""KTO's mismatched rows: one sample's prompt with another's answer."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.samples import Dataset, Sample, conversations_of
from megatron_ext.util.digests import digest


@dataclass(frozen=True)
class Mismatches:
    """A dataset of the rows that some batches need. Each prompt gets the answer of the sample before it."""

    source: Dataset
    max_length: int | None
    # In a step, "before" is within the global batch. In validation it is within the whole dataset.
    within_batch: bool
    codes: Ints  # ascending: prompt * len(source) + answer

    @staticmethod
    def _codes(indices: Ints, size: int, within_batch: bool) -> Ints:
        answers = np.roll(indices, 1) if within_batch else (indices - 1) % size
        return (indices * size + answers)[indices != answers]  # a sample alone has no other answer

    @classmethod
    def of(
        cls, source: Dataset, max_length: int | None, batches: Iterable[Ints], *, within_batch: bool
    ) -> "Mismatches":
        codes = [cls._codes(indices, len(source), within_batch) for indices in batches]
        return cls(source, max_length, within_batch, np.unique(np.concatenate(codes)))

    def rows_for(self, indices: Ints) -> Ints:
        """One for each sample of a batch, or none if it has only one."""
        return self.codes.searchsorted(self._codes(indices, len(self.source), self.within_batch))

    @cached_property
    def fingerprint(self) -> str:
        return digest(
            ["mismatches", self.source.fingerprint, self.max_length, sha256(self.codes.data).hexdigest()]
        )

    def __len__(self) -> int:
        return len(self.codes)

    def _split(self, index: int) -> tuple[Sample, int, int]:
        """A sample's conversation, and where its answer starts and ends."""
        conversation = next(own for own in conversations_of(self.source[index]) if own.trained.any())
        first, last = np.flatnonzero(conversation.trained)[[0, -1]].tolist()
        # Media stay with the prompt, so an answer ends before any that a tool returned.
        return (
            conversation,
            first,
            min([last + 1, *(item.start for item in conversation.media if item.start > first)]),
        )

    def __getitem__(self, index: int) -> Sample:
        asking, answering = divmod(int(self.codes[index]), len(self.source))
        prompt, edge, _ = self._split(asking)
        answer, start, stop = self._split(answering)
        ids = np.r_[prompt.ids[:edge], answer.ids[start:stop]]
        trained = np.r_[prompt.trained[:edge], answer.trained[start:stop]]
        media = tuple(item for item in prompt.media if item.start < edge)
        return Sample(ids[: self.max_length], trained[: self.max_length], media)

    def lengths(self, indices: Ints) -> Ints:
        return np.array([len(self[index].ids) for index in indices], dtype=np.int64)

    def locate(self, index: int) -> str:
        asking, answering = divmod(int(self.codes[index]), len(self.source))
        return f"{self.source.locate(asking)} with the answer of {self.source.locate(answering)}"
