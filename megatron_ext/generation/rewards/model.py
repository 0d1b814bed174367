"""Open a reward model before any rank starts, and check that it can score every prompt's answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.prompts.rows import Answered, Prompts
from megatron_ext.data.samples import Sample
from megatron_ext.data.tokenize.tokenizer import Tokenizer
from megatron_ext.families import read_model
from megatron_ext.generation.rewards.completions import completions_of, written_texts
from megatron_ext.generation.rewards.model_inputs import RewardEncoder
from megatron_ext.hub.models import model_folder
from megatron_ext.job.datasets import FullLength
from megatron_ext.job.job import Job
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.objectives.reward import Reward
from megatron_ext.planning.cache import context_length
from megatron_ext.planning.scoring import in_best_layout, scoring_layouts
from megatron_ext.planning.state import held_bytes
from megatron_ext.planning.workload import Candidate, Workload
from megatron_ext.util import progress
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps
from megatron_ext.weights.opening import open_described_model, open_model

SAMPLES_PER_RANK = 32  # in one batch
_PROBE = "Yes"


@dataclass(frozen=True)
class Conversations:
    """`Conversations` is a dataset of answers after their prompts, each scored at its last token."""

    samples: list[Sample]
    places: list[str]
    fingerprint: str = ""

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]

    def lengths(self, indices: Ints) -> Ints:
        return np.array([self.samples[index].length for index in indices], dtype=np.int64)

    def locate(self, index: int) -> str:
        return self.places[index]


@dataclass(frozen=True)
class RewardModel:
    """A reward model's plan comes with the lengths of what it may be given."""

    name: str  # as --reward gives it
    plan: ModelPlan
    longest: int  # the tokens of the longest prompt with the longest answer, about
    limit: int | None  # the most tokens that it reads, if the policy can write more
    digest: str  # of its weights, tokenizer and template

    def job(self, job: Job) -> Job:
        """Return the job by which this model's layout and microbatches are chosen: one step of the longest samples."""
        count = SAMPLES_PER_RANK * job.layout.ranks
        dataset = FullLength(self.longest + 1, False, count, self.plan.spec.decoder.vocab_size)
        summary = job.data.summary | {"media_items": 0}
        data = replace(job.data, train=dataset, held_out=None, blend=None, stamps=Stamps(), summary=summary)
        options = job.options.changed(steps=1, global_batch_size=count, global_batch_tokens=None)
        return replace(job, options=options, objective=Reward(options), data=data, end_swap=None)

    def placed(self, job: Job) -> "RewardModel":
        """Return the model in the fastest layout that fits beside the job's policy, which stays loaded."""
        held = 0.0
        if job.hardware.has_own_memory:
            policy = Workload(job, scored=None if job.options.trains else job.policy)
            held = float(held_bytes(Candidate.as_given(policy)).max())
        return replace(self, plan=in_best_layout(self.job(job), self.plan, held))

    def conversations(
        self, answered: Sequence[Answered], encoder: RewardEncoder, tokenizer: Tokenizer
    ) -> Conversations:
        """Return the samples of all answers, in order. `tokenizer` is the policy's."""
        samples = []
        places = []
        for each in answered:
            progress.tick()
            texts = zip(completions_of(each, tokenizer), written_texts(each, tokenizer), strict=True)
            for number, (completion, written) in enumerate(texts, 1):
                places.append(f"answer {number} to {each.row.place}")
                try:
                    samples.append(encoder.sample(each.row, completion, written))
                    tokens = samples[-1].length - 1
                    if self.limit and tokens > self.limit:
                        problem = (
                            f"it has {tokens:,} tokens with its prompt, and this model reads {self.limit:,}"
                        )
                        raise InputError(problem, "lower --max-new-tokens")
                except InputError as error:
                    raise InputError(f"--reward {self.name} cannot score {places[-1]}: {error}") from None
        return Conversations(samples, places)


def _longest_prompt(encoder: RewardEncoder, prompts: Prompts) -> tuple[int, str]:
    """Check that a reward model can read every prompt, and return the most tokens in one, and its place."""
    longest = 0, ""
    with progress.track("Checking prompts for the reward model", len(prompts)) as advance:
        for index in range(len(prompts)):
            row = prompts.row(index)
            completion = _PROBE if isinstance(row.prompt, str) else [{"role": "assistant", "content": _PROBE}]
            try:
                if row.is_continued and prompts[index].media:
                    raise InputError("it is plain text with media", "give it as a conversation")
                longest = max(longest, (encoder.sample(row, completion, _PROBE).length - 1, row.place))
            except InputError as error:
                raise InputError(f"it cannot score {row.place}: {error}") from None
            advance(1)
    return longest


def open_reward_model(name: str, job: Job, prompts: Prompts | None, max_new_tokens: int) -> RewardModel:
    """Open a reward model, check it against the prompts, and place it in the memory that the policy leaves."""
    spec = read_model(model_folder(name, weights=False))
    if not spec.decoder.is_classifier:
        raise InputError(
            "it is a language model, so it has no head that gives rewards",
            "give a reward model, such as the model/ folder of `train --task reward`",
        )
    layouts = scoring_layouts(job, spec)  # this refuses before any download
    opened = open_model(name) if job.reads_weights else open_described_model(name)
    plan = ModelPlan.of(opened, None, None, None, layouts[0], job.dtype, job.options)

    # At the policy's own context, an answer's last tokens and the template's may pass it by a few.
    context = context_length(job.policy)
    limit = context_length(plan) if context_length(plan) < context else spec.decoder.longest
    if prompts is None:
        longest = min((job.options.max_length or 0) + max_new_tokens, context)
        return RewardModel(name, plan, longest, limit, digest="").placed(job)
    encoder = RewardEncoder(plan)
    tokens, place = _longest_prompt(encoder, prompts)
    longest = max(tokens, min(tokens + max_new_tokens, context))
    if limit and longest > limit:
        advice = f"use --max-new-tokens {limit - tokens}" if limit > tokens else "leave that row out"
        raise InputError(
            f"it reads {limit:,} tokens, and {place} has {tokens:,} before an answer of up to {max_new_tokens:,}",
            advice,
        )
    plan = plan.fingerprinted(opened)
    return RewardModel(name, plan, longest, limit, digest([plan.digest, encoder.fingerprint])).placed(job)
