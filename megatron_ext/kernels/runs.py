"""A microbatch as a recurrence takes it: runs of tokens, each going on from the state in which another ended.

A trunk is cut wherever a branch leaves it. Runs that need no state of each other form a round, which is one kernel
call. For pairs, the first round has the prompts and the second the answers. Rows are the tokens in that order.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ext.parallel.transfers import to_device

Ints = NDArray[np.int64]
NO_TOKEN = -1  # before a conversation's start, where a convolution reads zeros


@dataclass(frozen=True, eq=False)
class _Run:
    tokens: Ints  # each one's s * B + b
    history: Ints  # the tokens just before it in its conversation, which its first convolutions read
    parent: "_Run | None" = None
    depth: int = 0

    def followed_by(self, tokens: Ints) -> "_Run":
        history = np.r_[self.history, self.tokens][len(self.tokens) :]
        return _Run(tokens, history, self, self.depth + 1)


def _packed_runs(segments: Ints, no_history: Ints) -> Iterator[_Run]:
    borrowed = defaultdict(set)  # the lengths that branches take, by the start of the trunk
    for _, _, prefix_start, prefix_length in segments[segments[:, 3] > 0].tolist():
        borrowed[prefix_start].add(prefix_length)
    ending: dict[tuple[int, int], _Run] = {}  # by the trunk's start, and the length of it that they complete
    for start, length, prefix_start, prefix_length in segments.tolist():
        parent = ending[prefix_start, prefix_length] if prefix_length else None
        for begin, end in pairwise(sorted({0, length} | borrowed[start])):
            tokens = np.arange(start + begin, start + end)
            parent = parent.followed_by(tokens) if parent else _Run(tokens, no_history)
            ending[start, end] = parent
            yield parent


@dataclass(frozen=True)
class Round:
    """Runs that lie end to end in the rows, the longest first."""

    lengths: list[int]
    parents: Tensor | None  # [runs]: each one's place in the round before; None where states start at zero
    device: torch.device

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """[runs + 1], on the device and on the host."""
        bounds = np.cumsum([0, *self.lengths])
        return to_device(bounds, self.device), torch.from_numpy(bounds)

    @cached_property
    def chunks(self) -> "Chunks":
        return Chunks.of(self.lengths, self.device)


CHUNK = 64  # tokens


class Chunks(NamedTuple):
    """A round's runs in padded chunks: every run's first chunk, then the second of those that have one, and so on."""

    counts: list[int]  # of the chunks in each such step
    places: Tensor  # [rows]: where each lies among the chunks' rows

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Chunks":
        counts = (np.array(lengths)[:, None] > np.arange(0, lengths[0], CHUNK)).sum(0)
        firsts = counts.cumsum() - counts
        places = []
        for run, length in enumerate(lengths):
            step, within = np.divmod(np.arange(length), CHUNK)
            places.append((firsts[step] + run) * CHUNK + within)
        return cls(counts.tolist(), to_device(np.concatenate(places), device))


class Taps(NamedTuple):
    """What each row's convolution reads, as a fused kernel takes it."""

    sources: Tensor  # [rows, width], int32: tokens, the row's own last
    # The inverse, for backward: token t is read at places[starts[t] : starts[t + 1]] of the flattened `sources`.
    places: Tensor
    starts: Tensor


class Runs:
    """What a recurrent mixer knows of a microbatch. Each index is built once for all layers."""

    def __init__(
        self, segments: Ints | None, shape: tuple[int, ...], conv_width: int, device: torch.device
    ) -> None:
        """`segments` and `shape` are those of a `Microbatch` and its tokens."""
        no_history = np.full(conv_width - 1, NO_TOKEN)
        if segments is None:
            rows, length = shape
            runs = [_Run(np.arange(length) * rows + row, no_history) for row in range(rows)]
        else:
            runs = list(_packed_runs(segments, no_history))
        self.conv_width = conv_width
        self.device = device
        self._runs = sorted(runs, key=lambda run: (run.depth, -len(run.tokens)))
        self.rounds = list(self._rounds())
        tokens = np.concatenate([run.tokens for run in self._runs])
        self.tokens = to_device(tokens, device)  # [rows]: each one's token
        self.rows = to_device(tokens.argsort(), device)  # [tokens]: each one's row

    def _rounds(self) -> Iterator[Round]:
        places: dict[_Run | None, int] = {}
        for depth in range(self._runs[-1].depth + 1):
            own = [run for run in self._runs if run.depth == depth]
            parents = to_device(np.array([places[run.parent] for run in own]), self.device) if depth else None
            places = {run: place for place, run in enumerate(own)}
            yield Round([len(run.tokens) for run in own], parents, self.device)

    @cached_property
    def _spaced(self) -> tuple[Ints, Ints]:
        tokens = np.concatenate([part for run in self._runs for part in (run.history, run.tokens)])
        lengths = [len(run.tokens) for run in self._runs]
        earlier_runs = np.repeat(np.arange(len(lengths)), lengths)
        return tokens, np.arange(len(earlier_runs)) + earlier_runs * (self.conv_width - 1)

    @cached_property
    def spaced(self) -> tuple[Tensor, Tensor]:
        """For a plain convolution: the tokens with each run's history before it, and where each row's window starts.

        Tokens are numbered from 1 here, and 0 is none.
        """
        tokens, starts = self._spaced
        return to_device(tokens - NO_TOKEN, self.device), to_device(starts, self.device)

    @cached_property
    def taps(self) -> Taps:
        tokens, starts = self._spaced
        sources = tokens[starts[:, None] + np.arange(self.conv_width)]
        places = np.argsort(sources, axis=None, kind="stable")
        ends = np.bincount(
            sources.ravel() - NO_TOKEN
        ).cumsum()  # the first is of the places that read no token
        return Taps(*(to_device(index.astype(np.int32), self.device) for index in (sources, places, ends)))
