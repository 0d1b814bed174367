"""Lay a microbatch out for a recurrence: as runs of tokens, in at most two rounds. A round is one kernel call.

The first round has each trunk up to its last fork, which is where a branch leaves it. The second has the branches and
the rest of each trunk, which start from the states at their forks. For pairs, these are the prompts and the answers.

A kernel returns only a run's last state. The state at an earlier fork is read out by probes: a row for each key
channel, whose query is that channel's unit vector, and which neither decays the state nor writes to it. The outputs of
a fork's probes are then the rows of its state, and gradients return the same way.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ext.parallel.transfers import to_device

Ints = NDArray[np.int64]
NO_TOKEN = -1  # before a conversation's start, where a convolution reads zeros
CHUNK = 64  # rows that kernels mix at once


class _TokenRun(NamedTuple):
    tokens: Ints  # flat indices, s * B + b
    follows: int = NO_TOKEN  # the token that precedes the run in its conversation


def _segment_runs(segments: Ints | None, shape: tuple[int, ...]) -> list[_TokenRun]:
    if segments is None:
        rows, length = shape
        return [_TokenRun(np.arange(length) * rows + row) for row in range(rows)]
    runs = []
    for start, length, prefix_start, prefix_length in segments.tolist():
        follows = prefix_start + prefix_length - 1 if prefix_length else NO_TOKEN
        runs.append(_TokenRun(np.arange(start, start + length), follows))
    return runs


def _windows(runs: list[_TokenRun], count: int, width: int) -> Ints:
    """Return the tokens that each token's convolution reads, as [count, width]. The token itself is the last."""
    previous = np.full(count + 1, NO_TOKEN)  # the last entry is that of NO_TOKEN itself
    for run in runs:
        previous[run.tokens] = np.r_[run.follows, run.tokens[:-1]]
    columns = [np.arange(count)]
    for _ in range(width - 1):
        columns.append(previous[columns[-1]])
    return np.stack(columns[::-1], 1)


def _two_rounds(runs: list[_TokenRun], count: int, key_dim: int) -> tuple[list[_TokenRun], list[_TokenRun]]:
    """Return the sequences of the delta rule's two calls, longest first: trunks to their last fork, then the rest."""
    second = [run for run in runs if run.follows != NO_TOKEN]
    is_fork = np.zeros(count, dtype=bool)
    is_fork[[run.follows for run in second]] = True
    first = []
    for trunk in (run.tokens for run in runs if run.follows == NO_TOKEN):
        *earlier, end = (np.flatnonzero(is_fork[trunk]) + 1).tolist() or [len(trunk)]
        places = np.repeat(np.array(earlier, dtype=np.int64), key_dim)
        probes = np.tile(np.arange(-key_dim, 0), len(earlier))
        first.append(_TokenRun(np.insert(trunk[:end], places, probes)))
        if end < len(trunk):
            second.append(_TokenRun(trunk[end:], int(trunk[end - 1])))
    first.sort(key=lambda run: -len(run.tokens))
    second.sort(key=lambda run: -len(run.tokens))
    return first, second


class Chunks(NamedTuple):
    """`Chunks` cuts packed sequences into padded chunks, ordered as all first chunks, all second chunks, and so on."""

    counts: list[int]  # of the chunks in each such step
    places: Tensor  # [rows]: where each row lies among the chunks' rows

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Chunks":
        counts = (np.array(lengths)[:, None] > np.arange(0, lengths[0], CHUNK)).sum(0)
        firsts = counts.cumsum() - counts
        places = []
        for run, length in enumerate(lengths):
            step, within = np.divmod(np.arange(length), CHUNK)
            places.append((firsts[step] + run) * CHUNK + within)
        return cls(counts.tolist(), to_device(np.concatenate(places), device))


class VarlenRuns(NamedTuple):
    """`VarlenRuns` holds the bounds and chunk indices of packed sequences, as flash-linear-attention takes them."""

    bounds: Tensor  # [runs + 1]
    bounds_on_host: Tensor
    chunks: Tensor  # [chunks, 2]: each chunk's run, and its number in that run


@dataclass(frozen=True)
class Round:
    """A round holds the token sequences that one call of the delta rule takes, packed end to end, longest first."""

    lengths: list[int]
    tokens: Tensor  # [rows]: each row's token. The probe of key channel c has c minus the key width
    hands_over: bool  # whether another round starts from its last states

    @classmethod
    def of(cls, runs: list[_TokenRun], hands_over: bool, device: torch.device) -> "Round":
        tokens = to_device(np.concatenate([run.tokens for run in runs]), device)
        return cls([len(run.tokens) for run in runs], tokens, hands_over)

    @cached_property
    def varlen(self) -> VarlenRuns:
        bounds = np.cumsum([0, *self.lengths])
        chunks = [(run, chunk) for run, rows in enumerate(self.lengths) for chunk in range(-(-rows // CHUNK))]
        device = self.tokens.device
        return VarlenRuns(
            to_device(bounds, device), torch.from_numpy(bounds), to_device(np.array(chunks), device)
        )

    @cached_property
    def chunks(self) -> Chunks:
        return Chunks.of(self.lengths, self.tokens.device)


class Taps(NamedTuple):
    """`Taps` lists the tokens that each token's convolution reads, as the fused kernel takes them."""

    sources: Tensor  # [tokens, width], int32: the token itself is the last
    # The inverse, for backward: token t is read at places[starts[t] : starts[t + 1]] of the flattened `sources`.
    places: Tensor
    starts: Tensor


class Runs:
    """`Runs` indexes a microbatch's conversations and shared prefixes for Gated DeltaNet, once for all layers."""

    def __init__(
        self,
        segments: Ints | None,
        shape: tuple[int, ...],
        conv_width: int,
        key_dim: int,
        device: torch.device,
    ) -> None:
        self.key_dim = key_dim
        self.device = device
        count = shape[0] * shape[1]
        self._segments = _segment_runs(segments, shape)
        self._windows = _windows(self._segments, count, conv_width)
        first, second = _two_rounds(self._segments, count, key_dim)
        self._row_tokens = np.concatenate([run.tokens for run in first + second])
        self.rounds = [Round.of(first, bool(second), device)]
        # [forks * key width]: the rows of the first round that are probes, if there are any
        self.probes: Tensor | None = None
        # [runs of the second round]: each one's state, among the first round's last ones and then those probed
        self.parents: Tensor | None = None
        if second:
            self.rounds.append(Round.of(second, False, device))
            probes = np.flatnonzero(self._row_tokens < 0)
            if len(probes):
                self.probes = to_device(probes, device)
            ends = [run.tokens[-1] for run in first] + self._row_tokens[probes[::key_dim] - 1].tolist()
            states = {token: number for number, token in enumerate(ends)}
            self.parents = to_device(np.array([states[run.follows] for run in second]), device)

    @cached_property
    def rows(self) -> Tensor:
        """Return each token's row in the concatenated outputs of the delta rule's calls."""
        return to_device(self._row_tokens.argsort()[-len(self._windows) :], self.device)

    @cached_property
    def spaced(self) -> tuple[Tensor, Tensor]:
        """Return the tokens to gather so that one convolution serves all segments, and each token's window start.

        Each segment follows the tokens that its first window reads. Tokens are numbered from 1, and 0 is padding.
        """
        pieces = []
        starts = np.empty(len(self._windows), dtype=np.int64)
        done = 0
        for run in self._segments:
            pieces.append(np.r_[self._windows[run.tokens[0], :-1], run.tokens])
            starts[run.tokens] = done + np.arange(len(run.tokens))
            done += len(pieces[-1])
        return to_device(np.concatenate(pieces) - NO_TOKEN, self.device), to_device(starts, self.device)

    @cached_property
    def endings(self) -> tuple[Tensor, Tensor]:
        """Return each segment's place in the first round, and the tokens that a convolution reads after its end.

        This is for segments that share no prefix, so that the first round has each one whole.
        """
        longest_first = np.argsort([-len(run.tokens) for run in self._segments], kind="stable")
        tails = self._windows[[run.tokens[-1] for run in self._segments], 1:]
        return to_device(longest_first.argsort(), self.device), to_device(tails, self.device)

    @cached_property
    def taps(self) -> Taps:
        places = np.argsort(self._windows, axis=None, kind="stable")
        # The first count is of the places that read no token.
        ends = np.bincount(self._windows.ravel() - NO_TOKEN).cumsum()
        indices = self._windows, places, ends
        return Taps(*(to_device(index.astype(np.int32), self.device) for index in indices))
