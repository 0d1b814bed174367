"""Check the sampler's limits, its refusals and the work that it does, on real ranks."""

import json
from dataclasses import replace

import numpy as np
import pytest

from megatron_ext.data.samples import Sample
from megatron_ext.util.errors import InputError
from tests.generation.sampling import GREEDY, SAMPLED, Case, Listed, assert_parity, run


def prompts_of(*lists):
    return Listed([Sample(np.array(ids), np.zeros(len(ids), bool)) for ids in lists])


class Unreadable(Listed):
    def __getitem__(self, index):
        if index == 3:
            raise InputError("prompt 3 is gone")
        return super().__getitem__(index)


def outcomes(case, number=0):
    return [outcome for outcome, _ in case.results[number]]


@pytest.mark.parity
def test_a_crowded_cache_and_a_shared_prefix_change_no_answer(job):
    roomy = SAMPLED.changed(max_new_tokens=40, answers=4)
    crowded = roomy.changed(cache_tokens=160)
    few_slots = roomy.changed(max_sequences=3)
    start = list(range(1, 38))
    prompts = prompts_of(start, [*start, 5, 6], [7], start[:32], [*start, 9], [*start, 9])
    cases = [
        replace(
            Case.of(job("sft", family, pp=2), (roomy, crowded, few_slots)), prompts=prompts, stop_ids={2, 3}
        )
        for family in ("gemma3", "qwen3.5")
    ]
    for case in run(cases):
        assert_parity(case)
        (_, with_room), (_, without), _ = (by_rank[0] for by_rank in case.results)
        assert with_room["prefilled prompts"] == len(prompts) < without["prefilled prompts"]
    shared, unshared = (case.results[0][0][1]["prefilled tokens"] for case in cases)
    assert shared < unshared == prompts.lengths(range(6)).sum()


def test_limits_and_faults_reach_every_rank(job, tiny_model):
    """The faults lie in one replica's prompts. The other replica has nothing left to do by then, or plenty."""
    context = json.loads((tiny_model() / "config.json").read_text())["max_position_embeddings"]
    options = job("sft", pp=2, nproc=4)
    base = Case.of(options, (GREEDY,))
    at_the_end, too_long, small_cache, unreadable, not_finite = run(
        [
            replace(base, prompts=prompts_of([5] * (context - 3)), stop_ids=set()),
            replace(base, prompts=prompts_of([5], [5] * context)),
            replace(base, prompts=prompts_of([5] * 30), samplings=(GREEDY.changed(cache_tokens=32),)),
            replace(base, prompts=Unreadable(base.prompts.samples)),
            replace(base, prompts=prompts_of([5, 6], [5, 316, 7]), overflowing_token=316),
        ]
    )
    for ((_, (answer,)),) in outcomes(at_the_end):
        assert (len(answer.token_ids), answer.finish) == (3, "length")
    messages = [
        (too_long, f"prompt 1 has a prompt of {context} tokens, which leaves no room"),
        (small_cache, "--cache-tokens is 32, and the longest prompt and its answer can have 50 tokens"),
        (unreadable, "prompt 3 is gone"),
        (not_finite, "no finite logits while it answers prompt 1"),
    ]
    for case, message in messages:
        assert [message in outcome for outcome in outcomes(case)] == [True] * 4, outcomes(case)
