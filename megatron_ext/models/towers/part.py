"""The part of a tower that one pipeline stage holds. Its rows' geometry comes from recorded sizes alone."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_ext.data.batch.microbatch import TowerBatch
from megatron_ext.data.media.modalities import Ints, Media
from megatron_ext.kernels.device import to_device
from megatron_ext.kernels.geometry import Segments
from megatron_ext.models.spec import ModelSpec, TowerSpec
from megatron_ext.models.towers.block import Block, Projector
from megatron_ext.models.towers.stems import STEMS


@dataclass(frozen=True)
class _Rows:
    """How one item's rows lie while they pass through the blocks."""

    order: Ints  # [rows]: which of the stem's rows each is
    windows: list[int]  # the lengths of the segments of attention
    slices: list[int]  # the same for a block with global attention
    kept: Ints  # the rows that the projector takes, in the decoder's order
    coordinates: Ints | None = None  # [rows, 2]: down and across


def _qwen_rows(spec: TowerSpec, item: Media) -> _Rows:
    """Groups of patches that will be merged stay together. Windows of one size are put side by side."""
    (slices, height, width) = item.grid
    merge = spec.merge
    joined = spec.merge**2
    down, across = np.divmod(np.arange(height * width // joined), width // merge)
    reach = spec.window or max(height, width)
    _, window, sizes = np.unique(
        down // reach * width + across // reach, return_inverse=True, return_counts=True
    )
    groups = np.lexsort((window, sizes[window]))
    within = np.stack(np.divmod(np.arange(joined), merge), 1)
    coordinates = (merge * np.stack([down, across], 1)[groups, None] + within).reshape(-1, 2)
    order = (
        np.arange(slices)[:, None, None] * height * width + groups[:, None] * joined + np.arange(joined)
    ).ravel()
    windows = (joined * np.sort(sizes)).tolist() * slices
    return _Rows(
        order, windows, [height * width] * slices, np.argsort(order), np.tile(coordinates, (slices, 1))
    )


def _rows(spec: TowerSpec, item: Media) -> _Rows:
    if spec.stem == "qwen":
        return _qwen_rows(spec, item)
    count = item.rows(spec.name)
    order = np.arange(count)
    if spec.stem == "whisper":
        chunks = [min(spec.window, count - start) for start in range(0, count, spec.window)]
        return _Rows(order, chunks, chunks, order[: count // 2 * 2])
    return _Rows(order, [count], [count], order[count - item.features(spec.name) :])


class TowerPart(nn.Module):
    def __init__(self, config: Any, model: ModelSpec, spec: TowerSpec, layers: range, group: Any) -> None:
        super().__init__()
        self.spec = spec
        self.layer_range = layers
        self.recompute = bool(config.recompute_granularity)
        config = copy(config)
        config.sequence_parallel = False
        if layers.start == 0:
            prefix = f"{spec.name}.stem."
            self.stem = nn.ParameterDict()
            for weight in (weight for weight in model.weights if weight.name.startswith(prefix)):
                empty = torch.empty(weight.local_shape(1), dtype=config.params_dtype)
                self.stem[weight.name.removeprefix(prefix)] = nn.Parameter(empty)
        self.layers = nn.ModuleDict({str(layer): Block(config, spec, group) for layer in layers})
        if layers.stop == spec.layers:
            self.projector = Projector(config, spec, group)

    def forward(self, batch: TowerBatch, x: Tensor | None, dropout_keys: Tensor | None) -> Tensor:
        """Rows [N, 1, H] for the tower's next part; from its last, features [F, the decoder's width]."""
        spec = self.spec
        device = next(self.parameters()).device
        items = [_rows(spec, item) for item in batch.items]
        starts = np.cumsum([0, *(len(rows.order) for rows in items)])[:-1]

        def joined(indices: list[Ints]) -> Tensor:
            return to_device(
                np.hstack([own + start for own, start in zip(indices, starts, strict=True)]), device
            )

        if x is None:
            inputs = zip(batch.items, batch.inputs, strict=True)
            x = torch.cat(
                [STEMS[spec.stem](spec, self.stem, item, to_device(a, device)) for item, a in inputs]
            )
            x = x.index_select(0, joined([rows.order for rows in items])).unsqueeze(1)
        windows = Segments([length for rows in items for length in rows.windows], device)
        slices = Segments([length for rows in items for length in rows.slices], device)
        rotary = self._rotary(items, device)
        for layer, block in zip(self.layer_range, self.layers.values(), strict=True):
            arguments = x, slices if layer in spec.global_layers else windows, rotary, dropout_keys
            if self.recompute and self.training:
                x = checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(*arguments)
        assert x is not None
        if self.layer_range.stop < spec.layers:
            return x
        kept = joined([rows.kept for rows in items])
        if spec.stem == "whisper":  # neighbouring frames are averaged in pairs
            x = x.index_select(0, kept).unflatten(0, (-1, 2)).mean(1)
            kept = kept[::2]
        else:
            x = x.index_select(0, kept)
        return self.projector(x, None if dropout_keys is None else dropout_keys[kept])

    def _rotary(self, items: list[_Rows], device: torch.device) -> tuple[Tensor, Tensor] | None:
        """Cosines and sines, [N, head width / 2]: half of the frequencies turn with each coordinate."""
        if self.spec.rope_theta is None:
            return None
        half = self.spec.hidden // self.spec.heads // 2
        frequencies = 1.0 / self.spec.rope_theta ** (torch.arange(0, half, 2, device=device) / half)
        coordinates = np.vstack([rows.coordinates for rows in items if rows.coordinates is not None])
        angles = (to_device(coordinates, device)[..., None] * frequencies).flatten(1)
        return angles.cos(), angles.sin()
