"""Read one replica's prompts and decode their media, a little ahead of the scheduler."""

import random
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from megatron_ext.data.media.modalities import Tower
from megatron_ext.data.samples import Dataset, Sample
from megatron_ext.engine.batches import Batcher, decode_media
from megatron_ext.generation.scheduler import Draft, Request, Scheduler, Start

_MEDIA_PASSES = 2  # decoded media are large, so only this many passes' worth of them wait


def share_of(count: int, replica: int, replicas: int) -> Iterator[int]:
    """Yield the places of a replica's prompts: one of every `replicas` in a row. The first prompt is replica 0's.

    Each round of dealing starts at a random replica, or data whose long rows recur would give them all to one.
    """
    shifts = random.Random(0)
    shift = 0
    for first in range(0, count, replicas):
        place = first + (replica + shift) % replicas
        if place < count:
            yield place
        shift = shifts.randrange(replicas)


class Intake:
    """An intake keeps the scheduler's queue of waiting starts long enough for the passes until the next refill."""

    def __init__(
        self, prompts: Dataset, requests: Iterator[Request], batcher: Batcher, scheduler: Scheduler
    ) -> None:
        self.prompts = prompts
        self.requests = requests
        self.batcher = batcher
        self.scheduler = scheduler

    def _queue(self) -> Iterator[Start]:
        """Yield the waiting starts, and then new ones, each of which joins the queue."""
        yield from list(self.scheduler.waiting)
        for request in self.requests:
            start = Start([Draft(request, number) for number in range(len(request.answers))])
            self.scheduler.waiting.append(start)
            yield start

    def _read(self, start: Start) -> Sample:
        """Return a start's tokens as a sample with one target after them, whose logits give the next draw."""
        request = start.drafts[0].request
        (prompt,) = self.batcher.read(self.prompts, np.array([request.index]))
        assert isinstance(prompt, Sample) and len(prompt.ids) == request.length
        request.next_position = request.length
        if prompt.media:
            positions = prompt.media[0].format.positions(np.r_[prompt.ids, 0], prompt.media)
            request.next_position = float(positions[..., -1].max())
        ids = np.array([*prompt.ids.tolist(), *start.drafts[0].token_ids, 0])
        return replace(prompt, ids=ids, trained=np.arange(len(ids)) == len(ids) - 1, weights=None)

    def refill(self, passes: int) -> None:
        """Read as many starts as the next `passes` could admit."""
        budget = self.scheduler.prefill_tokens
        drafts = tokens = media_tokens = 0
        unread = []
        for start in self._queue():
            if start.sample is None:
                start.sample = self._read(start)
                unread.append(start)
            drafts += len(start.drafts)
            tokens += start.length
            media_tokens += sum(item.length for item in start.sample.media)
            is_enough = drafts >= 2 * self.scheduler.pages.free_slots.size or tokens >= passes * budget
            if is_enough or media_tokens >= _MEDIA_PASSES * budget:
                break
        _decode(unread, self.batcher.stems)


def _decode(starts: list[Start], towers: Collection[Tower]) -> None:
    decode_media(
        (
            tower,
            [item for item in start.sample.media if item.tower_tokens(tower)],
            start.inputs.setdefault(tower, []),
        )
        for start in starts
        for tower in towers
        if start.sample
    )
