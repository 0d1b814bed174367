"""Each kind of tower's first step: from one item's pixels or spectrogram to its rows, [rows, H].

Stems are small, so every TP rank has a copy.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.data.media.modalities import Media
from megatron_ext.kernels.device import to_device
from megatron_ext.kernels.linear import linear
from megatron_ext.models.spec import TowerSpec


def _embed_patches(weight: Tensor, item: Media, frames: Tensor) -> Tensor:
    """`frames` are [T, H, W, 3] bytes. Patches come slice by slice, those that will be merged side by side."""
    form = item.format
    (slices, height, width) = item.grid
    mean, std = to_device(np.array(item.colours, dtype=np.float32), frames.device)
    x = ((frames[:, : height * form.patch, : width * form.patch] / 255 - mean) / std).to(weight.dtype)
    x = x.expand(slices * form.frames_per_slice, -1, -1, -1)  # a still image fills every frame of its slice
    block = form.merge, form.patch
    x = x.reshape(slices, form.frames_per_slice, height // form.merge, *block, width // form.merge, *block, 3)
    return linear(
        x.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(slices * height * width, -1), weight.flatten(1)
    )


def _qwen(spec: TowerSpec, weights: nn.ParameterDict, item: Media, frames: Tensor) -> Tensor:
    return _embed_patches(weights["patch_weight"], item, frames)


def _clip(spec: TowerSpec, weights: nn.ParameterDict, item: Media, frames: Tensor) -> Tensor:
    x = torch.cat([weights["class_token"][None], _embed_patches(weights["patch_weight"], item, frames)])
    norm = weights["norm_weight"], weights["norm_bias"], spec.norm_eps
    return F.layer_norm(x + weights["positions"], (spec.hidden,), *norm)


def _bicubic(old: int, new: int, device: torch.device) -> Tensor:
    """Resizing as a matrix [new, old]: on CUDA, the backward of `interpolate` would vary between TP ranks."""
    return F.interpolate(torch.eye(old, device=device)[None, None], (new, old), mode="bicubic")[0, 0]


def _dinov2(spec: TowerSpec, weights: nn.ParameterDict, item: Media, frames: Tensor) -> Tensor:
    x = _embed_patches(weights["patch_weight"], item, frames) + weights["patch_bias"]
    first = weights["positions"][0, :1]
    grid = weights["positions"][0, 1:]
    if item.grid[1:] != (side := math.isqrt(len(grid)), side):
        down, across = (_bicubic(side, size, x.device) for size in item.grid[1:])
        table = (down @ grid.float().view(side, -1)).unflatten(1, (side, -1))  # [height, side, H]
        grid = (across @ table).flatten(0, 1).to(x.dtype)
    return torch.cat([weights["class_token"][0] + first, x + grid])


def _convolve(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    """Over [chunks, frames, channels], as a product: cuDNN would round to TF32 and vary between TP ranks."""
    return F.gelu(linear(F.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2), weight.flatten(1), bias))


def _whisper(spec: TowerSpec, weights: nn.ParameterDict, item: Media, mel: Tensor) -> Tensor:
    """`mel` is [frames, bins]. Convolutions and positions start afresh in each chunk."""
    frames = len(mel)
    chunk = min(2 * spec.window, len(mel))
    x = F.pad(mel, (0, 0, 0, -frames % chunk)).unflatten(0, (-1, chunk)).to(weights["conv1_weight"].dtype)
    real = torch.arange(len(x) * chunk, device=x.device).view(-1, chunk, 1) < frames
    x = _convolve(x, weights["conv1_weight"], weights["conv1_bias"], 1) * real
    x = _convolve(x, weights["conv2_weight"], weights["conv2_bias"], 2)
    half = spec.hidden // 2
    rates = torch.exp(-math.log(10_000) / (half - 1) * torch.arange(half, device=x.device))
    angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates
    return (x + torch.cat([angles.sin(), angles.cos()], 1).to(x.dtype)).flatten(0, 1)[: item.rows("audio")]


STEMS: dict[str, Callable[[TowerSpec, nn.ParameterDict, Media, Tensor], Tensor]] = {
    "qwen": _qwen,
    "clip": _clip,
    "dinov2": _dinov2,
    "whisper": _whisper,
}
