"""Gated DeltaNet's operations on trunks with branches, against each conversation alone, token by token."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_ext.kernels import delta_rule
from megatron_ext.kernels.delta_rule import DeltaInputs
from megatron_ext.kernels.reference import Reference
from megatron_ext.kernels.runs import Runs

CPU = torch.device("cpu")
LENGTHS = [1, 2, 3, 63, 64, 65, 130]


def random_segments(seed):
    """Trunks, each with up to three branches that borrow any length of it."""
    draw = np.random.default_rng(seed)
    segments = []
    end = 0
    for _ in range(3):
        trunk = [end, draw.choice(LENGTHS)]
        for prefix in [0, *draw.choice([n for n in LENGTHS if n <= trunk[1]], draw.integers(4))]:
            segments.append([end, draw.choice(LENGTHS) if prefix else trunk[1], trunk[0], prefix])
            end += segments[-1][1]
    return np.array(segments), end


def token_by_token(query, key, value, log_decay, strength):
    """One conversation's outputs."""
    query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    state = value.new_zeros(value.shape[1], key.shape[2], value.shape[2])
    outputs = []
    for q, k, v, g, beta in zip(query, key, value, log_decay, strength, strict=True):
        state = state * g.exp()[:, None, None]
        error = v - torch.einsum("hkv,hk->hv", state, k)
        state = state + torch.einsum("hk,hv->hkv", k, error * beta[:, None])
        outputs.append(torch.einsum("hkv,hk->hv", state, q) / q.shape[1] ** 0.5)
    return torch.stack(outputs)


def by_conversation(function, segments, *inputs):
    rows = (np.r_[first : first + borrowed, start : start + own] for start, own, first, borrowed in segments)
    return torch.cat(
        [function(*(x[own] for x in inputs))[size:] for own, size in zip(rows, segments[:, 3], strict=True)]
    )


def assert_same_with_gradients(found, expected, leaves):
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(y, leaves, upstream, retain_graph=True) for y in (found, expected))
    torch.testing.assert_close((found, next(gradients)), (expected, next(gradients)), atol=1e-10, rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_delta_rule(seed, monkeypatch):
    """Some heads forget at once and some hardly at all. Odd seeds have a slab for every step or two."""
    monkeypatch.setattr(delta_rule, "_SLAB_CHUNKS", 2 if seed % 2 else 16)
    segments, tokens = random_segments(seed)
    shapes = (2, 5), (2, 5), (4, 3), (4,), (4,)
    leaves = [torch.randn(tokens, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    rates = torch.tensor([0.001, 0.05, 1.0, 40.0])
    inputs = *leaves[:3], -rates * leaves[3].sigmoid(), leaves[4].sigmoid()
    runs = Runs(segments, (1, tokens), 4, CPU)
    found = Reference().branching_delta_rule(DeltaInputs(*(x[runs.tokens] for x in inputs)), runs)
    assert_same_with_gradients(found, by_conversation(token_by_token, segments, *inputs), leaves)
    assert sum(sum(own.lengths) for own in runs.rounds) == tokens  # no prefix runs twice


@pytest.mark.parametrize(("seed", "width"), list(enumerate([4, 4, 4, 2, 1, 7])))
def test_convolution(seed, width):
    segments, tokens = random_segments(seed)
    x, weight = (
        torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((tokens, 5), (5, width))
    )

    def alone(rows):
        return F.silu(F.conv1d(F.pad(rows.T, (width - 1, 0)), weight[:, None], groups=5)).T

    runs = Runs(segments, (1, tokens), width, CPU)
    found = Reference().convolution(x, weight, runs)[runs.rows]
    assert_same_with_gradients(found, by_conversation(alone, segments, x), [x, weight])
