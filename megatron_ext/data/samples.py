"""What every data source gives the trainer."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.media.modalities import Media, Tower

IGNORE = -100  # the label of a token that is not trained, as in Transformers


@dataclass(frozen=True)
class Sample:
    """One conversation or window of text. `trained[i]` makes token i a target, so `trained[0]` is False."""

    ids: NDArray[np.int64]  # [tokens]
    trained: NDArray[np.bool_]  # [tokens]
    media: tuple[Media, ...] = ()  # in order; each lies whole among the untrained tokens

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.where(self.trained, self.ids, IGNORE)


@dataclass(frozen=True)
class Pair:
    """Two whole conversations whose first `prompt_length` (at least 1) tokens are equal and untrained."""

    chosen: Sample
    rejected: Sample
    prompt_length: int

    @property
    def media(self) -> tuple[Media, ...]:
        """They are all in the prompt."""
        return self.chosen.media


def answers_of(sample: Sample | Pair) -> tuple[Sample, ...]:
    return (sample.chosen, sample.rejected) if isinstance(sample, Pair) else (sample,)


def encoder_rows(sample: Sample | Pair, tower: Tower) -> int:
    """What a sample sends through each of a tower's blocks. A pair's media count once."""
    return sum(item.rows(tower) for item in sample.media)


class Dataset(Protocol):
    """Random access to samples that each train at least one token. Pickles without its tokens."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever any sample or their order does, and not when the files move."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample | Pair: ...

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Tokens in each of these samples, a pair's prompt counted once."""

    def locate(self, index: int) -> str:
        """Where a sample came from, for a message: `file:line` where that is known."""
