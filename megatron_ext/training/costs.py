"""How much work a dataset gives each layer, estimated from a spread of its samples."""

import numpy as np

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.samples import Dataset, answers_of
from megatron_ext.models.cuts import layer_costs, passes, tower_costs
from megatron_ext.models.spec import ModelSpec
from megatron_ext.models.weights import Weight


def _spread(dataset: Dataset) -> Ints:
    return np.unique(np.linspace(0, len(dataset) - 1, 256).astype(np.int64))


def data_profile(dataset: Dataset) -> tuple[float, float]:
    """From a spread of samples: the share of tokens that is trained, and the keys that a query sees."""
    indices = _spread(dataset)
    answers = [answer for index in indices for answer in answers_of(dataset[int(index)])]
    lengths = np.array([len(answer.ids) for answer in answers], dtype=np.float64)
    trained = sum(int(answer.trained.sum()) for answer in answers)
    return trained / int(dataset.lengths(indices).sum()), float((lengths**2).sum() / lengths.sum() / 2)


def unit_costs(spec: ModelSpec, trained: list[Weight], dataset: Dataset) -> list[float]:
    """The work that each of `spec.units` does for a token of this data."""
    costs = layer_costs(spec, *data_profile(dataset))
    if not spec.towers:
        return costs
    indices = _spread(dataset)
    tokens = int(dataset.lengths(indices).sum())
    media = [item for index in indices for item in dataset[int(index)].media]
    costs = [cost / tokens for cost in tower_costs(spec, media)] + costs
    return [cost * count for cost, count in zip(costs, passes(spec, trained), strict=True)]
