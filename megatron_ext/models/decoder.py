"""The decoder: megatron-core's transformer block, whose layers run the sublayers of their `BlockSpec`.

Hidden states are [S, B, H]; with sequence parallelism each TP rank holds S / TP of them between layers.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from torch import Tensor

from megatron_ext.kernels import ops
from megatron_ext.models.blocks.base import BlockSpec, Context
from megatron_ext.models.norm import RMSNorm
from megatron_ext.parallel import mcore
from megatron_ext.parallel.mcore import ProcessGroupCollection, TransformerConfig, tensor_parallel


class Layer(mcore.TransformerLayer):
    """Owns the norms and the residual stream. Each addition to the stream is fused with the norm after it."""

    def __init__(self, config: TransformerConfig, block: BlockSpec, **placing: object) -> None:
        norms = mcore.TransformerLayerSubmodules(input_layernorm=RMSNorm, pre_mlp_layernorm=RMSNorm)
        super().__init__(config, norms, **placing)
        self.block = block
        for name, sublayer in block.sublayers.items():
            own = copy(config)  # layers may differ in their sizes
            vars(own).update(sublayer.config_fields())
            self.add_module(name, sublayer.build(own, self.pg_collection, self.layer_number))

    def forward(self, hidden_states: Tensor, packed_seq_params: Context, **_: object) -> tuple[Tensor, None]:
        x, normed = self.input_layernorm.on_stream(hidden_states)
        update = self.block.mixer.forward(self.self_attention, normed, packed_seq_params)
        x, normed, context = self.enter_mlp(x, update, packed_seq_params)
        return x + self.block.feed_forward.forward(self.mlp, normed, context), None

    def enter_mlp(self, x: Tensor, update: Tensor, context: Context) -> tuple[Tensor, Tensor, Context]:
        """The stream with the mixer's update, its norm, and their rows' context."""
        x, normed = self.pre_mlp_layernorm.on_stream(x, update)
        return x, normed, context


class LastLayer(Layer):
    """No later mixer reads this layer, so only the rows that predict a target go on: [rows, 1, H]."""

    def enter_mlp(self, x: Tensor, update: Tensor, context: Context) -> tuple[Tensor, Tensor, Context]:
        group = self.pg_collection.tp
        x = x + update
        if self.config.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(
                x, tensor_parallel_output_grad=False, group=group
            )
        x = ops.backend.take_rows(x.flatten(0, 1), context.sources).unsqueeze(1)
        if self.config.sequence_parallel:
            x = tensor_parallel.scatter_to_sequence_parallel_region(x, group=group)
        if context.dropout_keys is not None:
            context = replace(context, dropout_keys=context.dropout_keys.flatten()[context.sources])
        x, normed = self.pre_mlp_layernorm.on_stream(x)
        return x, normed, context


def build_decoder(
    config: TransformerConfig,
    groups: ProcessGroupCollection,
    blocks: Sequence[BlockSpec],
    last: bool,
    vp_stage: int | None,
) -> mcore.TransformerBlock:
    """One stage's layers, with the final norm if the stage is the `last`."""
    kinds = [Layer] * (len(blocks) - 1) + [LastLayer if last else Layer]
    specs = [mcore.ModuleSpec(kind, {"block": block}) for kind, block in zip(kinds, blocks, strict=True)]
    return mcore.TransformerBlock(
        config=config,
        spec=mcore.TransformerBlockSubmodules(layer_specs=specs, layer_norm=RMSNorm),
        pre_process=True,  # the stage always hands it its input
        post_process=last,
        pg_collection=groups,
        vp_stage=vp_stage,
    )
