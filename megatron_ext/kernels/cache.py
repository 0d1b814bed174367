"""Define what mixers keep between the steps of generation, and the indices by which a pass reads and writes it.

Attention keeps each token's key and value in pages, and a recurrence keeps each sequence's state in a slot. Page 0
and slot 0 belong to no sequence: the rows that pad a step read and write those.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class KeyPages(NamedTuple):
    """`KeyPages` holds one attention layer's keys, with RoPE applied, and its values. Unused places are finite."""

    keys: Tensor  # [pages, page size, KV heads, head_dim]
    values: Tensor

    def write(self, places: Tensor, key: Tensor, value: Tensor) -> None:
        """Store keys and values [tokens, KV heads, head_dim]. A place is `page * page size + offset`."""
        self.keys.flatten(0, 1).index_copy_(0, places, key)
        self.values.flatten(0, 1).index_copy_(0, places, value)


class DeltaStates(NamedTuple):
    """`DeltaStates` holds what one Gated DeltaNet layer needs to go on from each sequence's last token."""

    tails: Tensor  # [slots, convolution's width - 1, its channels]: its last inputs, oldest first
    states: Tensor  # [slots, value heads, key width, value width], in fp32


@dataclass(frozen=True)
class Filling:
    """A filling says where a microbatch of prompts is stored, for each of the sequences that go on from them."""

    tokens: Tensor  # [copies]: a token of the microbatch. One in a prompt's last, partial page is copied to each answer
    places: Tensor  # [copies]
    prompts: Tensor  # [sequences]: each one's prompt, by its order in the microbatch
    slots: Tensor  # [sequences]


@dataclass(frozen=True, eq=False)
class Step:
    """A step gives one new token to each of its rows. It holds only device tensors, so a CUDA graph can replay it."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows], fp32: for RoPE, on every axis
    # [rows, width], int32: each row's pages in order, and then zeros. Answers share their prompt's full pages.
    table: Tensor
    lengths: Tensor  # [rows], int32: the tokens that a row attends to, with the new one; 1 for padding
    places: Tensor  # [rows]: where the new token's key and value go
    slots: Tensor  # [rows]
