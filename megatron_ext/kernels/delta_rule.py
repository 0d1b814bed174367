"""The gated delta rule in plain PyTorch, a chunk of tokens at a time (Yang et al., "Gated Delta Networks", 2024).

Each value head has a state S [key width, value width]. A token decays it by exp(g), adds k (beta (v - S^T k))^T to it,
and gives S^T q. Within a chunk those additions solve one triangular system, so only the chunks run in turn.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_ext.kernels.runs import CHUNK, Round

_SLAB_CHUNKS = 16  # that are worked on together. Backward computes a slab again, so only its inputs are kept


class DeltaInputs(NamedTuple):
    """A key head serves as many consecutive value heads as there are for each."""

    query: Tensor  # [rows, key heads, key width], before it is brought to unit length
    key: Tensor
    value: Tensor  # [rows, value heads, value width]
    log_decay: Tensor  # [rows, value heads], in fp32: g
    strength: Tensor  # the same shape: beta


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _slab(counts: list[int], state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of some steps' chunks, and the state after them of each run that takes part."""
    # [chunks, key heads, its value heads or 1, CHUNK, width or 1]
    key_heads = inputs[0].shape[1]
    by_head = (x.view(-1, CHUNK, key_heads, x.shape[1] // key_heads, x[0, 0].numel()) for x in inputs)
    q, k, v, g, beta = (x.permute(0, 2, 3, 1, 4).contiguous().to(state.dtype) for x in by_head)
    q = _unit(q) * q.shape[-1] ** -0.5
    k = _unit(k)

    identity = torch.eye(CHUNK, dtype=state.dtype, device=state.device)
    summed = identity.cumsum(0) @ g  # the log of the decay since the chunk's start
    later = torch.full_like(identity, -torch.inf).triu(1)  # masked before `exp`, which would overflow there
    between = (summed - summed.mT + later).exp()  # [i, j]: the decay from token j to token i
    overlaps = (k @ k.mT) * between * beta
    solution = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta.mT
    scores = (q @ k.mT) * between
    last = summed[..., -1:, :]
    reading = torch.cat([k, q], 3) * summed.exp().repeat(1, 1, 1, 2, 1)
    writing = k * (last - summed).exp()

    outputs = []
    finished = []
    by_step = (x.flatten(1, 2).split(counts) for x in (reading, v, solution, scores, writing, last.exp()))
    for count, reads, values, solves, mixes, writes, decay in zip(counts, *by_step, strict=True):
        if count < len(state):
            state, done = state.split([count, len(state) - count])
            finished.append(done)
        expected, remembered = (reads @ state).chunk(2, 2)
        additions = solves @ (values - expected)
        outputs.append(remembered + mixes @ additions)
        state = torch.addcmul(writes.mT @ additions, decay, state)
    output = torch.cat(outputs).to(inputs[2].dtype).transpose(1, 2).flatten(0, 1)
    return output, torch.cat([state, *reversed(finished)])


def _slabs(counts: list[int]) -> Iterator[list[int]]:
    slab: list[int] = []
    for count in counts:
        if slab and sum(slab) + count > _SLAB_CHUNKS:
            yield slab
            slab = []
        slab.append(count)
    yield slab


def chunked_delta_rule(inputs: DeltaInputs, state: Tensor | None, runs: Round) -> tuple[Tensor, Tensor]:
    """As `Reference.delta_rule`. Padding has no strength and no decay, so it leaves a state as it is."""
    counts, places = runs.chunks
    if state is None:
        shape = counts[0], inputs.value.shape[1], inputs.key.shape[2], inputs.value.shape[2]
        state = inputs.log_decay.new_zeros(()).expand(shape)
    slabs = list(_slabs(counts))
    sizes = [CHUNK * sum(slab) for slab in slabs]
    padded = (x.new_zeros(sum(sizes), *x.shape[1:]).index_put_((places,), x).split(sizes) for x in inputs)
    outputs = []
    finished = []
    for slab, *own in zip(slabs, *padded, strict=True):
        if slab[0] < len(state):
            state, done = state.split([slab[0], len(state) - slab[0]])
            finished.append(done)
        output, state = checkpoint(_slab, slab, state, *own, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
    return torch.cat(outputs).index_select(0, places), torch.cat([state, *reversed(finished)])
