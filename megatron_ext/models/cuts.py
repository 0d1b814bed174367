"""Where the pipeline cuts the model."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from megatron_ext.errors import InputError
from megatron_ext.models.spec import ModelSpec


def balance(costs: Sequence[float], stages: int) -> list[int]:
    """Bounds of `stages` non-empty runs with the least sum of squared costs, so the slowest is kept low."""
    total = np.r_[0.0, np.cumsum(costs)]
    run = (total[None, :] - total[:, None]) ** 2  # [start, stop]
    run[np.tril_indices(len(total))] = np.inf
    best, choices = run[0], []
    for _ in range(stages - 1):
        candidates = best[:, None] + run
        best = candidates.min(0)
        choices.append(candidates.argmin(0))
    bounds = [len(costs)]
    for choice in reversed(choices):
        bounds.append(int(choice[bounds[-1]]))
    return [0, *reversed(bounds)]


def layer_costs(spec: ModelSpec, trained_share: float, context: float) -> list[float]:
    """Multiply-adds per token. The last layer carries the head, and both run only at trained positions."""
    d = spec.decoder
    costs = [d.layer_matmul_size + 2.0 * d.heads * d.head_width * context] * d.layers
    costs[-1] += d.hidden * (trained_share * d.vocabulary - (1 - trained_share) * 3 * d.mlp_width)
    return costs


def stage_layers(costs: Sequence[float], stages: int, cuts: Sequence[str] | None = None) -> tuple[range, ...]:
    """Each stage's layers. `cuts` names the first layer of every stage but the first."""
    layers = len(costs)
    if stages > layers:
        raise InputError(
            f"--pp times --virtual-stages is {stages}, but the model has only {layers} layers; lower one of them"
        )
    if not cuts:
        return tuple(range(*pair) for pair in pairwise(balance(costs, stages)))
    numbers = [cut.removeprefix("decoder.") for cut in cuts]
    bounds = [0, *(int(number) if number.isdecimal() else -1 for number in numbers), layers]
    if len(cuts) != stages - 1 or any(start >= stop for start, stop in pairwise(bounds)):
        example = " ".join(map(str, balance(costs, stages)[1:-1]))
        raise InputError(
            f"--pipeline-cuts {' '.join(cuts)}: {stages} stages need {stages - 1} rising layer numbers "
            f"from 1 to {layers - 1}, such as {example}"
        )
    return tuple(range(*pair) for pair in pairwise(bounds))
