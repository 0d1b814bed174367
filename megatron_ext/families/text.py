"""Qwen2, Qwen2.5, Qwen3 and Llama: one decoder, which differs in QKV biases and in norms on Q and K."""

from collections.abc import Collection, Iterator

from megatron_ext.models.blocks.attention import Attention
from megatron_ext.models.blocks.base import BlockSpec
from megatron_ext.models.blocks.gated_mlp import GatedMLP
from megatron_ext.models.spec import EMBEDDING, HEAD, DecoderSpec, ModelSpec
from megatron_ext.models.weights import Part, Weight, plain
from megatron_ext.util.configs import Config, Settings
from megatron_ext.util.errors import InputError

# What each model type's attention has beyond Llama's.
ATTENTION = {"qwen2": {"qkv_bias": True}, "qwen3": {"qk_norm": True}, "llama": {}}
MODEL_TYPES = tuple(ATTENTION)

_FIXED = {
    "hidden_act": "silu",
    "attention_dropout": 0.0,
    "attention_bias": False,
    "mlp_bias": False,
    "is_causal": True,
}
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with each batch's length


def _rotary(config: Config, head_dim: int) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] not in _STATIC_ROPE:
        choices = ", ".join(_STATIC_ROPE)
        raise InputError(f"RoPE type {rope['rope_type']!r} is not implemented; use one of {choices}")
    if (fraction := rope.get("partial_rotary_factor") or 1) != 1:
        raise InputError(f"partial_rotary_factor {fraction} is not implemented; only 1 is")
    if rope["rope_type"] == "default":
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
        scale = 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return tuple(frequencies.tolist()), float(scale)


def _longest(config: Config) -> int | None:
    """Within its first chunk, dual chunk attention is the ordinary kind. Transformers never reads the setting."""
    if not (chunks := getattr(config, "dual_chunk_attention_config", None)):
        return None
    sizes = [chunks.get(key) if isinstance(chunks, dict) else None for key in ("chunk_size", "local_size")]
    if not (isinstance(sizes[0], int) and isinstance(sizes[1], int)):
        raise InputError("dual_chunk_attention_config needs whole numbers for chunk_size and local_size")
    return sizes[0] - sizes[1]


def _padding_id(config: Config) -> int | None:
    """`nn.Embedding` counts a negative one from the end."""
    number = getattr(config, "pad_token_id", None)
    return number + config.vocab_size if number is not None and number < 0 else number


def require(config: Config, **fixed: object) -> None:
    """Refuses other values of settings of which only one is implemented."""
    for name, implemented in fixed.items():
        if (value := getattr(config, name, implemented)) != implemented:
            raise InputError(f"{name}={value!r} is not implemented; only {implemented!r} is")


def decoder_spec(config: Config, tied: bool, qkv_bias: bool = False, qk_norm: bool = False) -> DecoderSpec:
    """Translates a Transformers text config, refusing whatever the decoder would not honour."""
    require(config, **_FIXED)
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise InputError("sliding-window attention is not implemented; set use_sliding_window to false")
    hidden = config.hidden_size
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads
    sizes = config.num_hidden_layers, hidden, config.intermediate_size, config.vocab_size, heads, kv_heads
    if min(sizes) < 1 or heads % kv_heads:
        raise InputError(f"sizes must be positive, and the {kv_heads} KV heads must divide the {heads} heads")
    head_dim = getattr(config, "head_dim", None) or hidden // heads
    frequencies, rotary_scale = _rotary(config, head_dim)
    attention = Attention(hidden, heads, kv_heads, head_dim, config.rms_norm_eps, qkv_bias, qk_norm)
    block = BlockSpec(attention, GatedMLP(hidden, config.intermediate_size))
    return DecoderSpec(
        blocks=(block,) * config.num_hidden_layers,
        hidden=hidden,
        vocab_size=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        tied=tied,
        frequencies=frequencies,
        rotary_scale=rotary_scale,
        longest=_longest(config),
        padding_id=_padding_id(config),
    )


def decoder_weights(d: DecoderSpec, body: str = "model.", head: str = "lm_head.weight") -> Iterator[Weight]:
    """`body` is the decoder's prefix in the Hugging Face files."""
    yield Weight(EMBEDDING, (Part(f"{body}embed_tokens.weight", (d.vocab_size, d.hidden)),), 0, "vocabulary")
    for layer, block in enumerate(d.blocks):
        for weight in block.weights(d.hidden):
            yield weight.under(f"decoder.layers.{layer}.", f"{body}layers.{layer}.")
    yield plain("decoder.final_layernorm.weight", f"{body}norm.weight", d.hidden)
    if not d.tied:
        yield Weight(HEAD, (Part(head, (d.vocab_size, d.hidden)),), 0, "vocabulary")


def describe(config: Settings, parsed: Config, stored: Collection[str]) -> ModelSpec:
    decoder = decoder_spec(parsed, bool(parsed.tie_word_embeddings), **ATTENTION[parsed.model_type])
    return ModelSpec(config, decoder, tuple(decoder_weights(decoder)))
