"""A sample as shards store it: tokens, divided into spans that each have a mode (docs/formats.md)."""

from typing import NamedTuple

from megatron_ext.data.media.modalities import Media

# A pair of two answers is stored as prompt, chosen answer, its untrained tail, rejected answer, its untrained tail.
CONTEXT, TRAINED, REJECTED, REJECTED_CONTEXT = range(4)
ROLE = 3  # the bits of a mode that hold one of those

# The other bits are flags. A tree is stored as its trunk, then its branches in the order in which they leave it.
FORK = 4  # branches leave the trunk after this span
AT_NEXT_FORK = 8  # this span starts a branch
AT_SAME_FORK = 16  # likewise, where the branch before it left, or at the trunk's start
UNDESIRABLE = 32  # on a sample's first span: its answer is labelled as bad
WHOLE_REJECTED = 64  # this span's branch is the whole rejected conversation


class Document(NamedTuple):
    ids: list[int]
    lengths: list[int]  # of each span; none is empty
    modes: list[int]
    media: tuple[Media, ...] = ()  # of the trunk

    @property
    def has_flags(self) -> bool:
        return max(self.modes) > ROLE
