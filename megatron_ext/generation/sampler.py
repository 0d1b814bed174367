"""Draw answers from one rank's share of a model, in its training layout.

Each data-parallel replica answers its share of the prompts. Replicas meet after every few passes, to read more
prompts, to give each other the answers that have ended, and to agree on whether to go on.
"""

import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.prompts.rows import Answer
from megatron_ext.data.samples import Dataset
from megatron_ext.engine.engine import Scorer
from megatron_ext.generation.graphs import GraphRecord
from megatron_ext.generation.intake import Intake, share_of
from megatron_ext.generation.pages import PageTable
from megatron_ext.generation.passes import Passes
from megatron_ext.generation.ring import Ring
from megatron_ext.generation.scheduler import Request, Scheduler
from megatron_ext.kernels import ops
from megatron_ext.models.blocks.base import CacheSize
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.parallel import status
from megatron_ext.parallel.together import together
from megatron_ext.planning.cache import (
    CacheCost,
    check_cache_tokens,
    context_length,
    least_size,
    longest_sequence,
    prefill_tokens,
    wanted_size,
    working_bytes,
)
from megatron_ext.planning.sizing import spare_bytes
from megatron_ext.util.errors import RunError
from megatron_ext.util.machine import memory_bytes

PHASE = "generation"
_TURNS = 16  # of the ring, between two meetings of all the ranks
_HOST_SHARE = 0.5  # of a machine's memory: the most that the caches of ranks on its CPU may take

# (the prompt's index, the answer's number, the token)
OnToken = Callable[[int, int, int], None]


class _Report(NamedTuple):
    """A report is what one rank tells the others at a meeting."""

    answers: dict[int, list[Answer]]  # by their prompt's order; only a replica's first rank gives them
    stop_requested: bool


class _Replica:
    """A `_Replica` holds one rank's part in answering its replica's prompts."""

    def __init__(self, ring: Ring, intake: Intake, on_token: OnToken | None) -> None:
        self.ring = ring
        self.intake = intake
        self.scheduler = intake.scheduler
        self.on_token = on_token
        groups = ring.model.groups
        self.runs_in_step = groups.layout.replicas_exchange_tokens
        self.reports_answers = groups.tp_cp.rank() == 0 and groups.pp.rank() == 0
        self.not_finite: Request | None = None

    def _start_pass(self) -> None:
        passes = self.ring.passes
        starts = self.scheduler.admit()
        if starts:
            self.ring.enter(passes.prefill(starts))
            return
        drafts = self.scheduler.next_step()
        if drafts or self.runs_in_step:
            self.ring.enter(passes.decoding(drafts))

    @torch.no_grad()
    def work(self) -> None:
        """Run the passes between two meetings."""
        for _ in range(_TURNS):
            if self.scheduler.is_idle and not self.runs_in_step:
                return
            status.enter(PHASE)
            if self.ring.has_room:
                self._start_pass()
            for draft, token_id, log_prob in self.ring.turn():
                self.scheduler.record(draft, token_id, log_prob)
                if not math.isfinite(log_prob):
                    self.not_finite = self.not_finite or draft.request
                elif self.on_token:
                    self.on_token(draft.request.index, draft.number, token_id)

    def report(self) -> _Report:
        if self.not_finite:
            place = self.intake.prompts.locate(self.not_finite.index)
            raise RunError(
                f"the model gives no finite logits while it answers {place}; check its weights, or use a wider --dtype"
            )
        self.intake.refill(_TURNS)
        finished = self.scheduler.finished if self.reports_answers else []
        answers = {request.order: list(filter(None, request.answers)) for request in finished}
        self.scheduler.finished = []
        return _Report(answers, status.current.stop_requested)


class Sampler:
    """A sampler answers prompts with the weights that a scorer or an engine holds at that moment."""

    def __init__(
        self, scorer: Scorer, options: SamplingOptions, seed: int, stop_ids: Collection[int]
    ) -> None:
        self.scorer = scorer
        self.model = scorer.model
        self.groups = scorer.groups
        self.options = options
        self.seed = seed
        self.stop_ids = frozenset(stop_ids)
        self.context = context_length(scorer.plan)
        self.prefill_tokens = prefill_tokens(scorer.batcher.options, scorer.batcher.default_tokens)
        self.interrupted = False  # whether a signal ended the last call of `sample` early
        self.graph_record = GraphRecord()

    def _room(self, longest: int, sequences: int) -> float:
        """Return the bytes that this rank's cache may take."""
        groups = self.groups
        hardware = groups.hardware
        if not hardware.has_own_memory:
            return _HOST_SHARE * memory_bytes() / int(os.environ["LOCAL_WORLD_SIZE"])
        tokens = max(self.prefill_tokens, longest)
        working = working_bytes(self.scorer.plan, groups.layout, tokens, sequences, self.model.dtype.itemsize)
        return spare_bytes(hardware.free_bytes(groups.device), hardware.total_bytes(groups.device)) - working

    def _cache_size(self, lengths: Ints, least: CacheSize) -> CacheSize:
        """Return the largest useful cache that every rank has room for, or refuse if it is less than `least`."""
        options = self.options
        model = self.model
        layers = [layer for stage in model.stages for layer in stage.layers]
        cost = CacheCost.of(model.spec.decoder, self.groups.layout, layers, model.dtype.itemsize)
        wanted = wanted_size(options, lengths, self.context, least.page_size)
        together(lambda: check_cache_tokens(options, lengths, self.context, least.page_size))
        fitted = cost.fitted(wanted, least, self._room(int(lengths.max()), wanted.slots))
        pages, slots = (int(self.groups.least(count)) for count in (fitted.pages, fitted.slots))
        if pages < least.pages or slots < least.slots:
            held = max(0, pages - 1) * least.page_size if slots >= least.slots else 0
            needed = longest_sequence(options, lengths, self.context)
            raise status.AgreedRefusal(
                f"the free memory holds a cache of {held:,} tokens, and the longest prompt and its answer can have "
                f"{needed:,} tokens",
                "lower --max-new-tokens or --max-length, or raise --tp or --pp",
            )
        return CacheSize(pages, least.page_size, slots)

    def _requests(self, indices: Ints, keys: Sequence[int], lengths: Ints) -> Iterator[Request]:
        for order in share_of(len(indices), self.groups.dp.rank(), self.groups.layout.dp):
            length = int(lengths[order])
            limit = min(self.options.max_new_tokens, self.context - length)
            yield Request(
                order, int(indices[order]), int(keys[order]), length, limit, [None] * self.options.answers
            )

    def _replica(
        self, prompts: Dataset, indices: Ints, keys: Sequence[int], on_token: OnToken | None
    ) -> _Replica:
        lengths = prompts.lengths(indices)
        if lengths.max() >= self.context:
            raise status.AgreedRefusal(
                f"{prompts.locate(int(indices[lengths.argmax()]))} has a prompt of {lengths.max():,} tokens, which "
                f"leaves no room for an answer in the model's context of {self.context:,}",
                "shorten it, or see --rope-scaling",
            )
        least = least_size(self.options, lengths, self.context, ops.backend.page_size)
        size = self._cache_size(lengths, least)
        pages = PageTable(size, width=least.pages - 1)
        passes = Passes(self.model, size, pages, self.options, self.seed, self.graph_record)
        scheduler = Scheduler(
            pages, self.stop_ids, self.prefill_tokens, passes.shares_prefixes, self.groups.layout.pp
        )
        intake = Intake(prompts, self._requests(indices, keys, lengths), self.scorer.batcher, scheduler)
        return _Replica(Ring(passes), intake, on_token)

    def sample(
        self,
        prompts: Dataset,
        indices: Sequence[int],
        keys: Sequence[int] | None = None,
        on_token: OnToken | None = None,
    ) -> Iterator[tuple[int, list[Answer]]]:
        """Yield each of `indices`, in that order, with its prompt's answers. All ranks call this and get the same.

        A draw depends on the seed, its prompt's entry of `keys` (by default its index), its answer's number and its
        position. `on_token` hears of each draw on the ranks of the replica that makes it. The weights must not change
        until the last prompt has been yielded, and the cache is freed then.
        """
        self.interrupted = False
        if not len(indices):
            return
        status.enter(PHASE)
        for chunk in self.scorer.chunks:
            chunk.train(False)
        self.model.join_adapters()
        replica = self._replica(prompts, np.asarray(indices), indices if keys is None else keys, on_token)
        with closing(replica.ring.passes):
            yield from self._in_order(replica, indices)

    def _in_order(self, replica: _Replica, indices: Sequence[int]) -> Iterator[tuple[int, list[Answer]]]:
        ended: dict[int, list[Answer]] = {}
        done = 0
        while True:
            status.enter(PHASE)
            reports = together(replica.report)
            for report in reports:
                ended |= report.answers
            while done in ended:
                yield int(indices[done]), ended.pop(done)
                done += 1
            if done == len(indices):
                return
            if any(report.stop_requested for report in reports):
                self.interrupted = True
                return
            replica.work()
