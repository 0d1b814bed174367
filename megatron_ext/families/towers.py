"""What the multimodal families share: table rows for encoder blocks, and the spellings of stored names.

Their tables are written with the names of a loaded Transformers model, and respelt for the files.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from megatron_ext.models.blocks.attention import Attention
from megatron_ext.models.blocks.base import BlockSpec
from megatron_ext.models.spec import DecoderSpec, ModelSpec, Spelling, TowerSpec, respell
from megatron_ext.models.weights import Part, Weight, linear_weights, plain
from megatron_ext.util.errors import InputError

ACTIVATIONS = ("gelu", "quick_gelu", "gelu_pytorch_tanh", "silu", "relu")


@dataclass(frozen=True)
class BlockNames:
    """A block's modules in Transformers."""

    prefix: str  # up to the block's number
    norms: tuple[str, str]
    qkv: tuple[str, ...]  # three, or one that holds all Q, all K, all V
    out: str
    up: tuple[str, ...]  # the gate first, if there is one
    down: str


def checked(tower: TowerSpec) -> TowerSpec:
    for activation in (tower.activation, tower.projector_activation):
        if activation not in (*ACTIVATIONS, "swiglu"):
            choices = ", ".join(ACTIVATIONS)
            raise InputError(f"activation {activation!r} is not implemented; use one of {choices}")
    sizes = tower.layers, tower.hidden, tower.heads, tower.intermediate_size
    if min(sizes) < 1 or tower.hidden % tower.heads:
        raise InputError(
            f"the {tower.name} tower's sizes must be positive, and its {tower.heads} heads must divide its "
            f"width of {tower.hidden}"
        )
    return tower


def norm(ours: str, theirs: str, tower: TowerSpec) -> Iterator[Weight]:
    for kind in ("weight",) if tower.rms_norm else ("weight", "bias"):
        yield plain(f"{ours}.{kind}", f"{theirs}.{kind}", tower.hidden)


def _block(tower: TowerSpec, names: BlockNames) -> Iterator[Weight]:
    hidden = tower.hidden
    inner = tower.intermediate_size
    sections = (hidden,) * 3 if len(names.qkv) == 1 else ()
    yield from norm("input_layernorm", names.norms[0], tower)
    qkv = dict.fromkeys(names.qkv, sum(sections) or hidden)
    weight, bias = linear_weights("linear_qkv", qkv, hidden, 0, bias=True, groups=tower.heads)
    if not tower.key_bias:
        bias = replace(bias, name="query_value_bias", parts=bias.parts[::2])
    yield from (replace(row, sections=sections) for row in (weight, bias))
    yield from linear_weights("linear_proj", {names.out: hidden}, hidden, 1, bias=True)
    yield from norm("pre_mlp_layernorm", names.norms[1], tower)
    yield from linear_weights("linear_fc1", dict.fromkeys(names.up, inner), hidden, 0, bias=True)
    yield from linear_weights("linear_fc2", {names.down: hidden}, inner, 1, bias=True)
    if tower.layer_scale:
        yield plain("attention_scale", "layer_scale1.lambda1", hidden)
        yield plain("mlp_scale", "layer_scale2.lambda1", hidden)


def block_weights(tower: TowerSpec, names: BlockNames, layers: range) -> Iterator[Weight]:
    for layer in layers:
        for weight in _block(tower, names):
            yield weight.under(f"{tower.name}.layers.{layer}.", f"{names.prefix}{layer}.")


def projector_weights(
    tower: TowerSpec, first: str, second: str, outputs: int, ours: str | None = None
) -> Iterator[Weight]:
    """`ours` is the prefix of one that is not the tower's last."""
    ours = ours or f"{tower.name}.projector."
    width = tower.projector_width
    bias = tower.projector_bias
    yield from linear_weights(f"{ours}linear_fc1", {first: width}, tower.hidden * tower.merge**2, 0, bias)
    yield from linear_weights(f"{ours}linear_fc2", {second: outputs}, width, 1, bias)


def with_mrope(decoder: DecoderSpec, axes: Sequence[int]) -> DecoderSpec:
    """`axes` tells for each rotary frequency whether it follows time, height or width."""

    def changed(block: BlockSpec) -> BlockSpec:
        mixer = block.mixer
        if not isinstance(mixer, Attention):
            return block
        return replace(block, mixer=replace(mixer, rotary=replace(mixer.rotary, axes=tuple(axes))))

    return replace(decoder, blocks=tuple(map(changed, decoder.blocks)))


def as_stored(spec: ModelSpec, spellings: Sequence[Spelling], stored: Collection[str]) -> ModelSpec:
    """Takes the spelling that fits most of `stored`; the first, if none is known."""
    names = [part.name for part in (*spec.parts, *spec.idle)] if stored else []
    spelling = max(spellings, key=lambda rules: sum(respell(name, rules) in stored for name in names))

    def respelt(parts: Sequence[Part]) -> tuple[Part, ...]:
        return tuple(Part(respell(part.name, spelling), part.shape, part.name) for part in parts)

    return replace(
        spec,
        weights=tuple(replace(weight, parts=respelt(weight.parts)) for weight in spec.weights),
        idle=respelt(spec.idle),
        head_name=respell(spec.head_name, spelling),
        loaded_head_name=spec.head_name,
        spellings=spellings,
    )
