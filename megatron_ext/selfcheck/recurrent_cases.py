"""The cases of Gated DeltaNet's operations. Each has a trunk that branches leave at three places."""

import torch

from megatron_ext.kernels.delta_rule import DeltaInputs
from megatron_ext.kernels.reference import Reference
from megatron_ext.kernels.runs import Runs
from megatron_ext.selfcheck.inputs import Draw, Run, Sizes, packed_segments

DELTA_RULE = "delta rule"


def _runs(sizes: Sizes, draw: Draw) -> Runs:
    return Runs(packed_segments(sizes.tokens, shared=True), (1, sizes.tokens), sizes.conv_width, draw.device)


def _convolution(sizes: Sizes, draw: Draw) -> Run:
    channels = sizes.key_heads * (2 * sizes.key_dim + sizes.values_per_key * sizes.value_dim)
    x = draw.leaf(sizes.tokens, channels)
    weights = draw.leaf(channels, sizes.conv_width), draw.normal(channels, sizes.conv_width)  # or frozen
    runs = _runs(sizes, draw)
    return lambda backend: [backend.convolution(x, weight, runs) for weight in weights]


def _delta_rule(sizes: Sizes, draw: Draw) -> Run:
    """The decay is slow, so that a state which is lost on its way to a branch shows."""
    value_heads = sizes.key_heads * sizes.values_per_key
    query, key = (draw.leaf(sizes.tokens, sizes.key_heads, sizes.key_dim) for _ in range(2))
    value = draw.leaf(sizes.tokens, value_heads, sizes.value_dim)
    decay, strength = (draw.leaf(sizes.tokens, value_heads, dtype=torch.float32) for _ in range(2))
    runs = _runs(sizes, draw)

    def run(backend: Reference) -> list[torch.Tensor]:
        inputs = DeltaInputs(query, key, value, -0.02 * decay.sigmoid(), strength.sigmoid())
        return [backend.branching_delta_rule(inputs, runs)]

    return run


RECURRENT_CASES = {"convolution": _convolution, DELTA_RULE: _delta_rule}
