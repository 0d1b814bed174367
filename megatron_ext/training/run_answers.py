"""Have the model that trains write answers: to the validation data for its rewards, and to `--sample-prompts`."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch.distributed as dist

from megatron_ext.engine.engine import Scorer
from megatron_ext.generation.judging import AnswerFigures, Judge, JudgedRow
from megatron_ext.generation.preparing import SamplePrompts
from megatron_ext.generation.sampler import Sampler
from megatron_ext.job.job import Job
from megatron_ext.parallel import status
from megatron_ext.runs.samples import prompt_text, turn_text, update_samples
from megatron_ext.util import progress
from megatron_ext.util.files import JsonObject

_KEPT_ANSWERS = 16  # of a validation, evenly spaced


class JudgingFailed(status.AgreedStop):
    """This error reports a fault in a validation's answers or rewards. The steps so far are saved."""


def _kept_answer(row: JudgedRow) -> JsonObject:
    source = row.answered.row
    solution = source.columns.get("solution")
    if not solution and solution != 0 and source.reference:  # a bare tool call has no text
        solution = turn_text(source.reference)
    return {
        "place": source.place,
        "prompt": prompt_text(source.prompt),
        "solution": None if solution is None else str(solution),
        "answer": turn_text(row.answered.messages[0]),
        "reward": row.rewards[0].total,
    }


def judge_validation(judge: Judge, scorer: Scorer, step: int, folder: Path) -> AnswerFigures | None:
    """Answer and reward the validation data, and keep a few answers in `samples.json`. Return None after a signal."""
    samples = judge.judged.samples
    chosen = set(samples[np.linspace(0, len(samples) - 1, _KEPT_ANSWERS).round().astype(int)].tolist())
    kept: list[JsonObject] = []

    def keep(rows: list[JudgedRow]) -> None:
        kept.extend(_kept_answer(row) for row in rows if row.sample in chosen)

    try:
        figures = judge.figures(scorer, keep, step)
    except status.AgreedRefusal:
        raise
    except status.AgreedStop as error:
        raise JudgingFailed(str(error)) from None
    if figures and dist.get_rank() == 0:
        update_samples(folder, validation={"step": step, "answers": kept})
    return figures


@dataclass
class SampleAnswers:
    """`SampleAnswers` answers `--sample-prompts` with the starting weights, and again with the exported ones."""

    job: Job
    prompts: SamplePrompts
    scorer: Scorer
    before: list[tuple[str, str]] = field(default_factory=list)

    def _answers(self) -> list[tuple[str, str]] | None:
        """Return each prompt and its answer as text, or None after a signal."""
        options = self.job.options
        sampler = Sampler(self.scorer, options.sampling.changed(answers=1), options.seed, self.job.stop_ids)
        texts = []
        for prompts in self.prompts.parts:
            for index, answers in sampler.sample(prompts, range(len(prompts))):
                answered = self.prompts.parser.answered(prompts, index, answers)
                texts.append((prompt_text(answered.row.prompt), turn_text(answered.messages[0])))
            if sampler.interrupted:
                return None
        return texts

    def answer_before(self) -> None:
        """Answer with the starting weights. Call this before any update or checkpoint is applied."""
        progress.say("Answering the sample prompts with the starting model")
        self.before = self._answers() or []  # the run acts on any signal before its first step

    def answer_after(self, folder: Path) -> None:
        """Answer with the weights that were just exported, and write both answers to `samples.json`."""
        progress.say("Answering the sample prompts")
        try:
            after = self._answers()
        except status.AgreedStop as error:
            raise status.AgreedStop(f"{error}. The model is written") from None
        if after is None:
            raise status.AgreedInterruption(
                "stopped by a signal while answering the sample prompts; the model is written"
            )
        samples = [
            {"prompt": prompt, "before": first, "after": second}
            for (prompt, first), (_, second) in zip(self.before, after, strict=True)
        ]
        if dist.get_rank() == 0:
            update_samples(folder, samples=samples)
