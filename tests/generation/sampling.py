"""Run the sampler on real ranks, and compare its answers with a Transformers model that has no cache."""

import pickle
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from megatron_ext.data.samples import Sample
from megatron_ext.engine.building import load_scorer
from megatron_ext.generation.passes import Passes, Prefill
from megatron_ext.generation.sampler import Sampler
from megatron_ext.job.job import prepare_job
from megatron_ext.kernels.heads.draw import draw, draw_keys
from megatron_ext.kernels.heads.fused import FusedHead
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.groups import joined_groups
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.parallel.status import AgreedStop
from megatron_ext.training.kernel_choice import select_kernels
from megatron_ext.verification.plain_model import PlainModel

SEED = 11
GREEDY = SamplingOptions(temperature=0, max_new_tokens=20, max_sequences=5)
SAMPLED = SamplingOptions(temperature=0.8, answers=3, max_new_tokens=12, max_sequences=8)


@dataclass
class Listed:
    """The prompts of a job's samples, each cut before its last answer."""

    samples: list
    fingerprint: str = ""

    @classmethod
    def of(cls, dataset, count):
        prompts = []
        for sample in (dataset[index] for index in range(count)):
            end = np.flatnonzero(sample.trained[1:] & ~sample.trained[:-1])[-1] + 1
            prompts.append(Sample(np.array(sample.ids[:end]), np.zeros(end, bool), sample.media))
        return cls(prompts)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]

    def lengths(self, indices):
        return np.array([len(self.samples[index].ids) for index in indices])

    def locate(self, index):
        return f"prompt {index}"


@dataclass
class Case:
    """A model with its prompts, and the ways in which to sample them."""

    job: object
    prompts: Listed
    samplings: tuple
    stop_ids: set
    overflowing_token: int | None = None  # its embedding is made infinite after loading
    # For each sampling and rank: the answers or the error, and what the rank's passes held.
    results: list = field(default_factory=list)

    @classmethod
    def of(cls, options, samplings=(GREEDY, SAMPLED), count=6):
        job = prepare_job(JobOptions.parse(options))
        prompts = Listed.of(job.data.train, count)
        # Many tokens end an answer, so that lengths differ. Transformers would take a drawn placeholder for media.
        stop_ids = set(range(0, job.policy.spec.decoder.vocab_size, 16))
        for item in (item for prompt in prompts.samples for item in prompt.media):
            stop_ids.update(token for tokens in item.format.tokens.values() for token in tokens)
        return cls(job, prompts, samplings, stop_ids)


def _sample(sampler, prompts):
    counts = Counter()
    real = Passes.run

    def run(self, work, stage, received):
        if isinstance(work, Prefill):
            counts["prefilled tokens"] += int(work.microbatch.token_counts.astype(bool).sum())
            counts["prefilled prompts"] += len(work.microbatch.slots)
        counts["passes"] += 1
        return real(self, work, stage, received)

    Passes.run = run
    try:
        return list(sampler.sample(prompts, range(len(prompts)))), counts
    except AgreedStop as error:
        return str(error), counts
    finally:
        Passes.run = real


def sample_rank(cases, folder, rank):
    first = cases[0].job
    with joined_groups(rank, first.layout, first.hardware, {}, 1) as groups:
        results = []
        for case in cases:
            select_kernels(case.job, groups)
            scorer = load_scorer(case.job, case.job.policy, groups)
            if case.overflowing_token and groups.pp.rank() == 0:
                scorer.model.stages[0].embedding["word_embeddings"].weight.data[case.overflowing_token] = (
                    torch.inf
                )
            samplers = (Sampler(scorer, options, SEED, case.stop_ids) for options in case.samplings)
            results.append([_sample(sampler, case.prompts) for sampler in samplers])
        (folder / str(rank.number)).write_bytes(pickle.dumps(results))


def run(cases):
    """Sample several cases of one layout, with one start of the ranks."""
    (layout,) = {case.job.layout for case in cases}
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run_ranks(f"{__name__}:sample_rank", lambda: (layout.ranks, (cases, folder)), 120, layout.tp)
        by_rank = [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(layout.ranks)]
    for number, case in enumerate(cases):
        case.results = list(zip(*(results[number] for results in by_rank), strict=True))
    return cases


def _expected_tokens(logits, options, index, number):
    """Return what one process draws from Transformers' whole logits, which no layout or batch has touched."""
    if not options.temperature:
        return logits.argmax(1)
    count, vocab_size = logits.shape
    keys = draw_keys(SEED, np.full(count, index), np.full(count, number), np.arange(count))
    head = FusedHead(torch.eye(vocab_size), rows=count)
    settings = options.temperature, options.top_k, options.top_p
    return draw(head, logits, torch.from_numpy(keys), vocab_size, *settings)[0]


@torch.no_grad()
def assert_parity(case):
    """Check each answer's tokens, log-probs and end against Transformers, and that all ranks got the same."""
    policy = case.job.policy
    oracle = PlainModel(policy, policy.adapter, "fp32")
    for options, by_rank in zip(case.samplings, case.results, strict=True):
        answered = by_rank[0][0]
        assert all(other == answered for other, _ in by_rank)
        assert [index for index, _ in answered] == list(range(len(case.prompts)))
        for index, answers in answered:
            prompt = case.prompts[index]
            assert len(answers) == options.answers
            for number, answer in enumerate(answers):
                *said, last = answer.token_ids
                assert not case.stop_ids & set(said)
                assert answer.finish == ("stop" if last in case.stop_ids else "length")
                assert answer.finish == "stop" or len(answer.token_ids) == options.max_new_tokens
                ids = np.r_[prompt.ids, said, 1].astype(np.int64)
                logits = oracle.logits(Sample(ids, np.arange(len(ids)) >= len(prompt.ids), prompt.media))
                assert answer.token_ids == _expected_tokens(logits, options, index, number).tolist()
                log_probs = (logits / (options.temperature or 1)).log_softmax(1)
                expected = log_probs[range(len(logits)), answer.token_ids]
                np.testing.assert_allclose(answer.log_probs, expected, atol=1e-4, rtol=0)
