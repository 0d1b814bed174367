"""Where the pipeline cuts the model."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from megatron_ext.data.media.modalities import Media
from megatron_ext.models.spec import ModelSpec, Unit
from megatron_ext.models.weights import Weight
from megatron_ext.util.errors import InputError


def balance(costs: Sequence[float], stages: int) -> list[int]:
    """Bounds of `stages` non-empty runs with the least sum of squared costs, so the slowest is kept low."""
    total = np.r_[0.0, np.cumsum(costs)]
    run = (total[None, :] - total[:, None]) ** 2  # [start, stop]
    run[np.tril_indices(len(total))] = np.inf
    best = run[0]
    choices = []
    for _ in range(stages - 1):
        candidates = best[:, None] + run
        best = candidates.min(0)
        choices.append(candidates.argmin(0))
    bounds = [len(costs)]
    for choice in reversed(choices):
        bounds.append(int(choice[bounds[-1]]))
    return [0, *reversed(bounds)]


def layer_costs(spec: ModelSpec, trained_share: float, context: float) -> list[float]:
    """The decoder's multiply-adds per token. Its last layer carries the head; both run only where trained."""
    d = spec.decoder
    costs = [d.layer_matmul_size + 2.0 * d.heads * d.head_dim * context] * d.layers
    costs[-1] += d.hidden * (trained_share * d.vocab_size - (1 - trained_share) * 3 * d.intermediate_size)
    return costs


def tower_costs(spec: ModelSpec, media: Sequence[Media]) -> list[float]:
    """The multiply-adds of one pass of `media` through each tower block, in the order of `spec.units`."""
    costs = []
    for tower in spec.towers:
        sizes = [
            (item.rows(tower.name), max(1, item.grid[0]) if tower.name == "vision" else 1) for item in media
        ]
        window = tower.window if tower.name == "audio" else (tower.window * tower.merge) ** 2
        for layer in range(tower.layers):
            reach = window if window and layer not in tower.global_layers else np.inf
            costs.append(
                sum(
                    n * (tower.layer_matmul_size + 2.0 * tower.hidden * min(reach, n / cuts))
                    for n, cuts in sizes
                )
            )
    return costs


def passes(spec: ModelSpec, trained: Sequence[Weight]) -> list[int]:
    """Each unit's work in forward passes: 1 if no gradient reaches it, 3 if it trains in full, otherwise 2."""
    own = {
        weight.name for weight in spec.weights if weight.role == "linear" and weight.component != "projector"
    }
    full = {spec.unit_of(weight) for weight in trained if weight.name in own}
    reached = {"decoder", *(w.name.partition(".")[0] for w in trained if w.component == "tower")}
    return [
        3 if index in full else 2 if unit.stack in reached else 1 for index, unit in enumerate(spec.units)
    ]


def stage_weights(spec: ModelSpec, weights: Sequence[Weight], units: range) -> list[Weight]:
    """Those of `weights` that a stage holds. A tied embedding is on the last stage as well as the first."""
    borrows = spec.decoder.tied and units.stop == len(spec.units)
    return [w for w in weights if spec.unit_of(w) in units or (borrows and w.role == "vocabulary")]


def stage_layers(
    costs: Sequence[float],
    stages: int,
    cuts: Sequence[str] | None = None,
    units: Sequence[Unit] | None = None,
) -> tuple[range, ...]:
    """Each stage's range of `units` (default: decoder layers). `cuts` names every stage's first but the first's."""
    units = units or [Unit("decoder", layer) for layer in range(len(costs))]
    if stages > len(units):
        raise InputError(
            f"--pp times --virtual-stages is {stages}, but the model has only {len(units)} layers; lower one of them"
        )
    if not cuts:
        return tuple(range(*pair) for pair in pairwise(balance(costs, stages)))
    names = [
        str(unit).removeprefix("decoder.") if units[0].stack == "decoder" else str(unit) for unit in units
    ]
    places = {str(unit): index for index, unit in enumerate(units)}
    bounds = [0, *(places.get(cut, places.get(f"decoder.{cut}", -1)) for cut in cuts), len(units)]
    if len(cuts) != stages - 1 or any(start >= stop for start, stop in pairwise(bounds)):
        example = " ".join(names[bound] for bound in balance(costs, stages)[1:-1])
        last = {unit.stack: name for unit, name in zip(units, names, strict=True)}
        first = {unit.stack: name for unit, name in reversed(list(zip(units, names, strict=True))[1:])}
        choices = ", then ".join(f"{first[stack]} to {last[stack]}" for stack in last if stack in first)
        raise InputError(
            f"--pipeline-cuts {' '.join(cuts)}: {stages} stages need {stages - 1} rising layer numbers "
            f"from {choices}, such as {example}"
        )
    return tuple(range(*pair) for pair in pairwise(bounds))
