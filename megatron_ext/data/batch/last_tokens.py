"""Pairs as a reward model scores them: each side whole, and only at its last token."""

from dataclasses import dataclass

import numpy as np

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.samples import Dataset, Pair, Sample
from megatron_ext.util.digests import digest


def _with_stand_in(side: Sample) -> Sample:
    """The mask builder feeds all that comes before a target, so one more token makes the last a source."""
    return Sample(np.r_[side.ids, 0], np.arange(len(side.ids) + 1) == len(side.ids), side.media)


@dataclass(frozen=True)
class LastTokens:
    """A view of pairs. Each side's one target is a stand-in that follows it, and is never fed."""

    source: Dataset

    @property
    def fingerprint(self) -> str:
        return digest(["last tokens", self.source.fingerprint])

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Pair:
        pair = self.source[index]
        assert isinstance(pair, Pair)
        return Pair(_with_stand_in(pair.chosen), _with_stand_in(pair.rejected), pair.prompt_length)

    def lengths(self, indices: Ints) -> Ints:
        return self.source.lengths(indices)

    def locate(self, index: int) -> str:
        return self.source.locate(index)
