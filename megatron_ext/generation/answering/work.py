"""Describe all that the ranks of `generate` need, as the launcher has checked it."""

from dataclasses import dataclass

from megatron_ext.data.prompts.answers import AnswerParser
from megatron_ext.data.prompts.rows import Prompts
from megatron_ext.generation.answering.output import AnswersOutput
from megatron_ext.generation.answering.record import Record
from megatron_ext.generation.rewards.plan import RewardPlan
from megatron_ext.job.job import Job
from megatron_ext.options.commands.generate import Keep
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.util.files import JsonObject


@dataclass(frozen=True)
class Work:
    """The work is one `generate`: its model, prompts and rewards, and where its answers go."""

    job: Job
    prompts: Prompts
    parser: AnswerParser
    sampling: SamplingOptions
    rewards: RewardPlan | None
    keep: Keep
    min_reward: float | None
    output: AnswersOutput
    record: Record

    @property
    def has_reward_models(self) -> bool:
        return self.rewards is not None and self.rewards.has_models

    def identity(self) -> JsonObject:
        """Return what all ranks must have in common, besides the job's own identity."""
        return self.sampling.model_dump() | self.record.keeping
