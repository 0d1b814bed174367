"""What a model is, apart from how it is spread over ranks. Needs only `config.json`."""

from dataclasses import dataclass, field
from typing import Any

from megatron_ext.errors import InputError
from megatron_ext.models.weights import Part, Weight

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"


@dataclass(frozen=True)
class DecoderSpec:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    vocabulary: int
    norm_eps: float
    tied: bool
    qkv_bias: bool
    qk_norm: bool
    frequencies: tuple[float, ...]  # rotary, one for each pair of a head's channels
    rotary_scale: float  # multiplies cos and sin (YaRN)

    @property
    def layer_matmul_size(self) -> int:
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_width + 3 * self.mlp_width)


@dataclass(frozen=True)
class ModelSpec:
    config: dict[str, Any] = field(repr=False)  # config.json as the user has it
    decoder: DecoderSpec
    weights: tuple[Weight, ...] = field(repr=False)  # a tied model has no HEAD row
    head_name: str = "lm_head.weight"  # the Hugging Face name, which a tied model may store as well

    @property
    def parts(self) -> list[Part]:
        return [part for weight in self.weights for part in weight.parts]

    @property
    def size(self) -> int:
        return sum(weight.size for weight in self.weights)

    def check_tp(self, tp: int) -> None:
        sizes = {"KV heads": self.decoder.kv_heads, "MLP channels": self.decoder.mlp_width}
        usable = [
            n for n in range(1, min(sizes.values()) + 1) if all(size % n == 0 for size in sizes.values())
        ]
        for name, size in sizes.items():
            if size % tp:
                raise InputError(
                    f"--tp {tp} cannot split the model's {size} {name}; use one of {usable}, or --pp"
                )
