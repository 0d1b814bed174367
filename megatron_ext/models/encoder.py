"""The one encoder block, and the projector. Both are split over TP like the decoder, but never by token.

Rows are [N, 1, H]: all of a microbatch's items end to end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.kernels.attention import has_flash, rotate
from megatron_ext.kernels.device import to_device
from megatron_ext.kernels.matmul import linear
from megatron_ext.kernels.pointwise import swiglu
from megatron_ext.models.layers import ColumnLinear, RMSNorm, RowLinear, project
from megatron_ext.models.spec import TowerSpec

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: F.silu(1.702 * x) / 1.702,
    "relu": F.relu,
    "silu": F.silu,
    "swiglu": swiglu,
}


@dataclass(frozen=True)
class Segments:
    """Runs of rows that attend to each other, both ways."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def _bounds(self) -> Tensor:
        return to_device(np.cumsum([0, *self.lengths]).astype(np.int32), self.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [N, heads, width]."""
        if has_flash(query):
            from torch.nn.attention.varlen import varlen_attn

            longest = max(self.lengths)
            out = varlen_attn(query, key, value, self._bounds, self._bounds, longest, longest)
            assert isinstance(out, Tensor)
            return out
        runs = [(len(list(equal)), length) for length, equal in groupby(self.lengths)]  # each is one batch
        sizes, outputs = [count * length for count, length in runs], []
        for run, *pieces in zip(runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
            q, k, v = (piece.unflatten(0, run).transpose(1, 2) for piece in pieces)
            outputs.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _norm(config: Any, spec: TowerSpec) -> nn.Module:
    if spec.rms_norm:
        return RMSNorm(config, spec.hidden, spec.norm_eps)
    return nn.LayerNorm(spec.hidden, spec.norm_eps, dtype=config.params_dtype)


def _column(config: Any, group: Any, inputs: int, outputs: int, bias: bool = True) -> nn.Module:
    return ColumnLinear(
        inputs, outputs, config=config, init_method=config.init_method, bias=bias, tp_group=group
    )


def _row(config: Any, group: Any, inputs: int, outputs: int, bias: bool = True) -> nn.Module:
    settings = {"config": config, "init_method": config.init_method, "tp_group": group}
    return RowLinear(inputs, outputs, bias=bias, input_is_parallel=True, skip_bias_add=False, **settings)


class Block(nn.Module):
    def __init__(self, config: Any, spec: TowerSpec, group: Any) -> None:
        super().__init__()
        hidden, dtype = spec.hidden, config.params_dtype
        self.spec, self.heads = spec, spec.heads // group.size()
        self.input_layernorm, self.pre_mlp_layernorm = _norm(config, spec), _norm(config, spec)
        self.linear_qkv = _column(config, group, hidden, 3 * hidden, spec.key_bias)
        self.linear_proj = _row(config, group, hidden, hidden)
        self.linear_fc1 = _column(
            config, group, hidden, spec.mlp_width * (2 if spec.activation == "swiglu" else 1)
        )
        self.linear_fc2 = _row(config, group, spec.mlp_width, hidden)
        if not spec.key_bias:
            self.query_value_bias = nn.Parameter(torch.empty(2 * hidden // group.size(), dtype=dtype))
        if spec.stem == "dinov2":
            self.attention_scale = nn.Parameter(torch.empty(hidden, dtype=dtype))
            self.mlp_scale = nn.Parameter(torch.empty(hidden, dtype=dtype))

    def forward(
        self, x: Tensor, segments: Segments, rotary: tuple[Tensor, Tensor] | None, dropout_keys: Tensor | None
    ) -> Tensor:
        qkv = project(self.linear_qkv, self.input_layernorm(x), dropout_keys)
        query, key, value = qkv.view(len(x), self.heads, 3, -1).unbind(2)
        if not self.spec.key_bias:
            query_bias, value_bias = self.query_value_bias.view(self.heads, 2, -1).unbind(1)
            query, value = query + query_bias, value + value_bias
        if rotary is not None:  # in fp32, as the towers were trained
            query, key = (rotate(part.float(), *rotary).to(x.dtype) for part in (query, key))
        mixed = segments.attend(query, key, value).reshape(len(x), 1, -1)
        scaled = self.spec.stem == "dinov2"
        update = project(self.linear_proj, mixed, dropout_keys)
        x = x + (update * self.attention_scale if scaled else update)
        inner = project(self.linear_fc1, self.pre_mlp_layernorm(x), dropout_keys)
        update = project(self.linear_fc2, _ACTIVATIONS[self.spec.activation](inner), dropout_keys)
        return x + (update * self.mlp_scale if scaled else update)


class _WholeLinear(nn.Module):
    """A linear layer of which every TP rank has a copy. It returns what megatron-core's layers return."""

    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(outputs, dtype=dtype))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return linear(x, self.weight), self.bias


class Projector(nn.Module):
    """[N, 1, H] to [N / merge^2, the decoder's width]."""

    def __init__(self, config: Any, spec: TowerSpec, group: Any) -> None:
        super().__init__()
        self.spec, inputs, outputs = spec, spec.hidden * spec.merge**2, config.hidden_size
        self.norm = _norm(config, spec) if spec.stem in ("qwen", "whisper") else nn.Identity()
        if spec.projector_width:
            self.linear_fc1 = _column(config, group, inputs, spec.projector_width, spec.projector_bias)
            self.linear_fc2 = _row(config, group, spec.projector_width, outputs, spec.projector_bias)
        else:
            self.linear = _WholeLinear(inputs, outputs, config.params_dtype)

    def forward(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        joined = self.spec.merge**2
        x = self.norm(x).view(-1, 1, joined * self.spec.hidden)
        keys = None if dropout_keys is None else dropout_keys[::joined]
        if not self.spec.projector_width:
            return project(self.linear, x, keys)[:, 0]
        inner = _ACTIVATIONS[self.spec.projector_activation](project(self.linear_fc1, x, keys))
        return project(self.linear_fc2, inner, keys)[:, 0]
