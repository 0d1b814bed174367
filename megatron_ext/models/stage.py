"""One pipeline stage: a run of layers, with the embedding if it is first and the head if it is last.

Text embeddings pass through every stage, and each tower's features replace their placeholders where that
tower ends. At a cut inside a tower, its rows follow the text in one flat tensor.
"""

import re
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.data.batch.microbatch import Microbatch, TowerBatch
from megatron_ext.kernels.device import to_device
from megatron_ext.kernels.geometry import Geometry
from megatron_ext.kernels.gradients import gradient_placeholder
from megatron_ext.kernels.head import FusedHead, tile_rows
from megatron_ext.models.decoder import Context, build_block
from megatron_ext.models.layers import ColumnLinear, Embedding
from megatron_ext.models.lora import dropout_keys
from megatron_ext.models.spec import DecoderSpec, ModelSpec
from megatron_ext.models.towers.part import TowerPart
from megatron_ext.parallel import mcore
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.layout import Layout
from megatron_ext.parallel.mcore import tensor_parallel


@dataclass(frozen=True)
class PrecisionSettings:
    dtype: torch.dtype = torch.float32
    recompute: bool = False
    transformer_engine: bool = False
    fp8: bool = False

    def token_multiple(self, layout: Layout) -> int:
        """Sequence parallelism splits tokens evenly over TP, and FP8 products take rows in sixteens."""
        return (layout.tp if layout.sequence_parallel else 1) * (16 if self.fp8 else 1)


def transformer_config(decoder: DecoderSpec, groups: Groups, precision: PrecisionSettings) -> Any:
    layout = groups.layout
    dtype = precision.dtype
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return mcore.TransformerConfig(
        # Stages are given their own layer counts; this number only has to pass a divisibility check.
        num_layers=decoder.layers + -decoder.layers % layout.stages,
        hidden_size=decoder.hidden,
        num_attention_heads=decoder.heads,
        num_query_groups=decoder.kv_heads,
        kv_channels=decoder.head_dim,
        ffn_hidden_size=decoder.intermediate_size,
        gated_linear_unit=True,
        activation_func=F.silu,
        normalization="RMSNorm",
        layernorm_epsilon=decoder.norm_eps,
        add_bias_linear=False,
        add_qkv_bias=decoder.qkv_bias,
        qk_layernorm=decoder.qk_norm,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.virtual_stages if layout.virtual_stages > 1 else None,
        sequence_parallel=layout.sequence_parallel,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        fp8="hybrid" if precision.fp8 else None,
        fp8_recipe="tensorwise",  # scales come from each tensor, so checkpoints need no FP8 state
        transformer_impl="transformer_engine" if precision.transformer_engine else "local",
        use_cpu_initialization=not groups.hardware.has_own_memory,
        perform_initialization=False,
        calculate_per_token_loss=True,  # DDP then sums gradients; the objective has already normalised them
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # demanded with variable lengths, even of dense models
        batch_p2p_comm=layout.virtual_stages == 1,  # batched sends cross at PP2 with virtual stages
        batch_p2p_sync=False,
        **(recompute if precision.recompute else {}),
    )


def text_shape(batch: Microbatch, decoder: DecoderSpec, layout: Layout) -> tuple[int, int, int]:
    """Of the hidden states that one rank holds between layers."""
    rows, length = batch.tokens.shape
    return length // (layout.tp if layout.sequence_parallel else 1), rows, decoder.hidden


class _GivenGradient(torch.autograd.Function):
    """A scalar whose backward delivers the hidden gradient that the fused head has already formed."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.weight = weight
        return hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return ctx.saved_tensors[0], None if ctx.weight is None else gradient_placeholder(ctx.weight), None


class Stage(mcore.LanguageModule):
    """Parameter names are those of megatron-core's `GPTModel`."""

    model_type = mcore.ModelType.encoder_or_decoder

    def __init__(
        self, config: Any, model: ModelSpec, groups: Groups, index: int, units: range, multiple: int
    ) -> None:
        super().__init__(config=config, pg_collection=groups.collection)
        spec = model.decoder
        layers = model.layers_in(units, "decoder")
        self.layout = layout = groups.layout
        self.spec = spec
        self.layers = layers
        self.multiple = multiple
        self.device = groups.device
        self.pre_process = index == 0
        self.post_process = index == layout.stages - 1
        self.vp_stage = index // layout.pp if layout.virtual_stages > 1 else None
        self.share_embeddings_and_output_weights = spec.tied
        self.frequencies = torch.tensor(spec.frequencies, device=groups.device)
        # M-RoPE: whether each frequency follows time, height or width
        self.axes = to_device(
            np.repeat(np.arange(len(spec.rotary_sections)) % 3, spec.rotary_sections or 0), groups.device
        )
        self.received: Tensor | None = None
        self.trained_upstream: set[str] = set()  # the stacks of which earlier stages train something

        vocabulary = spec.vocab_size + -spec.vocab_size % layout.tp
        self.head_rows = tile_rows(vocabulary // layout.tp, groups.hardware)
        shared = {"config": config, "init_method": config.init_method, "tp_group": groups.tp}
        if self.pre_process:
            self.embedding: Any = nn.Module()
            self.embedding.word_embeddings = Embedding(
                vocabulary, spec.hidden, reduce_scatter_embeddings=layout.sequence_parallel, **shared
            )
        self.towers: list[TowerPart] = []
        for tower in model.towers:
            if blocks := model.layers_in(units, tower.name):
                self.towers.append(TowerPart(config, model, tower, blocks, groups.tp))
                self.add_module(tower.name, self.towers[-1])
        if layers:
            self.decoder = build_block(
                config, groups.collection, len(layers), last=self.post_process, vp_stage=self.vp_stage
            )
        if self.post_process:
            borrowed = spec.tied and self.pre_process
            self.output_layer = ColumnLinear(
                spec.hidden, vocabulary, bias=False, skip_weight_param_allocation=borrowed, **shared
            )
        self.setup_embeddings_and_output_layer()

    def named_weights(self) -> dict[str, nn.Parameter]:
        """Parameters under their names in the whole model."""

        def renumber(match: re.Match[str]) -> str:
            return str(self.layers[int(match[0])])

        return {
            re.sub(r"(?<=^decoder\.layers\.)\d+", renumber, name): p for name, p in self.named_parameters()
        }

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.received = received[0]

    def forward(self, batch: Microbatch, dropout_seed: tuple[int, int] | None = None) -> Tensor:
        """Hidden states for the next stage; from the last, [targets, H] on every TP rank."""
        x = self._embed(batch) if self.pre_process else self.received
        self.received = None
        assert x is not None
        for tower in self.towers:
            if tower.spec.name in batch.towers:
                x = self._encode(tower, x, batch, dropout_seed)
        if not self.layers:
            return x
        if self.training and self.config.recompute_granularity and not x.requires_grad:
            x.requires_grad_()  # or recomputed layers above a frozen embedding would get no gradient
        x = self.decoder(
            hidden_states=x, attention_mask=None, packed_seq_params=self._context(batch, dropout_seed)
        )
        if not self.post_process:
            return x
        # Backward sums the TP ranks' terms of the head's hidden gradient.
        if self.config.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.pg_collection.tp)
        else:
            x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.pg_collection.tp)
        return x[: len(batch.targets), 0]

    def _embed(self, batch: Microbatch) -> Tensor:
        return self.embedding.word_embeddings(to_device(batch.tokens.T.copy(), self.device))

    def _encode(
        self, tower: TowerPart, x: Tensor, batch: Microbatch, dropout_seed: tuple[int, int] | None
    ) -> Tensor:
        media = batch.towers[tower.spec.name]
        shape = text_shape(batch, self.spec, self.layout)
        rows = None
        if tower.layer_range.start > 0:
            text, flat = x.flatten().split([prod(shape), x.numel() - prod(shape)])
            x = text.view(shape)
            rows = flat.view(-1, 1, tower.spec.hidden)
            if tower.spec.name not in self.trained_upstream:
                # So a frozen tower keeps no activations; the text still sends a gradient.
                rows = rows.detach()
        keys = None
        if dropout_seed is not None:
            keys = to_device(dropout_keys(media.identities[:, None], *dropout_seed), self.device)
        rows = tower(media, rows, keys)
        if tower.layer_range.stop < tower.spec.layers:
            return torch.cat([x.flatten(), rows.flatten()]).view(-1, 1, 1)
        return self._merge(x, rows, media)

    def _merge(self, x: Tensor, features: Tensor, media: TowerBatch) -> Tensor:
        tokens = x.flatten(0, 1)
        places = media.places
        chosen = media.features
        # Each rank takes its own tokens' features, so backward sums over TP.
        if self.config.sequence_parallel:
            features = tensor_parallel.copy_to_tensor_model_parallel_region(
                features, group=self.pg_collection.tp
            )
            own = places // len(tokens) == self.pg_collection.tp.rank()
            places = places[own] % len(tokens)
            chosen = chosen[own]
        features = features.index_select(0, to_device(chosen, self.device))
        return tokens.index_put((to_device(places, self.device),), features).view(x.shape)

    def _context(self, batch: Microbatch, dropout_seed: tuple[int, int] | None) -> Context:
        positions = to_device(batch.positions.T.copy(), self.device).float()  # [S, B] or [S, B, 3]
        angles = (
            positions[..., self.axes] if positions.ndim == 3 else positions[..., None]
        ) * self.frequencies
        cos = angles.cos() * self.spec.rotary_scale
        sin = angles.sin() * self.spec.rotary_scale
        mask = None
        if batch.segments is None:
            mask = to_device(batch.attention_mask()[:1].copy(), self.device).expand(
                len(batch.tokens), -1, -1, -1
            )
        sources = to_device(np.pad(batch.sources, (0, -len(batch.sources) % self.multiple)), self.device)
        keys = (
            None
            if dropout_seed is None
            else to_device(dropout_keys(batch.identities.T, *dropout_seed), self.device)
        )
        return Context(Geometry(cos, sin, batch.segments, mask), sources, keys)

    @property
    def head_weight(self) -> Any:
        return self.shared_embedding_or_output_weight() if self.spec.tied else self.output_layer.weight

    def head(self) -> FusedHead:
        """Over this rank's real vocabulary rows: the padding that TP needs never enters the softmax."""
        weight = self.head_weight
        group = self.pg_collection.tp
        first_id = group.rank() * len(weight)
        real = slice(0, self.spec.vocab_size - first_id)
        gradient = weight.main_grad[real] if hasattr(weight, "main_grad") else None
        return FusedHead(weight[real], gradient, first_id, group, rows=self.head_rows)

    def backward_root(self, hidden: Tensor, gradient: Tensor) -> Tensor:
        # If this stage embeds too, the lookup's backward reports the weight as ready.
        embeds_too = self.spec.tied and self.pre_process
        return _GivenGradient.apply(hidden, None if embeds_too else self.head_weight, gradient)
