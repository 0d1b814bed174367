"""Train with KTO: each answer is labelled good or bad, and its log-ratio is compared with the step's baseline.

The baseline is the mean log-ratio of mismatched rows, which have one sample's prompt and another's answer.
"""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ext.data.batch.sampling import partner_order
from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.records.kinds import LABELLED
from megatron_ext.data.samples import Dataset, Sample, answers_of, conversations_of
from megatron_ext.objectives.base import AnswerObjective, GlobalBatch, is_exact
from megatron_ext.objectives.inputs import (
    Arrays,
    LogProbs,
    Provider,
    SampleOrder,
    Samples,
    ScoreSource,
    SideRows,
    reference_providers,
)
from megatron_ext.options.loss import LossOptions
from megatron_ext.util import progress
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError

_LOSSES = ("sigmoid", "apo_zero")  # the second has no baseline
_DESIRABLE = "desirable"
_MISMATCHED = "mismatched_log_ratios"
_TRIES = 16  # to find another prompt at random; in some data, all rows have the same


def _split(source: Dataset, index: int) -> tuple[Sample, int, int]:
    """Return a sample's conversation, and where its answer starts and ends."""
    conversation = next(each for each in conversations_of(source[index]) if each.trained.any())
    first, last = np.flatnonzero(conversation.trained)[[0, -1]].tolist()
    # Media stay with the prompt, so an answer ends before any that a tool returned.
    stop = min([last + 1, *(item.start for item in conversation.media if item.start > first)])
    return conversation, first, stop


class _Partners:
    """`_Partners` chooses the sample whose answer each prompt gets for KTO's baseline."""

    def __init__(self, source: Dataset, seed: int) -> None:
        self.source = source
        self.seed = seed
        self._prompts: dict[int, bytes] = {}

    def _prompt(self, index: int) -> bytes:
        if index not in self._prompts:
            progress.tick()
            conversation, edge, _ = _split(self.source, index)
            self._prompts[index] = sha256(conversation.ids[:edge].tobytes()).digest()[:8]
        return self._prompts[index]

    @cached_property
    def _ring(self) -> tuple[Ints, Ints]:
        """Return a random order of all samples, and each sample's place in that order."""
        order = partner_order(len(self.source), self.seed)
        return order, np.argsort(order)

    def _at_random(self, index: int) -> int:
        order, places = self._ring
        others = order[places[index] - np.arange(1, min(len(order), _TRIES + 1))].tolist()
        return next((other for other in others if self._prompt(other) != self._prompt(index)), others[0])

    def in_shuffled(self, batch: Ints) -> Ints:
        """Choose whose answer each prompt of a shuffled batch gets: the previous sample's, which is a random one."""
        return np.roll(batch, 1) if len(batch) > 1 else np.array([self._at_random(int(batch[0]))])

    def in_file_order(self, batch: Ints) -> Ints:
        """Choose whose answer each prompt of an unshuffled batch gets: that of a sample with another prompt."""
        numbers: dict[bytes, int] = {}
        groups = np.array([numbers.setdefault(self._prompt(index), len(numbers)) for index in batch.tolist()])
        # With each prompt's rows together, turning by the most that one has takes every row out of its group.
        grouped = np.argsort(groups, kind="stable")
        places = np.empty_like(grouped)
        places[grouped] = np.roll(grouped, np.bincount(groups).max())
        partners = batch[places]
        for place in np.flatnonzero(groups[places] == groups).tolist():  # one prompt has over half the rows
            partners[place] = self._at_random(int(batch[place]))
        return partners


@dataclass(frozen=True)
class _Mismatches:
    """`_Mismatches` is a dataset of each sample's prompt with another's answer, the same in every epoch."""

    source: Dataset
    max_length: int | None
    codes: Ints  # ascending: prompt * len(source) + answer

    @classmethod
    def of(cls, source: Dataset, max_length: int | None, order: SampleOrder) -> "_Mismatches":
        """Pair each sample's prompt with the answer of another in its batch. A dataset of one sample gives no pairs."""
        if len(source) == 1:
            return cls(source, max_length, np.zeros(0, np.int64))
        partners = _Partners(source, order.seed)
        choose = partners.in_shuffled if order.shuffled else partners.in_file_order
        codes = [batch * len(source) + choose(batch) for batch in order.batches]
        return cls(source, max_length, np.sort(np.concatenate(codes)))

    def rows_for(self, indices: Ints) -> Ints:
        """Return the indices of the rows that join these samples' prompts to other answers, if there are any rows."""
        return self.codes.searchsorted(indices * len(self.source)) if len(self.codes) else self.codes

    @cached_property
    def fingerprint(self) -> str:
        return digest(
            ["mismatches", self.source.fingerprint, self.max_length, sha256(self.codes.data).hexdigest()]
        )

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int) -> Sample:
        asking, answering = divmod(int(self.codes[index]), len(self.source))
        prompt, edge, _ = _split(self.source, asking)
        answer, start, stop = _split(self.source, answering)
        ids = np.r_[prompt.ids[:edge], answer.ids[start:stop]]
        trained = np.r_[prompt.trained[:edge], answer.trained[start:stop]]
        media = tuple(item for item in prompt.media if item.start < edge)
        return Sample(ids[: self.max_length], trained[: self.max_length], media)

    def lengths(self, indices: Ints) -> Ints:
        return np.array([len(self[index].ids) for index in indices], dtype=np.int64)

    def locate(self, index: int) -> str:
        asking, answering = divmod(int(self.codes[index]), len(self.source))
        return f"{self.source.locate(asking)} with the answer of {self.source.locate(answering)}"


class _Labels(Provider):
    def sample_arrays(self, indices: Ints, samples: Samples) -> Arrays:
        return {_DESIRABLE: np.array([answers_of(sample)[0].label for sample in samples])}


@dataclass(frozen=True)
class _MismatchedLogRatios(Provider):
    """This provider has the policy score prompts with others' answers first, as KTO's gradients need that baseline."""

    rows: _Mismatches
    reference: LogProbs

    def sample_arrays(self, indices: Ints, samples: Samples) -> Arrays:
        return {_MISMATCHED: np.zeros(len(indices))}  # these stay if a dataset of one sample has no side rows

    def side_rows(self, indices: Ints) -> SideRows | None:
        if not len(self.rows):
            return None
        return SideRows("scoring mismatched rows", self.rows, self.rows.rows_for(indices))

    def side_arrays(self, rows: SideRows, log_probs: LogProbs) -> Arrays:
        return {_MISMATCHED: (log_probs - self.reference[rows.indices])[:, 0]}


def _baseline(batch: GlobalBatch) -> float:
    """Estimate the policy's KL from the reference model. The estimate has no gradient."""
    if _MISMATCHED not in batch.arrays:
        return 0.0
    return float(np.maximum(0.0, batch.arrays[_MISMATCHED].mean()))


class KahnemanTversky(AnswerObjective):
    """KTO's loss is a mean over rows of weight x sigmoid(beta x how far the log-ratio is on the wrong side)."""

    record_kind = LABELLED
    default_lr = 1e-6
    inherits_dropout = False
    needs_reference = True
    reference_metrics = ("loss", "chosen_reward", "rejected_reward", "implicit_reward", "margin", "kl")
    ranking_metrics = ("loss", "exact", "margin", "chosen_log_prob")
    fixed_on_resume = ("desirable_weight", "undesirable_weight")
    head_buffers = 1

    def __init__(self, options: LossOptions) -> None:
        super().__init__(options)
        if options.loss not in _LOSSES:
            raise InputError(
                f"--loss {options.loss} is for other tasks; with --task kto, use {' or '.join(_LOSSES)}"
            )
        self.has_baseline = options.loss == "sigmoid"
        self.side_passes = int(self.has_baseline)

    def check_trainable(self, dataset: Dataset, batch_size: int) -> None:
        if self.has_baseline and batch_size == 1:
            raise InputError(
                "KTO's baseline gives each prompt another row's answer, so a batch of 1 has none; raise "
                "--global-batch-size, or use --loss apo_zero"
            )
        first = answers_of(dataset[0])[0].label
        shuffled = np.random.default_rng(0).permutation(len(dataset))  # files may be sorted by label
        for index in shuffled.tolist():
            if answers_of(dataset[index])[0].label != first:
                return
            progress.tick()
        advice = "add rows labelled false, or use --task sft" if first else "add rows labelled true"
        raise InputError(
            f"all {len(dataset):,} training rows are labelled {str(first).lower()}, and KTO learns from "
            f"both good and bad answers; {advice}"
        )

    def providers(self, source: ScoreSource) -> list[Provider]:
        providers = [_Labels(), *reference_providers(source)]
        if self.has_baseline and source.with_reference:
            rows = _Mismatches.of(source.dataset, source.max_length, source.sample_order())
            providers.append(_MismatchedLogRatios(rows, source.reference_log_probs(rows, rows.rows_for)))
        return providers

    def constants(self, slots: Ints, batch: GlobalBatch) -> NDArray[np.float64]:
        """Return each sample's KTO constants: reference log-prob plus baseline, signed beta, and weight / samples."""
        is_good = batch.arrays[_DESIRABLE][slots]
        weights = np.where(is_good, self.options.desirable_weight, self.options.undesirable_weight)
        middle = batch.reference[slots, 0] + _baseline(batch)
        return np.stack([middle, np.where(is_good, -self.beta, self.beta), weights / len(batch.lengths)], 1)

    def answer_losses(self, answer_scores: Tensor, constants: Tensor, batch: GlobalBatch) -> Tensor:
        middle, signed_beta, weight = constants.unbind(1)
        return weight * torch.sigmoid(signed_beta * (answer_scores[:, 0] - middle))

    def _rewards(self, answer_scores: Tensor, batch: GlobalBatch) -> NDArray[np.float64]:
        return self.beta * (answer_scores[:, 0].numpy() - batch.reference[:, 0])

    def metrics(
        self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor | None = None
    ) -> dict[str, float]:
        """Return KTO's figures, with desirable rows as chosen and the others as rejected. A step may lack either."""
        metrics = super().metrics(answer_scores, batch) | {"kl": _baseline(batch)}
        log_probs = answer_scores[:, 0].numpy()
        rewards = self._rewards(answer_scores, batch)
        is_good = batch.arrays[_DESIRABLE]
        for side, rows in (("chosen", is_good), ("rejected", ~is_good)):
            if rows.any():
                metrics[f"{side}_reward"] = float(rewards[rows].mean())
                metrics[f"{side}_log_prob"] = float(log_probs[rows].mean())
                metrics[f"{side}_length"] = float(batch.lengths[rows].mean())
        if is_good.any() and not is_good.all():
            metrics["margin"] = metrics["chosen_reward"] - metrics["rejected_reward"]
        if hits is not None and is_good.any():
            metrics["exact"] = float(is_exact(hits, batch)[is_good].mean())
        return metrics

    def sample_metrics(self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor) -> Arrays:
        return super().sample_metrics(answer_scores, batch, hits) | {
            "label": batch.arrays[_DESIRABLE],
            "log_prob": answer_scores[:, 0].numpy(),
            "implicit_reward": self._rewards(answer_scores, batch),
        }

    def resolved_options(self) -> dict[str, float | str]:
        return {"beta": self.beta}
