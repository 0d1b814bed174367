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
from torch import Tensor, nn

from megatron_ext.data.batch.microbatch import Microbatch, TowerBatch
from megatron_ext.data.media.modalities import Ints
from megatron_ext.kernels.geometry import Geometry
from megatron_ext.kernels.gradients import gradient_placeholder
from megatron_ext.kernels.head import FusedHead, tile_rows
from megatron_ext.models.blocks.base import Context
from megatron_ext.models.decoder import build_decoder
from megatron_ext.models.linear import ColumnLinear
from megatron_ext.models.lora import dropout_keys
from megatron_ext.models.norm import Embedding
from megatron_ext.models.spec import DecoderSpec, ModelSpec
from megatron_ext.models.towers.part import TowerPart
from megatron_ext.parallel import mcore
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.hardware import to_device
from megatron_ext.parallel.mcore import TransformerConfig, tensor_parallel

DropoutSeed = tuple[int, int] | None  # the run's seed and the step; None without LoRA dropout


@dataclass(frozen=True)
class PrecisionSettings:
    """The number formats of weights and matmuls, and whose linear layers compute in them."""

    dtype: torch.dtype = torch.float32
    transformer_engine: bool = False
    fp8: bool = False


def transformer_config(
    decoder: DecoderSpec, groups: Groups, precision: PrecisionSettings, recomputed_layers: int
) -> TransformerConfig:
    layout = groups.layout
    dtype = precision.dtype
    # "block" recomputes the first layers of each stage, one at a time.
    recomputation = {
        "recompute_granularity": "full",
        "recompute_method": "block",
        "recompute_num_layers": recomputed_layers,
    }
    return TransformerConfig(
        # Stages are given their own layer counts; this number only has to pass a divisibility check.
        num_layers=decoder.layers + -decoder.layers % layout.stages,
        hidden_size=decoder.hidden,
        normalization="RMSNorm",
        layernorm_epsilon=decoder.norm_eps,
        add_bias_linear=False,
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
        **{name: value for own in decoder.sublayers for name, value in own.config_fields().items()},
        **(recomputation if recomputed_layers else {}),
    )


def _token_shards(config: TransformerConfig) -> int:
    return config.tensor_model_parallel_size if config.sequence_parallel else 1


def token_multiple(config: TransformerConfig) -> int:
    """Sequence parallelism splits tokens evenly over TP, and FP8 matmuls take rows in sixteens."""
    return _token_shards(config) * (16 if config.fp8 else 1)


def text_shape(batch: Microbatch, config: TransformerConfig) -> tuple[int, int, int]:
    """Of the hidden states that one rank holds between layers."""
    rows, length = batch.tokens.shape
    return length // _token_shards(config), rows, config.hidden_size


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
    """Owns one rank's shards of a range of `ModelSpec.units`, under the names of megatron-core's `GPTModel`."""

    model_type = mcore.ModelType.encoder_or_decoder

    def __init__(
        self, config: TransformerConfig, model: ModelSpec, groups: Groups, index: int, units: range
    ) -> None:
        super().__init__(config=config, pg_collection=groups.collection)
        spec = model.decoder
        layout = groups.layout
        self.spec = spec
        self.units = units
        self.layers = model.layers_in(units, "decoder")
        self.device = groups.device
        self.tp = groups.tp
        self.pre_process = index == 0
        self.post_process = index == layout.stages - 1
        self.vp_stage = index // layout.pp if layout.virtual_stages > 1 else None
        self.share_embeddings_and_output_weights = spec.tied
        self.head_is_embedding = spec.tied and self.pre_process  # one parameter, not a copy
        self.frequencies = torch.tensor(spec.frequencies, device=groups.device)
        # M-RoPE: whether each frequency follows time, height or width
        axes = np.repeat(np.arange(len(spec.rotary_sections)) % 3, spec.rotary_sections or 0)
        self.axes = to_device(axes, groups.device)
        self.received: Tensor | None = None
        self.trained_upstream: set[str] = set()  # the stacks of which earlier stages train something

        vocab_size = spec.vocab_size + -spec.vocab_size % layout.tp
        self.head_rows = tile_rows(vocab_size // layout.tp, groups.hardware)
        shared = {"config": config, "init_method": config.init_method, "tp_group": groups.tp}
        if self.pre_process:
            by_token = layout.sequence_parallel
            table = Embedding(vocab_size, spec.hidden, reduce_scatter_embeddings=by_token, **shared)
            table.padding_id = spec.padding_id
            self.embedding = nn.ModuleDict({"word_embeddings": table})
        self.towers: list[TowerPart] = []
        for tower in model.towers:
            if blocks := model.layers_in(units, tower.name):
                self.towers.append(TowerPart(config, model, tower, blocks, groups.tp))
                self.add_module(tower.name, self.towers[-1])
        if self.layers:
            specs = [spec.blocks[layer] for layer in self.layers]
            self.decoder = build_decoder(config, groups.collection, specs, self.post_process, self.vp_stage)
        if self.post_process:
            shared["skip_weight_param_allocation"] = self.head_is_embedding
            self.output_layer = ColumnLinear(spec.hidden, vocab_size, bias=False, **shared)
        self.setup_embeddings_and_output_layer()

    def named_weights(self) -> dict[str, nn.Parameter]:
        """Parameters under their names in the whole model."""
        named = {}
        for local, parameter in self.named_parameters():
            name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda match: str(self.layers[int(match[0])]), local)
            named[name] = parameter
        return named

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.received = received[0]

    def forward(self, batch: Microbatch, dropout_seed: DropoutSeed = None) -> Tensor:
        """Hidden states for the next stage; from the last, [targets, H] on every TP rank."""
        x = self.received
        self.received = None
        if self.pre_process:
            x = self.embedding["word_embeddings"](to_device(batch.tokens.T.copy(), self.device))
        assert x is not None
        for tower in self.towers:
            if tower.spec.name in batch.towers:
                x = self._encode(tower, x, batch, dropout_seed)
        if not self.layers:
            return x
        if self.training and self.config.recompute_granularity and not x.requires_grad:
            x.requires_grad_()  # or recomputed layers above a frozen embedding would get no gradient
        context = self._context(batch, dropout_seed)
        x = self.decoder(hidden_states=x, attention_mask=None, packed_seq_params=context)
        if not self.post_process:
            return x
        # Backward sums the TP ranks' terms of the head's hidden gradient.
        if self.config.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp)
        else:
            x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.tp)
        return x[: len(batch.targets), 0]

    def _dropout_keys(self, identities: Ints, seed: DropoutSeed) -> Tensor | None:
        return None if seed is None else to_device(dropout_keys(identities, *seed), self.device)

    def _encode(self, tower: TowerPart, x: Tensor, batch: Microbatch, dropout_seed: DropoutSeed) -> Tensor:
        media = batch.towers[tower.spec.name]
        shape = text_shape(batch, self.config)
        rows = None
        if tower.layer_range.start > 0:
            text, flat = x.flatten().split([prod(shape), x.numel() - prod(shape)])
            x = text.view(shape)
            rows = flat.view(-1, 1, tower.spec.hidden)
            if tower.spec.name not in self.trained_upstream:
                # So a frozen tower keeps no activations; the text still sends a gradient.
                rows = rows.detach()
        rows = tower(media, rows, self._dropout_keys(media.identities[:, None], dropout_seed))
        if tower.layer_range.stop < tower.spec.layers:
            return torch.cat([x.flatten(), rows.flatten()]).view(-1, 1, 1)
        return self._merge(x, rows, media)

    def _merge(self, x: Tensor, features: Tensor, media: TowerBatch) -> Tensor:
        tokens = x.flatten(0, 1)
        places = media.places
        chosen = media.features
        # Each rank takes its own tokens' features, so backward sums over TP.
        if self.config.sequence_parallel:
            features = tensor_parallel.copy_to_tensor_model_parallel_region(features, group=self.tp)
            own = places // len(tokens) == self.tp.rank()
            places = places[own] % len(tokens)
            chosen = chosen[own]
        features = features.index_select(0, to_device(chosen, self.device))
        return tokens.index_put((to_device(places, self.device),), features).view(x.shape)

    def _context(self, batch: Microbatch, dropout_seed: DropoutSeed) -> Context:
        positions = to_device(batch.positions.T.copy(), self.device).float()  # [S, B] or [S, B, 3]
        by_frequency = positions[..., self.axes] if positions.ndim == 3 else positions[..., None]
        angles = by_frequency * self.frequencies
        cos = angles.cos() * self.spec.rotary_scale
        sin = angles.sin() * self.spec.rotary_scale
        mask = None
        if batch.segments is None:
            causal = to_device(batch.attention_mask()[:1].copy(), self.device)
            mask = causal.expand(len(batch.tokens), -1, -1, -1)
        padding = -len(batch.sources) % token_multiple(self.config)
        sources = to_device(np.pad(batch.sources, (0, padding)), self.device)
        keys = self._dropout_keys(batch.identities.T, dropout_seed)
        return Context(Geometry(cos, sin, batch.segments, mask), sources, keys)

    @property
    def head_weight(self) -> Tensor:
        return self.shared_embedding_or_output_weight() if self.spec.tied else self.output_layer.weight

    def head(self) -> FusedHead:
        """Over this rank's real vocabulary rows: the padding that TP needs never enters the softmax."""
        weight = self.head_weight
        first_id = self.tp.rank() * len(weight)
        real = slice(0, self.spec.vocab_size - first_id)
        gradient = weight.main_grad[real] if hasattr(weight, "main_grad") else None
        return FusedHead(weight[real], gradient, first_id, self.tp, rows=self.head_rows)

    def backward_root(self, hidden: Tensor, gradient: Tensor) -> Tensor:
        # If this stage embeds too, the lookup's backward reports the weight as ready.
        return _GivenGradient.apply(hidden, None if self.head_is_embedding else self.head_weight, gradient)
