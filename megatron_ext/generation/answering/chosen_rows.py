"""Turn rewarded answers into the SFT rows of `--keep best`, or the DPO pairs of `--keep pairs`."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

from megatron_ext.data.prompts.training_rows import pair_row, sft_row
from megatron_ext.data.records.kinds import CONVERSATION, PAIR
from megatron_ext.data.report import InvalidRow, UselessRow
from megatron_ext.data.shards.building import ShardBuilder
from megatron_ext.generation.answering.keeping import Tally, choose
from megatron_ext.generation.answering.lines import answered_in
from megatron_ext.generation.answering.work import Work
from megatron_ext.util import progress
from megatron_ext.util.files import JsonObject

# These describe the rows that were read, and not those that are written.
_ABOUT_THE_INPUT = ("columns", "ignore_keys", "media_folder", "model_name", "model_author")


class ChosenRows:
    """`ChosenRows` writes only rows that `train` reads, since one answer that it refuses would stop a whole run."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.is_pairs = work.keep == "pairs"
        rewards = work.rewards
        are_built_in = rewards is not None and not (rewards.functions or rewards.models)
        self.zero_is_wrong = are_built_in and work.min_reward is None and not self.is_pairs
        kind = PAIR if self.is_pairs else CONVERSATION
        options = work.job.options.without(*_ABOUT_THE_INPUT)
        self._reader = kind.reader(options)
        self._encoder = ShardBuilder(options, kind, work.parser.model).encoder

    def _fault(self, row: JsonObject) -> str | None:
        try:
            self._encoder.document(self._reader.record(deepcopy(row), Path()), Path(), lambda _: None)
        except (InvalidRow, UselessRow) as problem:
            return str(problem)
        return None

    def of(self, lines: Iterator[JsonObject], tally: Tally) -> Iterator[JsonObject]:
        """Yield the row of each line that gives one, and count all the lines."""
        for index, line in enumerate(lines):
            tally.add(line)
            choice = choose(
                line["answers"], self.work.min_reward, is_pair=self.is_pairs, zero_is_wrong=self.zero_is_wrong
            )
            if choice.left_out:
                tally.left_out[choice.left_out] += 1
                continue
            answered = answered_in(line, self.work.prompts, index)
            if choice.worst is None:
                row = sft_row(answered, choice.best)
            else:
                row = pair_row(answered, choice.best, choice.worst)
            fault = self._fault(row)
            if fault is None:
                yield row
                continue
            if "untrainable" not in tally.left_out:
                progress.warn(
                    f"the answers to {answered.row.place} are left out, as `train` would refuse them: {fault}"
                )
            tally.left_out["untrainable"] += 1
