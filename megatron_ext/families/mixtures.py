"""Qwen2-MoE, Qwen3-MoE and Mixtral: the text decoders, with a mixture of experts in place of the MLP."""

from collections.abc import Collection
from dataclasses import replace

from megatron_ext.families.text import decoder_spec, decoder_weights, require
from megatron_ext.models.blocks.mixture import MixtureOfExperts
from megatron_ext.models.spec import DecoderSpec, ModelSpec
from megatron_ext.util.configs import Config, Settings
from megatron_ext.util.errors import InputError

MODEL_TYPES = ("qwen2_moe", "qwen3_moe", "mixtral")


def _qwen(config: Config) -> MixtureOfExperts:
    return MixtureOfExperts(
        hidden=config.hidden_size,
        experts=config.num_experts,
        chosen=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalise=bool(config.norm_topk_prob),
        shared_size=config.shared_expert_intermediate_size if config.model_type == "qwen2_moe" else 0,
    )


def _mixtral(config: Config) -> MixtureOfExperts:
    require(config, router_jitter_noise=0.0)
    return MixtureOfExperts(
        hidden=config.hidden_size,
        experts=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        renormalise=True,
        module="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )


def with_experts(decoder: DecoderSpec, config: Config, mixture: MixtureOfExperts) -> DecoderSpec:
    """Layers that the config leaves dense keep their MLP."""
    if not 1 <= mixture.chosen <= mixture.experts or mixture.intermediate_size < 1:
        raise InputError(
            f"sizes must be positive, and num_experts_per_tok, {mixture.chosen}, must not exceed the "
            f"{mixture.experts} experts"
        )
    dense = getattr(config, "mlp_only_layers", None) or ()
    step = max(1, getattr(config, "decoder_sparse_step", 1))
    blocks = (
        block if layer in dense or (layer + 1) % step else replace(block, feed_forward=mixture)
        for layer, block in enumerate(decoder.blocks)
    )
    return replace(decoder, blocks=tuple(blocks))


def describe(config: Settings, parsed: Config, stored: Collection[str]) -> ModelSpec:
    is_mixtral = parsed.model_type == "mixtral"
    if parsed.model_type != "qwen2_moe" and parsed.sliding_window:  # these two have no `layer_types`
        fix = "sliding_window to null" if is_mixtral else "use_sliding_window to false"
        raise InputError(f"sliding-window attention is not implemented; set {fix}")
    bias = parsed.model_type == "qwen2_moe" and bool(parsed.qkv_bias)
    dense = decoder_spec(
        parsed, bool(parsed.tie_word_embeddings), bias, qk_norm=parsed.model_type == "qwen3_moe"
    )
    decoder = with_experts(dense, parsed, _mixtral(parsed) if is_mixtral else _qwen(parsed))
    return ModelSpec(config, decoder, tuple(decoder_weights(decoder)))
