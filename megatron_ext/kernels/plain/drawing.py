"""Define the draw's two passes over a tile of logits in plain PyTorch. `kernels/heads/draw.py` uses them."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256  # token ids in a block; changing it changes every seed's answers
MASS_UNIT = 2.0**40  # the likeliest token's mass as an integer; int64 holds the sum of 2^22 of them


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
    def block_masses(self, logits: Tensor, lead: int, scale: float, floor: Tensor | None = None) -> Tensor:
        """Sum logits [rows, V] in blocks of `BLOCK` columns. The first block lacks its first `lead` columns.

        Return [3, rows, blocks] in fp32: the block's maximum, the sum of exp(scale * (logit - maximum)) over its logits
        above the row's `floor` (fp32, or None for all), and how many equal the floor. A row that is not finite has NaN
        among its maxima, and its other results mean nothing.
        """
        padding = (lead, -(lead + logits.shape[1]) % BLOCK)
        blocks = F.pad(logits, padding, value=-torch.inf).unflatten(1, (-1, BLOCK)).float()
        tops = blocks.amax(2)
        masses = (blocks - tops[..., None]).mul_(scale).exp_()
        ties = torch.zeros_like(tops)
        if floor is not None:
            masses.masked_fill_(blocks <= floor[:, None, None], 0)
            ties = (blocks == floor[:, None, None]).sum(2, dtype=torch.float32)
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
        digits, masses = digits_and_masses(logits, top[:, None], scale, prefix[:, None], shift, bits)
        masses = masses.where(logits >= least[:, None], 0)
        return masses.new_zeros(len(logits), 2**bits).scatter_add_(1, digits, masses)
