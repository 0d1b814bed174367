"""Train a reward model: it gives each whole conversation a number, which should be higher for the chosen one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid

from megatron_ext.data.loading import TrainingData
from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.read.entries import find_entries
from megatron_ext.data.records.kinds import CONVERSATION, LABELLED, PAIR, REWARD_PAIR, RecordKind
from megatron_ext.data.records.reading import detect_kind, read_batches, records_in
from megatron_ext.data.report import Report
from megatron_ext.data.samples import Dataset, Pair, Sample
from megatron_ext.data.shards.storage import Shards, is_ours
from megatron_ext.families import read_model
from megatron_ext.hub.models import model_folder
from megatron_ext.objectives.base import (
    AnswerObjective,
    AnyDataOptions,
    GlobalBatch,
    Objective,
    pair_rewards,
    reward_metrics,
)
from megatron_ext.objectives.inputs import Arrays
from megatron_ext.options.job import JobOptions
from megatron_ext.options.loss import LossOptions
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError

_WHOLE = "a reward is read at the end of a whole conversation"


def with_stand_in(side: Sample) -> Sample:
    """Append a stand-in target to a conversation, so that the head gets the hidden state of its last token."""
    return Sample(np.r_[side.ids, 0], np.arange(len(side.ids) + 1) == len(side.ids), side.media)


@dataclass(frozen=True)
class _LastTokens:
    """`_LastTokens` wraps a dataset for a reward model: each conversation is scored only at its last token."""

    source: Dataset

    @property
    def fingerprint(self) -> str:
        return digest(["last tokens", self.source.fingerprint])

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Sample | Pair:
        sample = self.source[index]
        if isinstance(sample, Pair):
            return Pair(with_stand_in(sample.chosen), with_stand_in(sample.rejected), sample.prompt_length)
        return with_stand_in(sample)

    def lengths(self, indices: Ints) -> Ints:
        return self.source.lengths(indices)

    def locate(self, index: int) -> str:
        return self.source.locate(index)


def _kind_of_data(options: JobOptions) -> RecordKind:
    """Return the kind of the first data entry's records. Rows that can be read as pairs are pairs."""
    (entry,) = find_entries(options.data[:1], options)
    if entry.is_shards:
        return Shards(entry.paths[0]).kind if is_ours(entry.paths[0]) else PAIR
    reader = PAIR.reader(options)
    for batch in islice(read_batches([entry], reader), 1):
        if any(records_in(batch, reader, Report())):
            return PAIR
    return detect_kind(entry, options)


class Reward(AnswerObjective):
    """The reward objective is the Bradley-Terry loss, averaged over the step's pairs. A score is a reward."""

    record_kind = REWARD_PAIR
    is_classifier = True
    ranking_metrics = ("loss", "accuracy", "margin")
    fixed_on_resume = ("reward_margin", "center_rewards")

    def check_run(self, options: JobOptions) -> None:
        # ms-swift's `--loss_scale last_round` only says what a reward model does anyway.
        if options.train_turns != "last_round" or options.is_lenient("train_turns"):
            options.refuse_changed("train_turns", because="with --task reward")
        options.refuse_changed("train_header", "balance_loss", because="with --task reward")
        options.refuse("reward", "sample_prompts", because="with --task reward, whose model writes no text")
        if "decoder" in options.components("frozen") and not options.uses_lora:
            raise InputError(
                "--decoder frozen would freeze the reward's head too; use --decoder full or lora"
            )
        if "lm_head" in (options.lora_also_train or ()):
            raise InputError(
                "a reward model has no lm_head, and its score always trains; remove it from --lora-also-train"
            )
        if options.given("overlong") and options.overlong == "cut" and not options.is_lenient("overlong"):
            raise InputError(f"--overlong cut cannot apply, since {_WHOLE}; use drop or error")
        if options.trains or options.adapter:
            return
        if not read_model(model_folder(options.model, weights=False)).decoder.is_classifier:
            raise InputError(
                f"{options.model} is a language model, so it has no head that gives rewards; give a reward model, "
                "such as the model/ folder of `train --task reward`"
            )

    def for_data(self, options: JobOptions) -> Objective:
        kind = PAIR if options.trains else _kind_of_data(options)
        if kind not in (CONVERSATION, LABELLED):
            return self
        options.refuse_changed(
            "reward_margin", "center_rewards", because="on rows with one answer, which have no loss"
        )
        return Ranking(options, kind)

    def data_options(self, options: AnyDataOptions) -> AnyDataOptions:
        """Read pairs uncut, and without branches for earlier turns, since only the last token is scored."""
        overlong = "drop" if options.overlong == "cut" else options.overlong
        return options.changed(overlong=overlong, train_turns="last")

    def view(self, data: TrainingData) -> TrainingData:
        cut = data.summary["cut"] + data.summary.get("held_out_cut", 0)
        if cut:
            raise InputError(
                f"{cut:,} {self.record_kind.unit} were cut when their shards were made, and {_WHOLE}; run "
                "preprocess again without --max-length"
            )
        held_out = _LastTokens(data.held_out) if data.held_out else None
        return replace(data, train=_LastTokens(data.train), held_out=held_out)

    def plain_scores(self, logits: Tensor, ids: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
        return logits[:, 0]

    def answer_losses(self, answer_scores: Tensor, constants: Tensor, batch: GlobalBatch) -> Tensor:
        chosen, rejected = answer_scores.unbind(1)
        losses = -logsigmoid(chosen - rejected - self.options.reward_margin)
        return (losses + self.options.center_rewards * (chosen + rejected) ** 2) / len(batch.lengths)

    def metrics(
        self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor | None = None
    ) -> dict[str, float]:
        return super().metrics(answer_scores, batch) | reward_metrics(answer_scores.numpy())

    def sample_metrics(self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor) -> Arrays:
        figures = super().sample_metrics(answer_scores, batch, hits)
        return {"loss": figures["loss"]} | pair_rewards(answer_scores.numpy())


class Ranking(Reward):
    """Ranking has a reward model score rows with one answer each. It has no loss, so only `evaluate` uses it."""

    def __init__(self, options: LossOptions, kind: RecordKind) -> None:
        super().__init__(options)
        self.record_kind = replace(kind, asked_by="reward")

    def metrics(
        self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor | None = None
    ) -> dict[str, float]:
        return {"reward": answer_scores.mean().item()}

    def sample_metrics(self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor) -> Arrays:
        return {"reward": answer_scores[:, 0].numpy()}
