"""Check the scheduler and its pages on random workloads, with a list of numbers in place of a model."""

from collections import deque

import numpy as np
import pytest

from megatron_ext.data.samples import Sample
from megatron_ext.generation.intake import share_of
from megatron_ext.generation.pages import PageTable
from megatron_ext.generation.scheduler import Draft, Request, Scheduler, Start
from megatron_ext.models.blocks.base import CacheSize
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.planning.cache import least_size, wanted_size

PAGE = 4
STOP = 0


def next_token(tokens, number):
    """Stand in for a model, whose draw depends on every token that it is shown."""
    return hash((number, *map(int, tokens))) % 23


def expected_answer(prompt, number, limit):
    tokens = []
    while len(tokens) < limit and STOP not in tokens:
        tokens.append(next_token([*prompt, *tokens], number))
    return tokens


class Simulation:
    """Stores each token where its keys would go, and draws from what the page table then shows."""

    def __init__(self, prompts, options, size, pipeline):
        self.prompts = prompts
        self.pages = PageTable(size, width=size.pages)
        self.cache = np.full(size.pages * PAGE, -1)
        self.scheduler = Scheduler(self.pages, frozenset([STOP]), 40, False, pipeline)
        self.ring = deque([None] * pipeline)
        self.prefilled = 0
        self.busy = []  # for each turn: whether a pass entered, and whether prompts were still waiting
        for order, prompt in enumerate(prompts):
            request = Request(
                order, order, order, len(prompt), options.max_new_tokens, [None] * options.answers
            )
            self.scheduler.waiting.append(
                Start([Draft(request, number) for number in range(options.answers)])
            )

    def tokens(self, draft):
        return np.array([*self.prompts[draft.request.index], *draft.token_ids])

    def choose(self):
        starts = self.scheduler.admit()
        self.prefilled += len(starts)
        drafts = [draft for start in starts for draft in start.drafts] or self.scheduler.next_step()
        for draft in drafts:
            new = np.arange(0 if starts else draft.length - 1, draft.length)
            self.cache[self.pages.places(draft.slot, new)] = self.tokens(draft)[new]
        return drafts

    def run(self):
        scheduler = self.scheduler
        while scheduler.waiting or scheduler.running:
            for start in scheduler.waiting:
                start.sample = start.sample or Sample(self.tokens(start.drafts[0]), np.zeros(0, bool))
            self.ring[0] = self.choose()
            self.busy.append((bool(self.ring[0]), bool(scheduler.waiting)))
            assert any(self.ring), "no pass can go on"
            for draft in self.ring[-1] or ():
                seen = self.cache[self.pages.places(draft.slot, np.arange(draft.length))]
                scheduler.record(draft, next_token(seen, draft.number), 0.0)
            self.ring[-1] = None
            self.ring.rotate()
        return {request.index: request.answers for request in scheduler.finished}


def workload(seed):
    random = np.random.default_rng(seed)
    prompts = [random.integers(1, 99, random.integers(1, 30)).tolist() for _ in range(random.integers(1, 25))]
    sizes = {"answers": 6, "max_new_tokens": 40, "max_sequences": 20}
    options = SamplingOptions(**{name: int(random.integers(1, most)) for name, most in sizes.items()})
    return random, prompts, options, np.array(list(map(len, prompts)))


@pytest.mark.parametrize("pipeline", [1, 2, 4])
def test_any_cache_that_holds_one_sequence_gives_every_answer_and_ends_empty(pipeline):
    restarted = 0
    for seed in range(60):
        random, prompts, options, lengths = workload(seed)
        least = least_size(options, lengths, 1000, PAGE)
        size = CacheSize(least.pages + int(random.integers(0, 4)) ** 3, PAGE, 1 + options.max_sequences)
        simulation = Simulation(prompts, options, size, pipeline)
        answered = simulation.run()
        for index, prompt in enumerate(prompts):
            expected = [expected_answer(prompt, n, options.max_new_tokens) for n in range(options.answers)]
            assert [answer.token_ids for answer in answered[index]] == expected
        assert (len(simulation.pages.free_pages), len(simulation.pages.free_slots)) == (
            size.pages - 1,
            size.slots - 1,
        )
        restarted += simulation.prefilled > len(prompts) * options.answers
    assert restarted, "no answer ever lost its pages"


def test_the_default_cache_computes_each_prompt_once():
    for seed in range(60):
        _, prompts, options, lengths = workload(seed)
        options = options.changed(max_sequences=options.max_sequences + options.answers)
        simulation = Simulation(prompts, options, wanted_size(options, lengths, 1000, PAGE), 2)
        simulation.run()
        assert simulation.prefilled == len(prompts)


def test_every_stage_has_a_pass_for_as_long_as_prompts_wait():
    prompts = [[n + 1] * (1 + n % 17) for n in range(200)]
    options = SamplingOptions(answers=2, max_new_tokens=30, max_sequences=32)
    simulation = Simulation(prompts, options, wanted_size(options, np.full(200, 17), 1000, PAGE), 4)
    simulation.run()
    entered = [is_busy for is_busy, were_waiting in simulation.busy if were_waiting]
    assert len(entered) > 100 and np.mean(entered) > 0.97


def test_answers_share_their_prompts_full_pages():
    pages = PageTable(CacheSize(20, PAGE, 9), width=5)
    slots = pages.start(10, 8)
    assert len(pages.free_pages) == 19 - 2 - 8
    for slot in slots[1:]:
        pages.release(slot)
    assert len(pages.free_pages) == 19 - 3


@pytest.mark.parametrize("replicas", [1, 2, 3, 4])
def test_replicas_get_every_prompt_once_and_a_like_share_of_rows_that_recur(replicas):
    shares = [list(share_of(1001, replica, replicas)) for replica in range(replicas)]
    assert sorted(place for share in shares for place in share) == list(range(1001))
    assert shares[0][0] == 0
    for share in shares:
        assert np.mean(np.array(share) % replicas == 0) == pytest.approx(1 / replicas, abs=0.1)
