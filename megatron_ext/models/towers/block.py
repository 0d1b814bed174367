"""The one encoder block, and the projector. Both are split over TP like the decoder, but never by token.

Rows are [N, 1, H]: all of a microbatch's items end to end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.kernels import ops
from megatron_ext.kernels.geometry import Segments
from megatron_ext.kernels.reference import rotate
from megatron_ext.models.layers import ColumnLinear, RMSNorm, RowLinear, WholeLinear, project
from megatron_ext.models.spec import TowerSpec

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: F.silu(1.702 * x) / 1.702,
    "relu": F.relu,
    "silu": F.silu,
    "swiglu": lambda gate_up: ops.backend.swiglu(gate_up),
}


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
        hidden = spec.hidden
        dtype = config.params_dtype
        self.spec = spec
        self.heads = spec.heads // group.size()
        self.input_layernorm = _norm(config, spec)
        self.pre_mlp_layernorm = _norm(config, spec)
        self.linear_qkv = _column(config, group, hidden, 3 * hidden, spec.key_bias)
        self.linear_proj = _row(config, group, hidden, hidden)
        self.linear_fc1 = _column(
            config, group, hidden, spec.intermediate_size * (2 if spec.activation == "swiglu" else 1)
        )
        self.linear_fc2 = _row(config, group, spec.intermediate_size, hidden)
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
            query = query + query_bias
            value = value + value_bias
        if rotary is not None:  # in fp32, as the towers were trained
            query, key = (rotate(part, *rotary) for part in (query, key))
        mixed = ops.backend.encoder_attention(query, key, value, segments).reshape(len(x), 1, -1)
        scaled = self.spec.stem == "dinov2"
        update = project(self.linear_proj, mixed, dropout_keys)
        x = x + (update * self.attention_scale if scaled else update)
        inner = project(self.linear_fc1, self.pre_mlp_layernorm(x), dropout_keys)
        update = project(self.linear_fc2, _ACTIVATIONS[self.spec.activation](inner), dropout_keys)
        return x + (update * self.mlp_scale if scaled else update)


class Projector(nn.Module):
    """[N, 1, H] to [N / merge^2, the decoder's width]."""

    def __init__(self, config: Any, spec: TowerSpec, group: Any) -> None:
        super().__init__()
        self.spec = spec
        inputs = spec.hidden * spec.merge**2
        outputs = config.hidden_size
        self.norm = _norm(config, spec) if spec.stem in ("qwen", "whisper") else nn.Identity()
        if spec.projector_width:
            self.linear_fc1 = _column(config, group, inputs, spec.projector_width, spec.projector_bias)
            self.linear_fc2 = _row(config, group, spec.projector_width, outputs, spec.projector_bias)
        else:
            self.linear = WholeLinear(inputs, outputs, config.params_dtype)

    def forward(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        joined = self.spec.merge**2
        x = self.norm(x).view(-1, 1, joined * self.spec.hidden)
        keys = None if dropout_keys is None else dropout_keys[::joined]
        if not self.spec.projector_width:
            return project(self.linear, x, keys)[:, 0]
        inner = _ACTIVATIONS[self.spec.projector_activation](project(self.linear_fc1, x, keys))
        return project(self.linear_fc2, inner, keys)[:, 0]
