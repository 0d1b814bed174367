"""Qwen3.5's decoder and Qwen3-Next: mostly Gated DeltaNet layers, with gated attention in the others."""

from collections.abc import Collection
from dataclasses import replace

from megatron_ext.families import mixtures, text, towers
from megatron_ext.models.blocks.base import BlockSpec, Sublayer
from megatron_ext.models.blocks.delta_net import GatedDeltaNet
from megatron_ext.models.blocks.gated_mlp import GatedMLP
from megatron_ext.models.spec import DecoderSpec, ModelSpec
from megatron_ext.util.configs import Config, Settings
from megatron_ext.util.errors import InputError

MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
COMPANIONS = ("mtp.",)  # the layers that draft tokens for speculative decoding

_LINEAR = "linear_attention"
# A text model that was cut out of a multimodal one may keep that one's prefix.
_SPELLINGS = [[], [(r"^model\.", "model.language_model.")]]


def _delta_net(config: Config) -> GatedDeltaNet:
    sizes = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim", "conv_kernel_dim")
    text.require_positive(config, *(f"linear_{size}" for size in sizes))
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise InputError(
            f"linear_num_key_heads, {config.linear_num_key_heads}, must divide linear_num_value_heads, "
            f"{config.linear_num_value_heads}"
        )
    return GatedDeltaNet(
        hidden=config.hidden_size,
        key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_heads=config.linear_num_value_heads,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        norm_eps=config.rms_norm_eps,
        stored_by_head=config.model_type == "qwen3_next",
    )


def _mixer(config: Config, kind: str) -> Sublayer:
    if kind == _LINEAR:
        return _delta_net(config)
    rotary = text.rotary(config, may_be_partial=True)
    return text.attention(config, kind, rotary, qk_norm=True, centred_norms=True, gated=True)


def decoder_spec(config: Config, tied: bool) -> DecoderSpec:
    text.require(config, hidden_act="silu")
    kinds = text.layer_kinds(config, (_LINEAR, text.FULL))
    mixers = {kind: _mixer(config, kind) for kind in kinds}
    feed_forward: Sublayer
    if config.model_type == "qwen3_5_moe_text":  # it has no dense layers, and no size for them
        feed_forward = mixtures.checked(mixtures.qwen_mixture(config, renormalise=True, shared=True))
    else:
        text.require_positive(config, "intermediate_size")
        feed_forward = GatedMLP(config.hidden_size, config.intermediate_size)
    decoder = text.decoder_of(config, [BlockSpec(mixers[kind], feed_forward) for kind in kinds], tied)
    if config.model_type == "qwen3_next" and config.num_experts:
        mixture = mixtures.qwen_mixture(config, bool(config.norm_topk_prob), shared=True)
        decoder = mixtures.with_experts(decoder, config, mixture)
    return replace(decoder, centred_norms=True, is_stock=False)


def describe(config: Settings, parsed: Config, stored: Collection[str]) -> ModelSpec:
    decoder = decoder_spec(parsed, bool(parsed.tie_word_embeddings))
    spec = ModelSpec(config, decoder, tuple(text.decoder_weights(decoder)), companions=COMPANIONS)
    return spec if parsed.model_type == "qwen3_next" else towers.as_stored(spec, _SPELLINGS, stored)
