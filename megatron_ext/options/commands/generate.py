"""Define the options of `generate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from megatron_ext.options.base import OptionError, Texts, Unused
from megatron_ext.options.commands.shared import ModelOptions, borrowed
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.options.grounding import GroundingOptions
from megatron_ext.options.job import JobOptions
from megatron_ext.options.rewards import RewardOptions

Keep = Literal["all", "best", "pairs"]

_FINDING = ("dataset_info", "max_samples", "media_folder", "shard_layout", "skip_invalid", "workers")
_READING = ("columns", "ignore_keys", "alpaca_join", "model_name", "model_author")
PromptRows = borrowed("PromptRows", "Reading rows", JobOptions, (*_FINDING, *_READING))
RewardLayout = borrowed("RewardLayout", "Reward models", JobOptions, ("scoring_layout",))


class GenerateOptions(
    SamplingOptions,
    RewardOptions,
    RewardLayout,  # type: ignore[misc, valid-type]
    ModelOptions,
    PromptRows,  # type: ignore[misc, valid-type]
    GroundingOptions,
):
    """The options of `generate` name the prompts, the file for the answers, and which answers it gets."""

    title = "Prompts and answers"

    data: Texts
    """Any data that `train` reads, or rows that have only a prompt. A row's last answer is left out of its prompt."""
    output: Path
    """The JSONL file to write."""
    keep: Keep = "all"
    """all: every answer, with its tokens and log-probs. best: an SFT row of each prompt's best answer. pairs: a DPO
    row of its best and its worst."""
    min_reward: float | None = None
    """For --keep best or pairs: leave out a prompt whose best answer has a lower reward than this (default: none,
    but --keep best leaves out an answer that got 0, if all rewards are built in)."""
    overlong: Literal["error", "drop"] = "error"
    """What happens to a prompt that --max-length or the context has no room for: stop, or leave it out."""
    resume: bool = False
    """Continue an unfinished --output, or start if there is none."""
    overwrite: bool = False
    """Replace --output, once the model and the data have been checked."""

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if self.keep == "all":
            yield Unused("min_reward", because="without --keep best or --keep pairs")
        if not self.reward_models:
            yield Unused("scoring_layout", because="unless --reward names a model")

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.resume and self.overwrite:
            raise OptionError("--resume and --overwrite contradict each other", "keep one", "resume")
        if self.keep != "all" and not self.reward:
            raise OptionError(
                f"--keep {self.keep} ranks the answers by their rewards", "add --reward", "keep"
            )
        if self.keep == "pairs" and self.answers < 2:
            raise OptionError("--keep pairs needs two answers to a prompt", "add --answers 2 or more", "keep")
        if self.answers > 1 and (self.temperature == 0 or self.top_k == 1):
            greedy = "--temperature 0" if self.temperature == 0 else "--top-k 1"
            problem = f"--answers {self.answers} would all be the same with {greedy}"
            raise OptionError(problem, "change one of them", "answers")
        return self
