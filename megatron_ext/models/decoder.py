"""The decoder: megatron-core's transformer block, whose layers run our fused kernels.

Hidden states are [S, B, H]; with sequence parallelism each TP rank holds S / TP of them between layers.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_ext.kernels.attention import Geometry, attend
from megatron_ext.kernels.embedding import take_rows
from megatron_ext.kernels.pointwise import swiglu
from megatron_ext.models.layers import ColumnLinear, RMSNorm, RowLinear, project
from megatron_ext.parallel import mcore
from megatron_ext.parallel.mcore import tensor_parallel


@dataclass(frozen=True)
class Context:
    """What layers know of a microbatch. It travels as `packed_seq_params`, which recomputation keeps."""

    geometry: Geometry
    sources: Tensor  # [rows]: `Microbatch.sources`, padded like a sequence
    dropout_keys: Tensor | None  # [S, B]


class Attention(mcore.SelfAttention):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        qkv = project(self.linear_qkv, x, context.dropout_keys)
        qkv = qkv.unflatten(-1, (self.num_query_groups_per_partition, -1, self.config.kv_channels))
        if self.config.qk_layernorm:
            query, key, value = qkv.split([qkv.shape[3] - 2, 1, 1], 3)
            qkv = torch.cat([self.q_layernorm(query), self.k_layernorm(key), value], 3)
        return project(self.linear_proj, attend(qkv, context.geometry), context.dropout_keys)


class GatedMLP(mcore.MLP):
    def forward(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        return project(self.linear_fc2, swiglu(project(self.linear_fc1, x, dropout_keys)), dropout_keys)


class Layer(mcore.TransformerLayer):
    def forward(self, hidden_states: Tensor, packed_seq_params: Context, **_: Any) -> tuple[Tensor, None]:
        x = hidden_states + self.self_attention(self.input_layernorm(hidden_states), packed_seq_params)
        x, dropout_keys = self.rows_for_mlp(x, packed_seq_params)
        return x + self.mlp(self.pre_mlp_layernorm(x), dropout_keys), None

    def rows_for_mlp(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        return x, context.dropout_keys


class LastLayer(Layer):
    """No later attention reads this layer, so only the rows that predict a target go on: [rows, 1, H]."""

    def rows_for_mlp(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        group, keys = self.pg_collection.tp, context.dropout_keys
        if self.config.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(
                x, tensor_parallel_output_grad=False, group=group
            )
        x = take_rows(x.flatten(0, 1), context.sources).unsqueeze(1)
        if self.config.sequence_parallel:
            x = tensor_parallel.scatter_to_sequence_parallel_region(x, group=group)
        return x, None if keys is None else keys.flatten()[context.sources, None]


def _layer_spec(layer: type[Layer], config: Any, groups: Any) -> Any:
    column, row = ColumnLinear, RowLinear
    if config.transformer_impl == "transformer_engine":
        column = mcore.transformer_engine.TEColumnParallelLinear
        row = mcore.transformer_engine.TERowParallelLinear
    head_norm = RMSNorm if config.qk_layernorm else None
    attention = mcore.SelfAttentionSubmodules(
        linear_qkv=column,
        core_attention=mcore.IdentityOp,
        linear_proj=row,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    submodules = mcore.TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=mcore.ModuleSpec(Attention, {"attn_mask_type": mcore.AttnMaskType.causal}, attention),
        pre_mlp_layernorm=RMSNorm,
        mlp=mcore.mlp_spec(GatedMLP, mcore.MLPSubmodules(linear_fc1=column, linear_fc2=row), groups.tp),
    )
    return mcore.ModuleSpec(layer, submodules=submodules)


def build_block(config: Any, groups: Any, layers: int, *, last: bool, vp_stage: int | None) -> Any:
    kinds = [LastLayer if last and index == layers - 1 else Layer for index in range(layers)]
    specs = [_layer_spec(kind, config, groups) for kind in kinds]
    return mcore.TransformerBlock(
        config=config,
        spec=mcore.TransformerBlockSubmodules(layer_specs=specs, layer_norm=RMSNorm),
        pre_process=True,  # the stage always hands it its input
        post_process=last,
        pg_collection=groups,
        vp_stage=vp_stage,
    )
