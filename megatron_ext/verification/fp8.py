"""Gives a Transformers model the rounding of `--fp8`, so that its error can set the limits of a run in FP8."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round with one scale for the tensor, which maps its largest element to the format's."""
    scale = values.abs().max().float().clamp(min=1e-30) / torch.finfo(dtype).max
    return ((values.float() / scale).to(dtype).float() * scale).to(values.dtype)


class _Operand(torch.autograd.Function):
    """Rounds to E4M3, and passes the gradient on as it is."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return _rounded(values, torch.float8_e4m3fn)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _forward(layer: nn.Module, x: Tensor) -> Tensor:
    y = nn.functional.linear(_Operand.apply(x), _Operand.apply(layer.get_parameter("weight")))
    if y.requires_grad:
        y.register_hook(partial(_rounded, dtype=torch.float8_e5m2))
    return y if layer.bias is None else y + layer.get_parameter("bias")


def round_as_fp8(layer: nn.Module) -> None:
    """Make a linear layer's matmuls round their operands. PEFT's adapter on it stays as it is."""
    layer = getattr(layer, "base_layer", layer)
    vars(layer)["forward"] = partial(_forward, layer)
