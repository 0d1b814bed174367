"""Define the kernel check of the operations that draw tokens."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernel_checks.inputs import Case, Compute, Draw, Sizes
from megatron_ext.kernels import ops
from megatron_ext.kernels.plain import PlainBackend
from megatron_ext.kernels.plain.drawing import BLOCK

DRAWING = "drawing tokens"
_SCALE = 1.3
_DIGIT_BITS = 8


def _drawing(sizes: Sizes, draw: Draw) -> Compute:
    """Check the noise, and each pass over a rank's logits, and a pass whose first block begins on another rank.

    The logits keep their dtype in the exact form too, since their bits are an input.
    """
    width = max(sizes.vocab_size, 16)  # in fewer, every row's floor could be its maximum
    strided = draw.normal(sizes.targets, width + 3, std=3.0).to(draw.dtype)[:, 3:]
    logits = F.pad(strided, (0, -width % ops.backend.alignment)).contiguous()[:, :width]  # as the head's are
    lead = sizes.first_id % BLOCK
    row_keys = draw.array(draw.random.integers(-(2**63), 2**63, sizes.targets, dtype=np.int64))
    top = logits.amax(1).float()
    floor = logits[:, 0].float()

    def run(backend: PlainBackend) -> list[Tensor]:
        results = [backend.gumbel(row_keys, BLOCK + 19), *backend.block_masses(logits, lead, 1.0)[:2]]
        results += backend.block_masses(logits, lead, _SCALE, floor)
        results += backend.block_masses(strided, BLOCK - 2, _SCALE, floor)
        prefix = torch.zeros_like(row_keys)
        for shift in range(8 * draw.dtype.itemsize - _DIGIT_BITS, -1, -_DIGIT_BITS):
            masses = backend.digit_masses(logits, top, floor, _SCALE, prefix, shift, _DIGIT_BITS)
            results.append(masses.double())
            highest = ((masses > 0) * torch.arange(2**_DIGIT_BITS, device=draw.device)).amax(1)
            prefix = (prefix << _DIGIT_BITS) + highest
        return results

    return run


DRAW_CASES: dict[str, Case] = {DRAWING: _drawing}
