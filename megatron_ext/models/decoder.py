"""Build the decoder from megatron-core's transformer block, with layers that run the sublayers of a `BlockSpec`.

Hidden states are [S, B, H]. Between layers, each rank of `Groups.token_shards` holds one run of the S tokens.
"""

from collections.abc import Mapping
from copy import copy

from torch import Tensor, nn

from megatron_ext.kernels import ops
from megatron_ext.models.blocks.base import OUTPUT_NORMS, BlockSpec, Context
from megatron_ext.models.norm import RMSNorm
from megatron_ext.models.quantized import pack_weights
from megatron_ext.parallel import mcore
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.mcore import TransformerConfig, tensor_parallel


class Layer(mcore.TransformerLayer):
    """A decoder layer holds the norms and the residual stream, and fuses each addition with the norm after it."""

    def __init__(
        self, config: TransformerConfig, block: BlockSpec, groups: Groups, number: int, **placing: object
    ) -> None:
        norms = mcore.TransformerLayerSubmodules(input_layernorm=RMSNorm, pre_mlp_layernorm=RMSNorm)
        super().__init__(config, norms, **placing)
        self.block = block
        self.number = number
        self.groups = groups
        for name, sublayer in block.sublayers.items():
            sized = copy(config)  # layers may differ in their sizes
            for setting, value in sublayer.config_fields().items():
                setattr(sized, setting, value)
            module = sublayer.build(sized, groups, number)
            if config.weight_quantization:  # at once, so that only one sublayer is ever dense in memory
                pack_weights(module, sublayer, config.weight_quantization)
            self.add_module(name, module)
            norm: nn.Module = nn.Identity()
            if block.output_norms:
                norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
            self.add_module(OUTPUT_NORMS[name].removesuffix(".weight"), norm)

    def forward(
        self, hidden_states: Tensor, packed_seq_params: Context, context: Tensor | None = None, **_: object
    ) -> tuple[Tensor, Tensor | None]:
        """Run the layer, with megatron-core's argument names. `context` has the features of `Context.deepstack`."""
        x, normed = self.input_layernorm.on_stream(hidden_states)
        with packed_seq_params.recomputing(normed, self.input_layernorm.forward, x):
            update = self.block.mixer.forward(self.self_attention, normed, packed_seq_params)
        del normed  # or it would be live beside the feed-forward's tensors
        x = self.feed_forward(x, self.attention_output_norm(update), packed_seq_params)
        deepstack = packed_seq_params.deepstack
        if deepstack and context is not None and self.number in deepstack.layers:
            x = deepstack.placeholders.add(x, context[deepstack.layers.index(self.number)])
        return x, context

    def feed_forward(self, x: Tensor, update: Tensor | None, context: Context) -> Tensor:
        """Add the mixer's update to the residual stream, run the feed-forward, and return the layer's output."""
        x, normed = self.pre_mlp_layernorm.on_stream(x, update)
        with context.recomputing(normed, self.pre_mlp_layernorm.forward, x):
            update = self.block.feed_forward.forward(self.mlp, normed, context)
        return x + self.mlp_output_norm(update)


class LastLayer(Layer):
    """The decoder's last layer passes on only the tokens that predict a target, since no later mixer reads it."""

    def feed_forward(self, x: Tensor, update: Tensor | None, context: Context) -> Tensor:
        if context.step:  # each of its tokens predicts one
            return super().feed_forward(x, update, context)
        assert update is not None and context.sources is not None and context.of_sources is not None
        if context.routed and context.routed.routing.balanced:
            return self._take(super().feed_forward(x, update, context), context.sources)
        return super().feed_forward(self._take(x + update, context.sources), None, context.of_sources)

    def _take(self, x: Tensor, sources: Tensor) -> Tensor:
        """Keep the tokens that predict a target as [tokens, 1, H], spread evenly over the ranks."""
        group = self.groups.token_shards
        if group.size() > 1:
            x = tensor_parallel.gather_from_sequence_parallel_region(
                x, tensor_parallel_output_grad=False, group=group
            )
        x = ops.backend.take_rows(x.flatten(0, 1), sources).unsqueeze(1)
        return tensor_parallel.scatter_to_sequence_parallel_region(x, group=group) if group.size() > 1 else x


def build_decoder(
    config: TransformerConfig,
    groups: Groups,
    blocks: Mapping[int, BlockSpec],
    last: bool,
    vp_stage: int | None,
) -> mcore.TransformerBlock:
    """Build one stage's layers, given by their numbers in the whole model. The `last` stage gets the final norm."""
    specs = []
    for number, block in blocks.items():
        kind = LastLayer if last and number == max(blocks) else Layer
        specs.append(mcore.ModuleSpec(kind, {"block": block, "groups": groups, "number": number}))
    return mcore.TransformerBlock(
        config=config,
        spec=mcore.TransformerBlockSubmodules(layer_specs=specs, layer_norm=RMSNorm),
        pre_process=True,  # the stage always hands it its input
        post_process=last,
        pg_collection=groups.collection,
        vp_stage=vp_stage,
    )
