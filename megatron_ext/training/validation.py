"""Score a whole dataset, and summarise it as the objective does a step: in all, and for each data entry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.samples import Dataset
from megatron_ext.engine.engine import Scorer
from megatron_ext.generation.judging import AnswerFigures
from megatron_ext.objectives.base import GlobalBatch, Objective
from megatron_ext.objectives.inputs import Provider
from megatron_ext.options.optimization import BatchOptions
from megatron_ext.scores.sources import in_order


@dataclass(frozen=True)
class DatasetScores:
    """Dataset scores hold what the model gave each sample, and what the objective needs to summarise them."""

    answer_scores: Tensor  # [samples, answers]: log-probs
    hits: Tensor
    batch: GlobalBatch
    generated: AnswerFigures | None = None  # with --reward, of the answers to the samples' prompts

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        generated = [part.generated for part in parts if part.generated]
        return cls(
            torch.cat([part.answer_scores for part in parts]),
            torch.cat([part.hits for part in parts]),
            GlobalBatch.joined([part.batch for part in parts]),
            AnswerFigures.joined(generated) if generated else None,
        )

    def metrics(self, objective: Objective, samples: Ints) -> dict[str, float]:
        """Return the objective's metrics over the samples at these indices, treated as one batch."""
        metrics = objective.metrics(self.answer_scores[samples], self.batch.part(samples), self.hits[samples])
        if self.generated:
            metrics |= self.generated.metrics(samples)
        return metrics


def score_dataset(
    scorer: Scorer,
    objective: Objective,
    dataset: Dataset,
    providers: Sequence[Provider],
    options: BatchOptions,
    advance: Callable[[int], None] = lambda _: None,
) -> DatasetScores | None:
    """Return the scores of all of a dataset's samples in order, or None if a signal cuts the work short."""
    parts = []
    for batch in scorer.batches(dataset, in_order(options, dataset), providers):
        outcome = scorer.score(batch, "evaluation", objective.score)
        if outcome.stop_requested:
            return None
        parts.append(DatasetScores(outcome.answer_scores, outcome.hits, batch.global_batch))
        advance(len(batch.indices))
    return DatasetScores.joined(parts)


def summarise(
    objective: Objective, scores: DatasetScores, entries: Sequence[tuple[str, int]]
) -> dict[str, float]:
    """Return a dataset's metrics, with `METRIC/NAME` keys for each data entry if it has several.

    `entries` gives the name and the number of samples of each consecutive part of the dataset.
    """
    metrics = scores.metrics(objective, np.arange(len(scores.answer_scores)))
    if scores.generated:
        metrics |= scores.generated.logged_metrics()
    names = list(dict.fromkeys(name for name, _ in entries))
    if len(names) <= 1:
        return metrics
    owners = np.repeat([names.index(name) for name, _ in entries], [size for _, size in entries])
    for number, name in enumerate(names):
        of_entry = scores.metrics(objective, np.flatnonzero(owners == number))
        metrics |= {f"{metric}/{name}": value for metric, value in of_entry.items()}
    return metrics


def as_validation(metrics: dict[str, float]) -> dict[str, float]:
    return {f"eval_{name}": value for name, value in metrics.items()}
