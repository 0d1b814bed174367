"""Make megatron-core's `TransformerConfig` for a model and a layout, and derive shapes from it."""

from dataclasses import dataclass

import torch

from megatron_ext.data.batch.microbatch import Microbatch
from megatron_ext.models.spec import DecoderSpec
from megatron_ext.options.weights import Scheme
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.mcore import TransformerConfig


@dataclass(frozen=True)
class PrecisionSettings:
    """Precision settings choose the number formats of weights and matmuls, and the linear layers' library."""

    dtype: torch.dtype = torch.float32
    transformer_engine: bool = False
    fp8: bool = False
    quantization: Scheme | None = None


def transformer_config(
    decoder: DecoderSpec, groups: Groups, precision: PrecisionSettings, recomputed_layers: int
) -> TransformerConfig:
    layout = groups.layout
    dtype = precision.dtype
    settings: dict[str, object] = {}
    for sublayer in decoder.sublayers:
        settings.update(sublayer.config_fields())
    if recomputed_layers:  # "block" recomputes the first layers of each stage, one at a time
        settings.update(recompute_granularity="full", recompute_method="block")
        settings.update(recompute_num_layers=recomputed_layers)
    config = TransformerConfig(
        # Stages are given their own layer counts; this number only has to pass a divisibility check.
        num_layers=decoder.layers + -decoder.layers % layout.stages,
        hidden_size=decoder.hidden,
        num_attention_heads=layout.tp,  # likewise: attention builds its linear layers at their real widths
        normalization="RMSNorm",
        layernorm_epsilon=decoder.norm_eps,
        layernorm_zero_centered_gamma=decoder.centred_norms,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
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
        **settings,
    )
    config.weight_quantization = precision.quantization  # our addition, as layers get only the config
    return config


def _token_shards(config: TransformerConfig) -> int:
    tp = config.tensor_model_parallel_size if config.sequence_parallel else 1
    return config.context_parallel_size * tp


def token_multiple(config: TransformerConfig) -> int:
    """Return what must divide a microbatch's length: ranks split tokens evenly, and FP8 takes them in sixteens."""
    return _token_shards(config) * (16 if config.fp8 else 1)


def local_tokens(length: int, config: TransformerConfig) -> int:
    """Return how many of a sequence's tokens one rank holds between layers."""
    return length // _token_shards(config)


def text_shape(batch: Microbatch, config: TransformerConfig) -> tuple[int, int, int]:
    """Return the shape of the hidden states that one rank holds between layers."""
    rows, length = batch.tokens.shape
    return local_tokens(length, config), rows, config.hidden_size
