"""Define the draw's noise and its passes over a tile of logits in plain PyTorch."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernels.runs import Ints

BLOCK = 256  # token ids in a block; changing it changes every seed's answers
MASS_UNIT = 2.0**40  # the likeliest token's mass as an integer; int64 holds the sum of 2^22 of them
HASH_STEP = 0x9E3779B97F4A7C15 - 2**64  # SplitMix64's constants, as int64
HASH_FACTORS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
_PARTS = 4  # of the columns, so that their int64 tables take no more memory than two fp32 tiles
_Int64s = TypeVar("_Int64s", Ints, Tensor)


def _folded(x: _Int64s, shift: int) -> _Int64s:
    return x ^ ((x >> shift) & (2 ** (64 - shift) - 1))  # the mask makes the shift an unsigned one


def scrambled(x: _Int64s) -> _Int64s:
    """Scramble int64s one to one, with SplitMix64's output function."""
    x = _folded(x, 30) * HASH_FACTORS[0]
    x = _folded(x, 27) * HASH_FACTORS[1]
    return _folded(x, 31)


def padded_blocks(logits: Tensor, lead: int) -> Tensor:
    """Return a copy of logits [rows, V] as [rows, blocks, BLOCK] in fp32, after `lead` columns of -inf."""
    padding = (lead, -(lead + logits.shape[1]) % BLOCK)
    if any(padding):
        return F.pad(logits, padding, value=-torch.inf).float().unflatten(1, (-1, BLOCK))
    return logits.to(torch.float32, copy=True).unflatten(1, (-1, BLOCK))


def ordered_bits(bits: Tensor) -> Tensor:
    """Turn floats' bits, as signed integers, into integers in the floats' order. It is its own inverse."""
    sign = bits >> (8 * bits.element_size() - 1)
    return bits ^ (sign & torch.iinfo(bits.dtype).max)


def integer_type(dtype: torch.dtype) -> torch.dtype:
    return {2: torch.int16, 4: torch.int32}[dtype.itemsize]


def digits_and_masses(
    logits: Tensor, top: Tensor, scale: float, prefix: Tensor, shift: int, bits: int
) -> tuple[Tensor, Tensor]:
    """Return each logit's digit and integer mass for `digit_masses`. The mass is 0 outside the prefix."""
    keys = ordered_bits(logits.view(integer_type(logits.dtype))).long() + 2 ** (8 * logits.element_size() - 1)
    keys >>= shift
    masses = (logits - top).mul_(scale).exp_().mul_(MASS_UNIT)
    return keys & (2**bits - 1), masses.where(keys >> bits == prefix, 0).long()


class PlainDrawing:
    def gumbel(self, row_keys: Tensor, count: int) -> Tensor:
        """Return Gumbel noise [rows, count] in fp64, from the SplitMix64 sequence that each row's key starts.

        Its uniforms have 53 bits, since fewer would never let an unlikely token win.
        """
        steps = torch.arange(1, count + 1, device=row_keys.device) * HASH_STEP
        bits = scrambled(row_keys[:, None] + steps) & (2**53 - 1)
        return bits.double().clamp_(min=0.5).mul_(2.0**-53).log_().neg_().log_().neg_()

    def block_masses(self, logits: Tensor, lead: int, scale: float, floor: Tensor | None = None) -> Tensor:
        """Sum logits [rows, V] in blocks of `BLOCK` columns. The first block lacks its first `lead` columns.

        Return [3, rows, blocks] in fp32: the block's maximum, the sum of exp(scale * (logit - maximum)) over its logits
        above the row's `floor` (fp32, or None for all), and how many equal the floor. A row that is not finite has NaN
        among its maxima, and its other results mean nothing.
        """
        blocks = padded_blocks(logits, lead)
        tops = blocks.amax(2)
        ties = torch.zeros_like(tops)
        if floor is not None:
            ties = (blocks == floor[:, None, None]).sum(2, dtype=torch.int16).float()
            blocks.masked_fill_(blocks <= floor[:, None, None], -torch.inf)
        masses = blocks.sub_(tops[..., None]).mul_(scale).exp_()
        finite = tops.isfinite() & logits.amin(1, keepdim=True).isfinite()
        return torch.stack([tops.where(finite, torch.nan), masses.sum(2), ties])

    def digit_masses(
        self, logits: Tensor, top: Tensor, least: Tensor, scale: float, prefix: Tensor, shift: int, bits: int
    ) -> Tensor:
        """Return a histogram [rows, 2^bits] of each row's masses, by one digit of its logits' keys.

        A key is the unsigned integer of a logit's width that sorts as the logit does, and its digit is the `bits` bits
        from bit `shift` up. Only logits of at least `least` count, and only if their key's higher bits are `prefix`.
        A mass is exp(scale * (logit - top)) in `MASS_UNIT`s. It is an int64, so the order of the sum does not matter.
        """
        totals = prefix.new_zeros(len(logits), 2**bits)
        for part in logits.tensor_split(_PARTS, 1):
            digits, masses = digits_and_masses(part, top[:, None], scale, prefix[:, None], shift, bits)
            totals.scatter_add_(1, digits, masses.mul_(part >= least[:, None]))
            del digits, masses
        return totals
