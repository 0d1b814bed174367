"""Draw each row's next token from a vocabulary-parallel head, by Gumbel-max in two levels.

A block of consecutive global ids is drawn by its mass, and then an id within it. The noise is a hash of the row's key,
so a token depends neither on how the vocabulary is split nor on the other rows, and there is no generator state. Ranks
exchange a few numbers for each block, and one block's logits.

Top-k and top-p become a floor: a row keeps the logits above it, and some of those that equal it. The kept tokens are
those of Transformers' warpers: top-k keeps every tie, and top-p keeps as many as it needs, from the lowest id up.
No shape depends on the data and the host never waits, so a CUDA graph can capture a draw.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernels import ops
from megatron_ext.kernels.heads.fused import FusedHead
from megatron_ext.kernels.plain.drawing import (
    BLOCK,
    HASH_STEP,
    MASS_UNIT,
    integer_type,
    ordered_bits,
    scrambled,
)
from megatron_ext.kernels.runs import Ints

_DIGITS = {2: (8, 8), 4: (11, 11, 10)}  # bytes of a logit -> bits that each pass of top-p's search settles


def draw_keys(seed: int, keys: Ints, answers: Ints, positions: Ints) -> Ints:
    """Return the 64-bit hash that decides each row's draw."""
    seed_words = np.frombuffer(seed.to_bytes(8 * (seed.bit_length() // 64 + 1), "little", signed=True), "<i8")
    hashes = np.zeros(1, np.int64)
    for part in (*seed_words, keys, answers, positions):
        hashes = scrambled((hashes + HASH_STEP) ^ np.asarray(part, np.int64))
    return hashes


class _Cut(NamedTuple):
    floor: Tensor  # [rows, 1], fp32: the least logit that is kept
    ties: Tensor  # [rows, blocks]: how many logits that equal the floor each block keeps
    masses: Tensor  # [rows, blocks]: of all that each block keeps


class _Logits:
    """`_Logits` holds this rank's share of a tile of logits. Its methods answer for the whole vocabulary.

    A token's mass is its probability over that of the row's likeliest token, so no temperature can overflow it.
    """

    def __init__(self, head: FusedHead, hidden: Tensor, vocab_size: int, temperature: float) -> None:
        self.head = head
        self.vocab_size = vocab_size
        self.scale = min(max(1 / temperature, 1e-30), 1e38)  # within fp32, so that no 0 meets an infinity
        self.local = head._logits(hidden) if len(head.weight) else hidden[:, :0]
        tops, sums, _ = self._block_masses(None)
        self.block_tops = self._over_ranks(torch.amax, tops)  # [rows, blocks]
        self.top = self.block_tops.amax(1, keepdim=True)  # NaN if the row is not finite
        self.masses = self._over_ranks(torch.sum, self._mass(tops) * sums)  # [rows, blocks]

    def log_mass(self, logits: Tensor) -> Tensor:
        return (logits.double() - self.top) * self.scale

    def _mass(self, logits: Tensor) -> Tensor:
        return self.log_mass(logits).exp_()

    def _over_ranks(self, reduce: Callable[[Tensor, int], Tensor], by_rank: Tensor) -> Tensor:
        """Reduce over the first axis. For a single rank that launches nothing."""
        return by_rank[0] if self.head.group is None else reduce(by_rank, 0)

    def _block_masses(self, floor: Tensor | None) -> Tensor:
        """Return `backend.block_masses` of every rank over all the blocks, as [3, ranks, rows, blocks]."""
        first, lead = divmod(self.head.first_id, BLOCK)
        if self.head.group is None:
            return ops.backend.block_masses(self.local, lead, self.scale, floor)[:, None]
        shape = (3, len(self.local), -(-self.vocab_size // BLOCK))
        spread = self.local.new_zeros(shape, dtype=torch.float32)
        spread[0].fill_(-torch.inf)
        if self.local.shape[1]:
            own = ops.backend.block_masses(self.local, lead, self.scale, floor)
            spread[..., first : first + own.shape[2]] = own
        return self.head._gathered(spread).transpose(0, 1)

    def of_block(self, block: Tensor) -> Tensor:
        """Return the logits of each row's `block` [rows, 1], with -inf past the vocabulary's end."""
        columns = block * BLOCK + (torch.arange(BLOCK, device=block.device) - self.head.first_id)
        width = self.local.shape[1]
        if width:
            held = columns.clamp(0, width - 1)
            logits = self.local.gather(1, held).float().where(held == columns, -torch.inf)
        else:
            logits = torch.full_like(columns, -torch.inf, dtype=torch.float32)
        return self._over_ranks(torch.amax, self.head._gathered(logits))

    def cut(self, top_k: int | None, top_p: float) -> _Cut | None:
        """Return what top-k and then top-p keep, or None if that is everything."""
        if top_k is not None and top_k < self.vocab_size:
            largest = self._largest(top_k)
            cut = self._keep(largest[:, -1:], None)
            if top_p == 1:
                return cut
            wanted = top_p * cut.masses.sum(1, keepdim=True)
            too_few = (self._mass(largest[:, :-1]).cumsum(1) < wanted).sum(1, keepdim=True)
            return self._keep(largest.gather(1, too_few), wanted)
        if top_p == 1:
            return None
        total = self.masses.sum(1, keepdim=True)
        # All tokens of less than this mass together have under half of what top-p drops.
        negligible = total * ((1 - top_p) / (2 * self.vocab_size))
        least = (self.top + negligible.log() / self.scale).float()
        return self._keep(self._floor_of_mass(top_p * total, least), top_p * total)

    def _largest(self, count: int) -> Tensor:
        """Return each row's `count` largest logits in fp32, in descending order."""
        largest = self.local.topk(min(count, self.local.shape[1])).values.float()
        if self.head.group is None:
            return largest
        largest = F.pad(largest, (0, count - largest.shape[1]), value=-torch.inf)
        return self.head._gathered(largest).transpose(0, 1).flatten(1).topk(count).values

    def _floor_of_mass(self, wanted: Tensor, least: Tensor) -> Tensor:
        """Return the largest logit for which it and all above it have the `wanted` mass. It is at least `least`.

        This is a radix search, which settles the floor's bits from the highest down, one digit in each pass.
        """
        dtype = self.local.dtype
        shift = 8 * dtype.itemsize
        missing = (wanted * MASS_UNIT).ceil_().long()
        prefix = torch.zeros_like(missing)
        for bits in _DIGITS[dtype.itemsize]:
            shift -= bits
            own = ops.backend.digit_masses(
                self.local, self.top[:, 0], least[:, 0], self.scale, prefix[:, 0], shift, bits
            )
            masses = self._over_ranks(torch.sum, self.head._gathered(own)).flip(1)  # the highest digit first
            reached = masses.cumsum(1)
            missing = missing.minimum(reached[:, -1:])  # rounding may ask for more than there is
            passed = (reached[:, :-1] < missing).sum(1, keepdim=True)
            missing = missing - (reached - masses).gather(1, passed)
            prefix = (prefix << bits) + (2**bits - 1 - passed)
        signed = (prefix - 2 ** (8 * dtype.itemsize - 1)).to(integer_type(dtype))
        return ordered_bits(signed).view(dtype).float()

    def _keep(self, floor: Tensor, wanted: Tensor | None) -> _Cut:
        """Keep the logits above `floor`, and enough of those that equal it to have the `wanted` mass, or else all."""
        tops, sums, ties = self._block_masses(floor[:, 0])
        above = self._over_ranks(torch.sum, self._mass(tops) * sums)
        ties = self._over_ranks(torch.sum, ties).double()
        each = self._mass(floor)
        if wanted is not None:
            count = ((wanted - above.sum(1, keepdim=True)) / each).ceil_().clamp_(min=1)
            in_earlier_blocks = ties.cumsum(1) - ties
            ties = (count - in_earlier_blocks).clamp_(min=0).minimum(ties)
        return _Cut(floor, ties, above + ties * each)


def _draw_block_and_column(
    logits: _Logits, row_keys: Tensor, top_k: int | None, top_p: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's drawn block [rows, 1], the column drawn in it, and the block's logits."""
    cut = logits.cut(top_k, top_p)
    masses = logits.masses if cut is None else cut.masses
    # A row looks into only one block, so the same noise serves the columns of any.
    noise = ops.backend.gumbel(row_keys, BLOCK + masses.shape[1])
    block = (masses.log() + noise[:, BLOCK:]).argmax(1, keepdim=True)
    inner = logits.of_block(block)
    scores = logits.log_mass(inner) + noise[:, :BLOCK]
    if cut is not None:
        tied = inner == cut.floor
        kept = (inner > cut.floor) | (tied & (tied.cumsum(1) <= cut.ties.gather(1, block)))
        scores = scores.where(kept, -torch.inf)
    return block, scores.argmax(1, keepdim=True), inner


@torch.no_grad()
def draw(
    head: FusedHead,
    hidden: Tensor,
    row_keys: Tensor,
    vocab_size: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
) -> tuple[Tensor, Tensor]:
    """Return each row's token id and its fp32 log-prob, which are the same on every rank of `head.group`.

    The log-prob is of the logits over the temperature, before top-k and top-p. A temperature of 0 takes the likeliest
    token, or the lowest id of several, and gives the log-prob of the plain logits. A row whose logits are not finite
    gets a valid id and a NaN log-prob.
    """
    ids = torch.empty_like(row_keys)
    log_probs = torch.empty_like(row_keys, dtype=torch.float32)
    for rows in head._split(0, len(hidden)):
        logits = _Logits(head, hidden[rows], vocab_size, temperature or 1.0)
        if temperature == 0:
            block = logits.block_tops.argmax(1, keepdim=True)
            inner = logits.of_block(block)
            column = inner.argmax(1, keepdim=True)
        else:
            block, column, inner = _draw_block_and_column(logits, row_keys[rows], top_k, top_p)
        ids[rows] = (block * BLOCK + column)[:, 0].clamp_(max=vocab_size - 1)
        log_probs[rows] = logits.log_mass(inner.gather(1, column))[:, 0] - logits.masses.sum(1).log()
        del logits  # so that two tiles are never live at once
    return ids, log_probs
