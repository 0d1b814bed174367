"""The decoder: megatron-core's transformer block, whose layers run our fused kernels.

Hidden states are [S, B, H]; with sequence parallelism each TP rank holds S / TP of them between layers.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megatron_ext.kernels import ops
from megatron_ext.kernels.geometry import Geometry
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
            weights = self.q_layernorm.weight, self.k_layernorm.weight
            qkv = ops.backend.head_norm(qkv, *weights, self.q_layernorm.eps)
        return project(self.linear_proj, ops.backend.attention(qkv, context.geometry), context.dropout_keys)


class GatedMLP(mcore.MLP):
    def forward(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        gate_up = project(self.linear_fc1, x, dropout_keys)
        return project(self.linear_fc2, ops.backend.swiglu(gate_up), dropout_keys)


class Layer(mcore.TransformerLayer):
    def forward(self, hidden_states: Tensor, packed_seq_params: Context, **_: Any) -> tuple[Tensor, None]:
        context = packed_seq_params
        x, normed = self.input_layernorm.on_stream(hidden_states)
        x, normed, dropout_keys = self.enter_mlp(x, self.self_attention(normed, context), context)
        return x + self.mlp(normed, dropout_keys), None

    def enter_mlp(self, x: Tensor, update: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor | None]:
        """The stream with attention's update, its norm, and their rows' dropout keys."""
        x, normed = self.pre_mlp_layernorm.on_stream(x, update)
        return x, normed, context.dropout_keys


class LastLayer(Layer):
    """No later attention reads this layer, so only the rows that predict a target go on: [rows, 1, H]."""

    def enter_mlp(self, x: Tensor, update: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor | None]:
        group = self.pg_collection.tp
        keys = context.dropout_keys
        x = x + update
        if self.config.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(
                x, tensor_parallel_output_grad=False, group=group
            )
        x = ops.backend.take_rows(x.flatten(0, 1), context.sources).unsqueeze(1)
        if self.config.sequence_parallel:
            x = tensor_parallel.scatter_to_sequence_parallel_region(x, group=group)
        x, normed = self.pre_mlp_layernorm.on_stream(x)
        return x, normed, None if keys is None else keys.flatten()[context.sources]


def _layer_spec(layer: type[Layer], config: Any, groups: Any) -> Any:
    column = ColumnLinear
    row = RowLinear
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
