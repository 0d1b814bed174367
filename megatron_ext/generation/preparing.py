"""Open and check the prompts and rewards of `train` and `evaluate`, before any rank starts."""

import os
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.prompts.answers import AnswerParser
from megatron_ext.data.prompts.listed import PromptMaker
from megatron_ext.data.prompts.loading import prepare_prompts
from megatron_ext.data.prompts.rows import Prompts
from megatron_ext.data.prompts.validation import held_out_prompts
from megatron_ext.data.read.sources import looks_like_data
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.generation.rewards.plan import RewardPlan, open_rewards
from megatron_ext.job.datasets import target_model
from megatron_ext.job.job import Job
from megatron_ext.options.data import DataOptions
from megatron_ext.planning.cache import check_cache_tokens, context_length
from megatron_ext.util.errors import InputError


@dataclass(frozen=True)
class JudgedPrompts:
    """Judged prompts are those of a dataset's rows, with the rewards of their answers."""

    prompts: Prompts
    samples: Ints  # each prompt's index in the dataset; a row that leaves no room for an answer has no prompt
    sample_count: int
    parser: AnswerParser
    rewards: RewardPlan


@dataclass(frozen=True)
class SamplePrompts:
    parts: list[Prompts]  # in the order of --sample-prompts
    parser: AnswerParser


@dataclass(frozen=True)
class GenerationPlan:
    """A generation plan holds all that a job's ranks need to write and judge answers. It may be empty."""

    samples: SamplePrompts | None = None
    held_out: JudgedPrompts | None = None
    train: JudgedPrompts | None = None  # only `evaluate` answers --data

    def identity(self) -> dict[str, object]:
        """Return what all ranks must have in common. Files count by their content, since their paths may differ."""
        judged = list(filter(None, (self.train, self.held_out)))
        return {
            "sample_prompts": [part.fingerprint for part in self.samples.parts] if self.samples else None,
            "the judged prompts' fingerprints": [each.prompts.fingerprint for each in judged],
            "the rewards' fingerprints": [each.rewards.digest for each in judged],
        }


def _check_cache(job: Job, prompts: Prompts) -> None:
    lengths = prompts.lengths(np.arange(len(prompts)))
    check_cache_tokens(job.options.sampling, lengths, context_length(job.policy), job.hardware.page_size)


def _judged(job: Job, model: TargetModel, parser: AnswerParser, *, of_train: bool) -> JudgedPrompts | None:
    options = job.options
    dataset = job.data.train if of_train else job.data.held_out
    if dataset is None:
        return None
    longest = job.policy.spec.decoder.longest
    data = held_out_prompts(job.data, options, model, options.timeout, longest, of_train=of_train)
    _check_cache(job, data.train)
    rewards = open_rewards(options, job, data.train, options.max_new_tokens)
    assert rewards is not None and data.kept is not None
    return JudgedPrompts(data.train, data.kept, len(dataset), parser, rewards)


def _names_data(value: str) -> bool:
    """Return True if a value of `--sample-prompts` is a data file, perhaps with a count, and not a text to answer."""
    name = value if os.path.isfile(value) else value.rpartition("#")[0] or value
    return looks_like_data(name) and (os.path.isfile(name) or len(name.split()) == 1)


def _sample_prompts(job: Job, model: TargetModel) -> list[Prompts]:
    # No option counts as given, since those that only the training data needs would be refused as unused.
    values = {name: getattr(job.options, name) for name in DataOptions.model_fields}
    options = DataOptions.model_construct(set(), **values)
    options = options.without(
        "eval_data", "eval_split", "data_weights", "max_samples", "max_length", "dataset_info"
    )
    longest = job.policy.spec.decoder.longest
    maker = PromptMaker(options, model, longest)
    parts: list[Prompts] = []
    given = job.options.sample_prompts or []
    for is_data, group in groupby(given, lambda value: isinstance(value, str) and _names_data(value)):
        try:
            if is_data:
                reading = options.changed(data=list(group), overlong="error")
                parts.append(
                    prepare_prompts(reading, model, job.options.seed, job.options.timeout, longest).train
                )
            else:
                parts.append(maker.prompts(group, plain=job.objective.record_kind.windowed))
        except InputError as error:
            raise InputError(f"--sample-prompts: {error.problem}", error.advice) from None
    for prompts in parts:
        _check_cache(job, prompts)
    return parts


def plan_generation(job: Job) -> GenerationPlan:
    """Open what a job answers and the rewards that judge it, and refuse whatever would fail once ranks run."""
    options = job.options
    if not options.generates:
        return GenerationPlan()
    model = target_model(options, job.policy)
    parser = AnswerParser(options, model, job.stop_ids, template=job.data.chat_template)
    samples = None
    if options.sample_prompts and options.trains:
        samples = SamplePrompts(_sample_prompts(job, model), parser)
    if not (options.reward and options.data):  # `plan` may do without data
        return GenerationPlan(samples)
    held_out = _judged(job, model, parser, of_train=False)
    train = None if options.trains else _judged(job, model, parser, of_train=True)
    return GenerationPlan(samples, held_out, train)
