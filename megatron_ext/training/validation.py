"""Scores a whole dataset, and sums it up as the objective does a step: in all, and for each data entry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.samples import Dataset
from megatron_ext.objectives.base import GlobalBatch, Objective
from megatron_ext.training.engine import Scorer
from megatron_ext.training.reference import Table, in_order


@dataclass(frozen=True)
class Scores:
    """Each array is [samples, answers]."""

    sums: Tensor  # log-probs
    hits: Tensor
    lengths: Ints
    reference: Table | None

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        tables = [part.reference for part in parts if part.reference is not None]
        return cls(
            torch.cat([part.sums for part in parts]),
            torch.cat([part.hits for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate(tables) if tables else None,
        )

    def metrics(self, objective: Objective, samples: Ints) -> dict[str, float]:
        """With these samples as one batch."""
        batch = GlobalBatch(
            self.lengths[samples], None if self.reference is None else self.reference[samples]
        )
        return objective.metrics(self.sums[samples], batch, self.hits[samples])


def score_dataset(
    scorer: Scorer, dataset: Dataset, reference: Table | None, advance: Callable[[int], None] = lambda _: None
) -> Scores | None:
    """None if a signal cuts it short."""
    parts = []
    for batch in scorer.batch.each(dataset, in_order(scorer.job, dataset)):
        outcome = scorer.score(batch, "evaluation")
        if outcome.stop_requested:
            return None
        own = None if reference is None else reference[batch.indices]
        parts.append(Scores(outcome.sums, outcome.hits, batch.answer_lengths, own))
        advance(len(batch.indices))
    return Scores.joined(parts)


def summarise(objective: Objective, scores: Scores, entries: Sequence[tuple[str, int]]) -> dict[str, float]:
    """`entries` are the names and sizes of the samples' runs. With several, each adds `METRIC/NAME` keys."""
    metrics = scores.metrics(objective, np.arange(len(scores.sums)))
    names = list(dict.fromkeys(name for name, _ in entries))
    owners = np.repeat([names.index(name) for name, _ in entries], [size for _, size in entries])
    for number, name in enumerate(names if len(names) > 1 else ()):
        own = scores.metrics(objective, np.flatnonzero(owners == number))
        metrics |= {f"{metric}/{name}": value for metric, value in own.items()}
    return metrics


def as_validation(metrics: dict[str, float]) -> dict[str, float]:
    return {f"eval_{name}": value for name, value in metrics.items()}
