"""What a model is, apart from how it is spread over ranks. Needs only `config.json`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from megatron_ext.data.media.modalities import Tower
from megatron_ext.models.weights import Part, Weight
from megatron_ext.util.errors import InputError
from megatron_ext.util.installation import transformers_before

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
Spelling = Sequence[tuple[str, str]]  # patterns and replacements that turn one name of a tensor into another


def respell(name: str, spelling: Spelling) -> str:
    for pattern, replacement in spelling:
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class DecoderSpec:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    norm_eps: float
    tied: bool
    qkv_bias: bool
    qk_norm: bool
    frequencies: tuple[float, ...]  # rotary, one for each pair of a head's channels
    rotary_scale: float  # multiplies cos and sin (YaRN)
    rotary_sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies follow time, height and width
    longest: int | None = None  # tokens; beyond them the model is served with another kind of attention

    @property
    def layer_matmul_size(self) -> int:
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate_size)


@dataclass(frozen=True)
class TowerSpec:
    """An encoder: a stem, pre-norm blocks with two-way attention, and a projector to the decoder's width."""

    name: Tower
    stem: Literal["qwen", "clip", "dinov2", "whisper"]
    layers: int  # that run; LLaVA leaves out the last
    hidden: int
    heads: int
    intermediate_size: int
    activation: str  # "swiglu" is gated
    norm_eps: float
    projector_width: int  # between its two layers; 0 if it has one
    rms_norm: bool = False
    key_bias: bool = True
    rope_theta: float | None = None
    merge: int = 1  # the projector joins merge x merge rows
    window: int = 0  # attention's reach: merged patches along a side, or audio rows; 0 is a whole slice
    global_layers: tuple[int, ...] = ()  # that attend over a whole slice in spite of `window`
    projector_activation: str = "gelu"
    projector_bias: bool = True

    @property
    def layer_matmul_size(self) -> int:
        return self.hidden * (
            4 * self.hidden + (3 if self.activation == "swiglu" else 2) * self.intermediate_size
        )


class Unit(NamedTuple):
    """What a pipeline cut cannot divide. A tower's first block brings its stem, and its last the projector."""

    stack: str  # vision, audio or decoder
    layer: int

    def __str__(self) -> str:
        return f"{self.stack}.{self.layer}"


@dataclass(frozen=True)
class ModelSpec:
    config: dict[str, Any] = field(repr=False)  # config.json as the user has it
    decoder: DecoderSpec
    weights: tuple[Weight, ...] = field(repr=False)  # a tied model has no HEAD row
    head_name: str = "lm_head.weight"  # the Hugging Face name, which a tied model may store as well
    towers: tuple[TowerSpec, ...] = ()
    # Tensors that training never reads, and that an export carries through: those inside the model, such as
    # LLaVA's last vision block, and those under the prefixes of other models, such as Omni's talker.
    idle: tuple[Part, ...] = field(default=(), repr=False)
    companions: tuple[str, ...] = ()
    loaded_head_name: str = "lm_head.weight"
    # Loaded names are those of today's Transformers, in checkpoints too. Releases before `renamed_in` differ.
    renamed_in: str | None = None
    older_spelling: Spelling = field(default=(), repr=False)
    spellings: Sequence[Spelling] = field(default=(), repr=False)  # of every release, which adapters may have
    served_spelling: Spelling = field(default=(), repr=False)  # if vLLM finds adapters only under other names

    def installed_name(self, loaded_name: str) -> str:
        """Of a tensor or a module, in a model that the installed Transformers has loaded."""
        is_older = self.renamed_in and transformers_before(self.renamed_in)
        return respell(loaded_name, self.older_spelling) if is_older else loaded_name

    def carries(self, name: str) -> bool:
        return name.startswith(self.companions) or any(part.name == name for part in self.idle)

    @cached_property
    def units(self) -> tuple[Unit, ...]:
        """The whole model as one chain. A pipeline stage is a range of it."""
        stacks = [*((tower.name, tower.layers) for tower in self.towers), ("decoder", self.decoder.layers)]
        return tuple(Unit(stack, layer) for stack, layers in stacks for layer in range(layers))

    def layers_in(self, units: range, stack: str) -> range:
        """Those of a stack's layers that lie in a range of `self.units`."""
        layers = [unit.layer for unit in self.units[units.start : units.stop] if unit.stack == stack]
        return range(layers[0], layers[-1] + 1) if layers else range(0)

    def unit_of(self, weight: Weight) -> int:
        """Where a row of the table, or of its adapters' table, lives in `self.units`."""
        stack, inner, *rest = weight.name.split(".")
        if inner == "layers":
            return self.units.index(Unit(stack, int(rest[0])))
        own = [index for index, unit in enumerate(self.units) if unit.stack == stack]
        if not own:
            return 0 if weight.name == EMBEDDING else len(self.units) - 1
        return own[0] if inner == "stem" else own[-1]

    @property
    def embedding(self) -> Weight:
        return next(weight for weight in self.weights if weight.name == EMBEDDING)

    @property
    def parts(self) -> list[Part]:
        return [part for weight in self.weights for part in weight.parts]

    @property
    def size(self) -> int:
        return sum(weight.size for weight in self.weights)

    def check_tp(self, tp: int) -> None:
        sizes = {"KV heads": self.decoder.kv_heads, "MLP channels": self.decoder.intermediate_size}
        for tower in self.towers:
            sizes |= {
                f"{tower.name} heads": tower.heads,
                f"{tower.name} MLP channels": tower.intermediate_size,
            }
            if tower.projector_width:
                sizes[f"{tower.name} projector channels"] = tower.projector_width
        usable = [
            n for n in range(1, min(sizes.values()) + 1) if all(size % n == 0 for size in sizes.values())
        ]
        for name, size in sizes.items():
            if size % tp:
                raise InputError(
                    f"--tp {tp} cannot split the model's {size} {name}; use one of {usable}, or --pp"
                )
