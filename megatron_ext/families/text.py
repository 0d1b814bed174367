"""Qwen2, Qwen2.5, Qwen3 and Llama: one decoder, which differs in QKV biases and in norms on Q and K."""

from collections.abc import Collection, Iterator
from typing import Any

from megatron_ext.models.spec import EMBEDDING, HEAD, DecoderSpec, ModelSpec
from megatron_ext.models.weights import Part, Weight
from megatron_ext.util.errors import InputError

MODEL_TYPES = ("qwen2", "qwen3", "llama")

_FIXED = {
    "hidden_act": "silu",
    "attention_dropout": 0.0,
    "attention_bias": False,
    "mlp_bias": False,
    "is_causal": True,
}
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with each batch's length


def _rotary(config: Any, head_dim: int) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] not in _STATIC_ROPE:
        raise InputError(
            f"RoPE type {rope['rope_type']!r} is not implemented; use one of {', '.join(_STATIC_ROPE)}"
        )
    if (fraction := rope.get("partial_rotary_factor") or 1) != 1:
        raise InputError(f"partial_rotary_factor {fraction} is not implemented; only 1 is")
    if rope["rope_type"] == "default":
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
        scale = 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return tuple(frequencies.tolist()), float(scale)


def _longest(config: Any) -> int | None:
    """Within its first chunk, dual chunk attention is the ordinary kind. Transformers never reads the setting."""
    if not (chunks := getattr(config, "dual_chunk_attention_config", None)):
        return None
    sizes = [chunks.get(key) if isinstance(chunks, dict) else None for key in ("chunk_size", "local_size")]
    if not (isinstance(sizes[0], int) and isinstance(sizes[1], int)):
        raise InputError("dual_chunk_attention_config needs whole numbers for chunk_size and local_size")
    return sizes[0] - sizes[1]


def require(config: Any, **fixed: Any) -> None:
    """Refuses other values of settings of which only one is implemented."""
    for name, implemented in fixed.items():
        if (value := getattr(config, name, implemented)) != implemented:
            raise InputError(f"{name}={value!r} is not implemented; only {implemented!r} is")


def decoder_spec(config: Any, *, tied: bool) -> DecoderSpec:
    """Translates a Transformers text config, refusing whatever the decoder would not honour."""
    require(config, **_FIXED)
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise InputError("sliding-window attention is not implemented; set use_sliding_window to false")
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads
    sizes = (
        config.num_hidden_layers,
        config.hidden_size,
        config.intermediate_size,
        config.vocab_size,
        heads,
        kv_heads,
    )
    if min(sizes) < 1 or heads % kv_heads:
        raise InputError(f"sizes must be positive, and the {kv_heads} KV heads must divide the {heads} heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    frequencies, rotary_scale = _rotary(config, head_dim)
    return DecoderSpec(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        intermediate_size=config.intermediate_size,
        vocab_size=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        tied=tied,
        qkv_bias=config.model_type.startswith("qwen2"),
        qk_norm=config.model_type == "qwen3",
        frequencies=frequencies,
        rotary_scale=rotary_scale,
        longest=_longest(config),
    )


def _layer_weights(d: DecoderSpec, ours: str, theirs: str) -> Iterator[Weight]:
    def parts(kind: str, *trailing: int, **rows: int) -> tuple[Part, ...]:
        block = "mlp" if next(iter(rows)) in ("gate_proj", "down_proj") else "self_attn"
        return tuple(Part(f"{theirs}{block}.{name}.{kind}", (size, *trailing)) for name, size in rows.items())

    attention = f"{ours}self_attention."
    query = d.heads * d.head_dim
    key = d.kv_heads * d.head_dim
    qkv = {"q_proj": query, "k_proj": key, "v_proj": key}
    yield Weight(f"{ours}input_layernorm.weight", (Part(f"{theirs}input_layernorm.weight", (d.hidden,)),))
    yield Weight(f"{attention}linear_qkv.weight", parts("weight", d.hidden, **qkv), 0, "linear", d.kv_heads)
    if d.qkv_bias:
        yield Weight(f"{attention}linear_qkv.bias", parts("bias", **qkv), 0, groups=d.kv_heads)
    if d.qk_norm:
        yield Weight(f"{attention}q_layernorm.weight", parts("weight", q_norm=d.head_dim))
        yield Weight(f"{attention}k_layernorm.weight", parts("weight", k_norm=d.head_dim))
    yield Weight(f"{attention}linear_proj.weight", parts("weight", query, o_proj=d.hidden), 1, "linear")
    yield Weight(
        f"{ours}pre_mlp_layernorm.weight", (Part(f"{theirs}post_attention_layernorm.weight", (d.hidden,)),)
    )
    gate_up = parts("weight", d.hidden, gate_proj=d.intermediate_size, up_proj=d.intermediate_size)
    yield Weight(f"{ours}mlp.linear_fc1.weight", gate_up, 0, "linear")
    yield Weight(
        f"{ours}mlp.linear_fc2.weight", parts("weight", d.intermediate_size, down_proj=d.hidden), 1, "linear"
    )


def decoder_weights(d: DecoderSpec, body: str = "model.", head: str = "lm_head.weight") -> Iterator[Weight]:
    """`body` is the decoder's prefix in the Hugging Face files."""
    yield Weight(EMBEDDING, (Part(f"{body}embed_tokens.weight", (d.vocab_size, d.hidden)),), 0, "vocabulary")
    for layer in range(d.layers):
        yield from _layer_weights(d, f"decoder.layers.{layer}.", f"{body}layers.{layer}.")
    yield Weight("decoder.final_layernorm.weight", (Part(f"{body}norm.weight", (d.hidden,)),))
    if not d.tied:
        yield Weight(HEAD, (Part(head, (d.vocab_size, d.hidden)),), 0, "vocabulary")


def describe(config: dict[str, Any], parsed: Any, stored: Collection[str]) -> ModelSpec:
    decoder = decoder_spec(parsed, tied=bool(parsed.tie_word_embeddings))
    return ModelSpec(config, decoder, tuple(decoder_weights(decoder)))
