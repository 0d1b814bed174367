"""Do each rank's work of `generate`: draw the answers, reward them, and write the output. Only rank 0 uses files."""

import gc
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice

import torch.distributed as dist

from megatron_ext.engine.building import load_scorer
from megatron_ext.generation.answering.chosen_rows import ChosenRows
from megatron_ext.generation.answering.keeping import Tally
from megatron_ext.generation.answering.lines import answered_in, encoded, keeping_answers, line_of
from megatron_ext.generation.answering.output import Start
from megatron_ext.generation.answering.work import Work
from megatron_ext.generation.rewards.scoring import ANSWERS_PER_CALL, Rewards
from megatron_ext.generation.sampler import Sampler
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.together import on_rank_zero
from megatron_ext.util import progress
from megatron_ext.util.files import publish, sync, temporary_path

_CALLS_WITH_MODELS = 4  # a reward model fills its pipeline better with more answers at a time


@dataclass
class _Run:
    """A `_Run` holds how far one attempt has come. All ranks have the same counts."""

    work: Work
    groups: Groups
    rewards: Rewards | None
    drawn: int
    rewarded: int
    tokens_per_second: float | None = None

    def __post_init__(self) -> None:
        self.total = len(self.work.prompts)
        self._unrewarded = self.work.output.drawn(self.work.record).read(self.rewarded)

    @property
    def rows_for_rewards(self) -> int:
        """Return how many prompts' answers are rewarded at a time: whole calls of a function, on each replica."""
        calls = self.groups.layout.dp * (_CALLS_WITH_MODELS if self.work.has_reward_models else 1)
        return calls * max(1, ANSWERS_PER_CALL // self.work.sampling.answers)

    def _kept(self) -> str:
        return f"The answers to {self.drawn:,} of {self.total:,} prompts are kept; add --resume to go on"

    def _reward_next(self, rewards: Rewards) -> int:
        """Reward the oldest stored answers that have no reward, and return the number of their prompts."""
        work = self.work
        count = min(self.rows_for_rewards, self.drawn - self.rewarded)
        lines = on_rank_zero(lambda: list(islice(self._unrewarded, count)))
        answered = [answered_in(line, work.prompts, index) for index, line in enumerate(lines, self.rewarded)]
        try:
            scored = rewards.score(answered)
        except status.AgreedStop as error:
            raise type(error)(f"{error}\n{self._kept()}, with this or another --reward") from None
        for line, of_row in zip(lines, scored.rewards, strict=True):
            for answer, reward in zip(line["answers"], of_row, strict=True):
                answer.update(reward=reward.total, rewards=reward.values)
                if reward.extra:
                    answer["extra"] = reward.extra
        on_rank_zero(lambda: work.output.rewarded(work.record).append(lines))
        self.rewarded += count
        return count

    def draw(self) -> None:
        """Answer the remaining prompts. Reward functions keep up, so that one that fails does so early."""
        work = self.work
        job = work.job
        sampler = Sampler(
            load_scorer(job, job.policy, self.groups), work.sampling, job.options.seed, job.stop_ids
        )
        stored = work.output.drawn(work.record)
        functions = None if work.has_reward_models else self.rewards
        on_rank_zero(work.parser.load)
        tokens = 0
        began = time.perf_counter()
        with progress.track("Answering", self.total, done=self.drawn) as advance:
            for index, answers in sampler.sample(work.prompts, range(self.drawn, self.total)):
                if dist.get_rank() == 0:
                    answered = work.parser.answered(work.prompts, index, answers)
                    stored.append([line_of(answered, work.prompts[index].ids.tolist())])
                self.drawn += 1
                tokens += sum(len(answer.token_ids) for answer in answers)
                advance(1)
                while functions and self.drawn - self.rewarded >= self.rows_for_rewards:
                    paused = time.perf_counter()
                    self._reward_next(functions)
                    began += time.perf_counter() - paused
        if self.drawn < self.total:
            raise status.AgreedInterruption(f"stopped by a signal. {self._kept()}")
        self.tokens_per_second = tokens / (time.perf_counter() - began)

    def reward_the_rest(self, rewards: Rewards) -> None:
        with rewards.keeping_models(), progress.track("Rewarding", self.total, done=self.rewarded) as advance:
            while self.rewarded < self.total:
                if not self.groups.holds_everywhere(not status.current.stop_requested):
                    raise status.AgreedInterruption(f"stopped by a signal. {self._kept()}")
                advance(self._reward_next(rewards))

    def finish(self) -> None:
        """Write any chosen rows and the summary, and delete the files that only a resumed run needs."""
        output = self.work.output
        record = self.work.record
        lines = output.rewarded(record).read()
        tally = Tally()
        with keeping_answers(output.path):
            if record.keeps_all:
                for line in lines:
                    tally.add(line)
                sync(output.path)
            else:
                temporary = temporary_path(output.folder / "chosen", shared=True)
                with temporary.open("wb") as file:
                    file.writelines(map(encoded, ChosenRows(self.work).of(lines, tally)))
                publish(temporary, output.path)
            summary = tally.summary(self.work.keep, self.tokens_per_second)
            replace(record, summary=summary, output_bytes=output.path.stat().st_size).write(
                output.record_path
            )
            output.clear_work()


def answer_prompts(work: Work, start: Start, groups: Groups) -> None:
    """Do what an earlier attempt left undone. All ranks call this, and only rank 0's `start` counts."""
    start = on_rank_zero(lambda: start)
    if start.is_finished:
        return
    with Rewards(work.rewards, work.job, groups) if work.rewards else nullcontext() as rewards:
        run = _Run(work, groups, rewards, start.drawn, start.rewarded)
        if run.drawn < run.total:
            run.draw()
            gc.collect()  # the policy's modules refer to each other, and a reward model needs their room
            groups.hardware.release_cached_memory()
        if rewards:
            run.reward_the_rest(rewards)
    status.enter("writing the answers")
    on_rank_zero(run.finish)
