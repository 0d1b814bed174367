"""Reward answers on the ranks. All ranks call together, and get the same rewards or the same error."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from statistics import fmean
from typing import Self

from megatron_ext.data.prompts.rows import Answered
from megatron_ext.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from megatron_ext.generation.rewards.built_in import BUILT_INS
from megatron_ext.generation.rewards.calling import Returned, TrainerState
from megatron_ext.generation.rewards.completions import keywords_of
from megatron_ext.generation.rewards.functions import Functions
from megatron_ext.generation.rewards.model_scoring import ModelScorer
from megatron_ext.generation.rewards.plan import RewardPlan
from megatron_ext.job.job import Job
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.together import together
from megatron_ext.util import progress
from megatron_ext.util.errors import RunError
from megatron_ext.util.files import JsonObject

ANSWERS_PER_CALL = 64


@dataclass(frozen=True)
class AnswerReward:
    """An answer's reward holds what all of `--reward` gave to one answer."""

    total: float | None  # the weighted sum; None if every value is
    values: dict[str, float | None]  # by the rewards' names
    extra: JsonObject  # the columns that functions gave to `log_extra`


@dataclass(frozen=True)
class Scored:
    rewards: list[list[AnswerReward]]  # for each row, and each of its answers
    metrics: dict[str, float]  # the mean of what functions gave to `log_metric`


def _batches(answered: Sequence[Answered]) -> Iterator[list[Answered]]:
    """Yield the rows of each call. They do not depend on the layout, since a function may compare its rows."""
    batch: list[Answered] = []
    count = 0
    for each in answered:
        if batch and count + len(each.answers) > ANSWERS_PER_CALL:
            yield batch
            batch = []
            count = 0
        batch.append(each)
        count += len(each.answers)
    if batch:
        yield batch


class Rewards:
    """`Rewards` scores answers, and owns the processes in which users' functions run until its block ends."""

    def __init__(self, plan: RewardPlan, job: Job, groups: Groups) -> None:
        self.plan = plan
        self._policy = job.policy
        self._groups = groups
        self._built_ins = {name: BUILT_INS[kind]() for name, kind in plan.built_ins.items()}
        self._functions = Functions(plan.functions, plan.seconds, job.options.timeout)
        self._models = ModelScorer(job, groups)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._functions.close()
        for reward in self._built_ins.values():
            reward.close()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._policy.folder, added=self._policy.additions.tokens)

    def keeping_models(self) -> AbstractContextManager[None]:
        """Keep a reward model loaded from one `score` to the next. The policy must not run within the block."""
        return self._models.keeping()

    def _call(self, batch: list[Answered], state: TrainerState) -> dict[str, Returned]:
        """Return what the built-in rewards and the functions give to one batch."""
        results = {name: Returned([]) for name in self._built_ins}
        for answered in batch:
            progress.tick()
            for name, reward in self._built_ins.items():
                try:
                    results[name].values += reward.score(answered)
                except RunError as error:
                    raise RunError(f"the reward {name} failed on {answered.row.place}: {error}") from None
        if self.plan.functions:
            keywords = partial(keywords_of, columns=self.plan.columns, tokenizer=self._tokenizer, state=state)
            results |= self._functions.score(batch, keywords)
        return results

    def _call_all(self, batches: list[list[Answered]], state: TrainerState) -> list[dict[str, Returned]]:
        """Deal the batches over the replicas, whose first ranks make the calls, and gather the results in order."""
        groups = self._groups
        replicas = groups.layout.dp
        is_caller = groups.tp_cp.rank() == 0 and groups.pp.rank() == 0
        own = range(groups.dp.rank(), len(batches), replicas) if is_caller else range(0)
        shares = together(lambda: {number: self._call(batches[number], state) for number in own})
        results = {number: result for share in shares for number, result in share.items()}
        return [results[number] for number in range(len(batches))]

    def score(
        self, answered: Sequence[Answered], *, step: int = 0, max_steps: int = 0, epoch: float = 0.0
    ) -> Scored:
        """Reward each answer of these rows, which all ranks must have alike. The keywords are for `trainer_state`."""
        status.enter("rewards")
        plan = self.plan
        columns: dict[str, list[float | None]] = {name: [] for name in plan.names}
        extras: list[JsonObject] = []
        logged: dict[str, list[float]] = {}
        batches = list(_batches(answered))
        results = self._call_all(batches, TrainerState(step, max_steps, epoch))
        for batch, result in zip(batches, results, strict=True):
            first = len(extras)
            extras += [{} for each in batch for _ in each.answers]
            for name, returned in result.items():
                columns[name] += returned.values
                for column, values in returned.extra.items():
                    for place, value in enumerate(values, first):
                        extras[place][column] = value
                for metric, numbers in returned.metrics.items():
                    logged.setdefault(metric, []).extend(numbers)

        if extras:
            with self._models.keeping():
                for name, model in plan.models.items():
                    columns[name] += self._models.score(model, answered, self._tokenizer)

        by_answer = ({name: columns[name][place] for name in plan.names} for place in range(len(extras)))
        rewards = (
            AnswerReward(plan.total(each), each, extra) for each, extra in zip(by_answer, extras, strict=True)
        )
        return Scored(
            [list(islice(rewards, len(each.answers))) for each in answered],
            {metric: fmean(numbers) for metric, numbers in logged.items()},
        )
