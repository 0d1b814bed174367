"""Each kind of tower's first step: from one item's pixels or spectrogram to its rows, [rows, H].

Stems are small, so every TP rank has a copy.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.data.media.modalities import Ints, Media
from megatron_ext.kernels.linear import linear
from megatron_ext.models.spec import TowerSpec
from megatron_ext.parallel.transfers import to_device


class Rows(NamedTuple):
    """How one item's rows lie while they pass through the blocks."""

    order: Ints  # [rows]: which of the stem's rows each is
    windows: list[int]  # the lengths of the segments of attention
    slices: list[int]  # the same for a block with global attention
    kept: Ints  # the rows that the projector takes, in the decoder's order
    coordinates: Ints | None = None  # [rows, 2]: down and across


def _patch_rows(spec: TowerSpec, item: Media) -> Rows:
    """Groups of patches that will be merged stay together. Windows of one size are put side by side."""
    slices, height, width = item.grid
    joined = spec.merge**2
    down, across = np.divmod(np.arange(height * width // joined), width // spec.merge)
    reach = spec.window or max(height, width)
    cells = down // reach * width + across // reach
    _, window, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    groups = np.lexsort((window, sizes[window]))
    within = np.stack(np.divmod(np.arange(joined), spec.merge), 1)
    coordinates = (spec.merge * np.stack([down, across], 1)[groups, None] + within).reshape(-1, 2)
    in_slice = groups[:, None] * joined + np.arange(joined)
    order = (np.arange(slices)[:, None, None] * height * width + in_slice).ravel()
    windows = (joined * np.sort(sizes)).tolist() * slices
    coordinates = np.tile(coordinates, (slices, 1))
    return Rows(order, windows, [height * width] * slices, np.argsort(order), coordinates)


def _image_rows(spec: TowerSpec, item: Media) -> Rows:
    """One segment. A class token comes first, and the decoder may not see it."""
    count = item.rows(spec.name)
    order = np.arange(count)
    return Rows(order, [count], [count], order[count - item.features(spec.name) :])


def _audio_rows(spec: TowerSpec, item: Media) -> Rows:
    count = item.rows(spec.name)
    order = np.arange(count)
    chunks = [min(spec.window, count - start) for start in range(0, count, spec.window)]
    return Rows(order, chunks, chunks, order[: count - count % spec.pool])


def _patches(spec: TowerSpec, weights: nn.ParameterDict, item: Media, frames: Tensor) -> Tensor:
    """`frames` are [T, H, W, 3] bytes. Patches come slice by slice, those that will be merged side by side."""
    weight = weights["patch_weight"]
    form = item.format
    slices, height, width = item.grid
    mean, std = to_device(np.array(item.colours, dtype=np.float32), frames.device)
    x = ((frames[:, : height * form.patch, : width * form.patch] / 255 - mean) / std).to(weight.dtype)
    x = x.expand(slices * form.frames_per_slice, -1, -1, -1)  # a still image fills every frame of its slice
    block = form.merge, form.patch
    x = x.reshape(slices, form.frames_per_slice, height // form.merge, *block, width // form.merge, *block, 3)
    patches = x.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(slices * height * width, -1)
    return linear(patches, weight.flatten(1))


def _clip(spec: TowerSpec, weights: nn.ParameterDict, item: Media, frames: Tensor) -> Tensor:
    x = torch.cat([weights["class_token"][None], _patches(spec, weights, item, frames)])
    norm = weights["norm_weight"], weights["norm_bias"], spec.norm_eps
    return F.layer_norm(x + weights["positions"], (spec.hidden,), *norm)


def _bicubic(old: int, new: int, device: torch.device) -> Tensor:
    """Resizing as a matrix [new, old]: on CUDA, the backward of `interpolate` would vary between TP ranks."""
    return F.interpolate(torch.eye(old, device=device)[None, None], (new, old), mode="bicubic")[0, 0]


def _dinov2(spec: TowerSpec, weights: nn.ParameterDict, item: Media, frames: Tensor) -> Tensor:
    x = _patches(spec, weights, item, frames) + weights["patch_bias"]
    first = weights["positions"][0, :1]
    grid = weights["positions"][0, 1:]
    if item.grid[1:] != (side := math.isqrt(len(grid)), side):
        down, across = (_bicubic(side, size, x.device) for size in item.grid[1:])
        table = (down @ grid.float().view(side, -1)).unflatten(1, (side, -1))  # [height, side, H]
        grid = (across @ table).flatten(0, 1).to(x.dtype)
    return torch.cat([weights["class_token"][0] + first, x + grid])


def _convolve(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    """Over [chunks, frames, channels], as a matmul: cuDNN would round to TF32 and vary between TP ranks."""
    return F.gelu(linear(F.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2), weight.flatten(1), bias))


def _whisper(spec: TowerSpec, weights: nn.ParameterDict, item: Media, mel: Tensor) -> Tensor:
    """`mel` is [frames, bins]. Convolutions and positions start afresh in each chunk."""
    frames = len(mel)
    chunk = min(2 * spec.window, frames)
    x = F.pad(mel, (0, 0, 0, -frames % chunk)).unflatten(0, (-1, chunk)).to(weights["conv1_weight"].dtype)
    real = torch.arange(len(x) * chunk, device=x.device).view(-1, chunk, 1) < frames
    x = _convolve(x, weights["conv1_weight"], weights["conv1_bias"], 1) * real
    x = _convolve(x, weights["conv2_weight"], weights["conv2_bias"], 2)
    half = spec.hidden // 2
    rates = torch.exp(-math.log(10_000) / (half - 1) * torch.arange(half, device=x.device))
    angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates
    return (x + torch.cat([angles.sin(), angles.cos()], 1).to(x.dtype)).flatten(0, 1)[: item.rows("audio")]


class Stem(NamedTuple):
    embed: Callable[[TowerSpec, nn.ParameterDict, Media, Tensor], Tensor]
    arrange: Callable[[TowerSpec, Media], Rows]  # from recorded sizes alone, so any stage can call it


STEMS = {
    "patches": Stem(_patches, _patch_rows),
    "clip": Stem(_clip, _image_rows),
    "dinov2": Stem(_dinov2, _image_rows),
    "whisper": Stem(_whisper, _audio_rows),
}
