"""Decide what each pass of generation holds: new prompts, or one more token for running answers.

Every rank of a replica runs its own scheduler on the same tokens, so they agree with no message.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.media.modalities import Tower
from megatron_ext.data.prompts.rows import Answer, Finish
from megatron_ext.data.samples import Sample, common_length
from megatron_ext.generation.pages import PageTable
from megatron_ext.planning.cache import pages_for

# A pass reads all the weights however few its prompts are, so they wait until this share of the slots is free.
_ADMITTED_SHARE = 1 / 8
_FIRST_GUESS = 256  # tokens in an answer, until some have ended


@dataclass(eq=False)
class Request:
    """A request is one prompt that is being answered."""

    order: int  # its place among the prompts of the whole call
    index: int  # in the dataset
    key: int  # of its draws
    length: int
    limit: int  # on the tokens of each answer
    answers: list[Answer | None]
    # For RoPE, that of its answers' first token. Media take fewer positions than tokens.
    next_position: float = 0.0


@dataclass(eq=False)
class Draft:
    """A draft is an answer that has not ended. The cache holds its prompt and all its tokens but the last."""

    request: Request
    number: int
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    slot: int = 0

    @property
    def length(self) -> int:
        return self.request.length + len(self.token_ids)

    @property
    def age(self) -> tuple[int, int]:
        """Return a key that sorts the drafts that were asked for first to the front."""
        return self.request.order, self.number


@dataclass(eq=False)
class Start:
    """A start holds drafts with the same tokens so far: a prompt's new answers, or one answer that lost its pages."""

    drafts: list[Draft]
    sample: Sample | None = None  # their tokens and media, once they have been read
    # The decoded media that this rank needs.
    inputs: dict[Tower, list[NDArray[np.number]]] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.drafts[0].length


@dataclass(eq=False)
class Scheduler:
    """A scheduler admits prompts as pages and slots come free, and deals the running answers out over the passes."""

    pages: PageTable
    stop_ids: frozenset[int]
    prefill_tokens: int  # the budget of a pass of prompts
    shares_prefixes: bool  # whether such a pass computes only once what its prompts start with
    passes_in_flight: int

    def __post_init__(self) -> None:
        self.waiting: deque[Start] = deque()
        self.ready: list[Draft] = []  # running and in no pass, in the order in which they came out of one
        self.running = 0
        self.finished: list[Request] = []
        self.ended_answers = 1
        self.ended_tokens = _FIRST_GUESS

    @property
    def is_idle(self) -> bool:
        """Return True if there is nothing to do until more prompts have been read."""
        return not self.running and not (self.waiting and self.waiting[0].sample)

    def _room_for(self, start: Start) -> int:
        """Return how many of a start's drafts can begin now: all or none, unless not even an empty cache has room."""
        pages = self.pages
        count = len(start.drafts)
        # Running answers are half written on average, and each is left room for the rest of a usual answer.
        usual = min(self.ended_tokens // self.ended_answers, start.drafts[0].request.limit)
        growth = pages_for(usual // 2, pages.page_size)

        def fits(count: int) -> bool:
            needed = pages.pages_to_start(start.length, count) + growth * (self.running + count)
            return count <= len(pages.free_slots) and needed <= len(pages.free_pages)

        if self.running:
            return count if fits(count) else 0
        return next((fewer for fewer in range(min(count, len(pages.free_slots)), 1, -1) if fits(fewer)), 1)

    def _is_worth_a_pass(self) -> bool:
        free = len(self.pages.free_slots)
        if free >= _ADMITTED_SHARE * (free + self.running):
            return True
        return len(self.waiting) <= free and sum(len(start.drafts) for start in self.waiting) <= free

    def _shared(self, first: Start, second: Start) -> int:
        assert first.sample and second.sample
        if not self.shares_prefixes or first.sample.media or second.sample.media:
            return 0
        return common_length(first.sample.ids[:-1], second.sample.ids[:-1])

    def admit(self) -> list[Start]:
        """Give slots and pages to the next starts, and return them. A pass must then fill those pages."""
        admitted: list[Start] = []
        common = 0  # the first tokens that all of them have, which a pass computes once
        if not self._is_worth_a_pass():
            return admitted
        while self.waiting and self.waiting[0].sample:
            start = self.waiting[0]
            count = self._room_for(start)
            common = min(common, self._shared(admitted[0], start)) if admitted else start.length
            tokens = start.length + sum(other.length - common for other in admitted)
            if not count or (admitted and tokens > self.prefill_tokens):
                break
            admitted.append(Start(start.drafts[:count], start.sample, start.inputs))
            for draft, slot in zip(start.drafts, self.pages.start(start.length, count), strict=False):
                draft.slot = slot
            self.running += count
            del start.drafts[:count]
            if not start.drafts:
                self.waiting.popleft()
        return admitted

    def _release(self, draft: Draft) -> None:
        self.pages.release(draft.slot)
        self.running -= 1

    def _grow(self) -> Iterator[Draft]:
        """Give a page to each ready draft that needs one, oldest first, and yield those that must wait for one.

        Where none is free, the youngest drafts give theirs up, and start again later from the tokens that they have.
        So the oldest always ends.
        """
        needy = [draft for draft in self.ready if not self.pages.holds(draft.slot, draft.length)]
        evicted = set()
        for draft in sorted(needy, key=lambda draft: draft.age):
            while not len(self.pages.free_pages) and draft not in evicted:
                youngest = max(self.ready, key=lambda draft: draft.age)
                if youngest is draft:
                    break
                evicted.add(youngest)
                self.ready.remove(youngest)
                self._release(youngest)
                self.waiting.appendleft(Start([youngest]))
            if draft in evicted:
                continue
            if len(self.pages.free_pages):
                self.pages.add_page(draft.slot)
            else:
                yield draft

    def next_step(self) -> list[Draft]:
        """Return the drafts that get their next token in one pass. Each pass in flight takes an equal share."""
        stalled = set(self._grow())
        share = -(-self.running // self.passes_in_flight)
        chosen = [draft for draft in self.ready if draft not in stalled][:share]
        taken = set(chosen)
        self.ready = [draft for draft in self.ready if draft not in taken]
        return chosen

    def _finish_of(self, draft: Draft) -> Finish | None:
        if draft.token_ids[-1] in self.stop_ids:
            return "stop"
        return "length" if len(draft.token_ids) == draft.request.limit else None

    def record(self, draft: Draft, token_id: int, log_prob: float) -> None:
        """Add a drawn token to a draft, which then ends or is ready for another pass."""
        draft.token_ids.append(token_id)
        draft.log_probs.append(log_prob)
        finish = self._finish_of(draft)
        if finish is None:
            self.ready.append(draft)
            return
        self._release(draft)
        self.ended_answers += 1
        self.ended_tokens += len(draft.token_ids)
        request = draft.request
        request.answers[draft.number] = Answer(draft.token_ids, draft.log_probs, finish)
        if all(request.answers):
            self.finished.append(request)
