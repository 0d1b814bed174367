"""Answer a set of prompts with a model's present weights, and measure the answers by their rewards."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.prompts.rows import Answered
from megatron_ext.engine.engine import Scorer
from megatron_ext.generation.preparing import JudgedPrompts
from megatron_ext.generation.rewards.scoring import AnswerReward, Rewards
from megatron_ext.generation.sampler import Sampler
from megatron_ext.job.job import Job
from megatron_ext.options.metrics import ONE_REWARD
from megatron_ext.parallel.groups import Groups
from megatron_ext.util import progress
from megatron_ext.util.files import JsonObject

_ROUND = 4096  # answers that are held at once; a reward model is loaded for each round


class JudgedRow(NamedTuple):
    sample: int  # its index in the dataset
    answered: Answered
    rewards: Sequence[AnswerReward]  # of each answer


@dataclass(frozen=True)
class AnswerFigures:
    """Answer figures hold each metric's value for each answer, as [samples, answers], with NaN where there is none."""

    values: dict[str, NDArray[np.float64]]
    logged: list[tuple[int, dict[str, float]]]  # each round's prompts, and what reward functions logged in it

    @classmethod
    def of(cls, rows: Sequence[JudgedRow], reward_names: Sequence[str], logged: dict[str, float]) -> Self:
        rewards = [row.rewards for row in rows]
        answers = [row.answered.answers for row in rows]
        tables: dict[str, object] = {"reward": [[reward.total for reward in own] for own in rewards]}
        for name in reward_names:
            tables[ONE_REWARD + name] = [[reward.values[name] for reward in own] for own in rewards]
        tables["generated_length"] = [[len(answer.token_ids) for answer in own] for own in answers]
        tables["cut_short"] = [[answer.finish == "length" for answer in own] for own in answers]
        return cls(
            {name: np.array(table, np.float64) for name, table in tables.items()}, [(len(rows), logged)]
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        values = {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values}
        return cls(values, [entry for part in parts for entry in part.logged])

    def placed(self, samples: Ints, count: int) -> Self:
        """Return the figures of a dataset of `count` samples, of which only these were answered."""
        values = {name: np.full((count, table.shape[1]), np.nan) for name, table in self.values.items()}
        for name, table in self.values.items():
            values[name][samples] = table
        return replace(self, values=values)

    def metrics(self, samples: Ints) -> dict[str, float]:
        """Return each metric's mean over these samples' answers. It is NaN if no answer has a value."""
        means = {}
        for name, table in self.values.items():
            known = table[samples][~np.isnan(table[samples])]
            means[name] = float(known.mean()) if len(known) else np.nan
        return means

    def logged_metrics(self) -> dict[str, float]:
        """Return the means of what reward functions gave `log_metric`, under names that cannot be taken for ours."""
        found = defaultdict(list)
        for prompts, logged in self.logged:
            for name, value in logged.items():
                found["logged_" + name.replace("/", "_")].append((value, prompts))
        means = {}
        for name, entries in found.items():
            values, weights = np.array(entries).T
            means[name] = float(np.average(values, weights=weights))
        return means


@dataclass(frozen=True)
class Judge:
    """A judge has a model answer prompts, and its rewards score the answers. All ranks call it together.

    The draws are keyed by the seed and the prompt alone, so two validations differ only in their weights.
    """

    job: Job
    judged: JudgedPrompts
    rewards: Rewards

    def figures(
        self, scorer: Scorer, observe: Callable[[list[JudgedRow]], None], step: int = 0
    ) -> AnswerFigures | None:
        """Return the figures of all the answers, or None after a signal. `observe` gets each round's rows."""
        options = self.job.options
        prompts = self.judged.prompts
        sampler = Sampler(scorer, options.sampling, options.seed, self.job.stop_ids)
        when: JsonObject = {}
        if options.trains:
            schedule = self.job.schedule
            when = {"step": step, "max_steps": schedule.steps, "epoch": schedule.epoch(step) if step else 0.0}
        size = max(1, _ROUND // options.answers)
        parts = []
        with progress.track("Answering", len(prompts)) as advance:
            for first in range(0, len(prompts), size):
                indices = range(first, min(first + size, len(prompts)))
                answered = []
                for index, answers in sampler.sample(prompts, indices):
                    answered.append(self.judged.parser.answered(prompts, index, answers))
                    advance(1)
                if sampler.interrupted:
                    return None
                scored = self.rewards.score(answered, **when)
                samples = self.judged.samples[indices].tolist()
                rows = [JudgedRow(*row) for row in zip(samples, answered, scored.rewards, strict=True)]
                observe(rows)
                parts.append(AnswerFigures.of(rows, options.reward_names, scored.metrics))
        return AnswerFigures.joined(parts).placed(self.judged.samples, self.judged.sample_count)


@contextmanager
def judging(job: Job, judged: JudgedPrompts | None, groups: Groups) -> Iterator[Judge | None]:
    """Yield the judge of these prompts, if there are any, and end its rewards' process afterwards."""
    if judged is None:
        yield None
        return
    with Rewards(judged.rewards, job, groups) as rewards:
        yield Judge(job, judged, rewards)
