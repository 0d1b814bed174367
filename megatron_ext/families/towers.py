"""What the multimodal families share: table rows for encoder blocks, and the spellings of stored names.

Their tables are written with the names of a loaded Transformers model, and respelt for the files.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from megatron_ext.models.spec import ModelSpec, Spelling, TowerSpec, respell
from megatron_ext.models.weights import Part, Weight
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
            raise InputError(
                f"activation {activation!r} is not implemented; use one of {', '.join(ACTIVATIONS)}"
            )
    if (
        min(tower.layers, tower.hidden, tower.heads, tower.intermediate_size) < 1
        or tower.hidden % tower.heads
    ):
        raise InputError(
            f"the {tower.name} tower's sizes must be positive, and its {tower.heads} heads must divide its "
            f"width of {tower.hidden}"
        )
    return tower


def plain(ours: str, theirs: str, *shape: int) -> Weight:
    return Weight(ours, (Part(theirs, shape),))


def norm(ours: str, theirs: str, tower: TowerSpec) -> Iterator[Weight]:
    for kind in ("weight",) if tower.rms_norm else ("weight", "bias"):
        yield plain(f"{ours}.{kind}", f"{theirs}.{kind}", tower.hidden)


def linear(
    ours: str, theirs: Sequence[str], outputs: int, inputs: int, axis: int | None, bias: bool = True
) -> Iterator[Weight]:
    yield Weight(
        f"{ours}.weight", tuple(Part(f"{t}.weight", (outputs, inputs)) for t in theirs), axis, "linear"
    )
    if bias:
        parts = tuple(Part(f"{t}.bias", (outputs,)) for t in theirs)
        yield Weight(f"{ours}.bias", parts, 0 if axis == 0 else None)


def block_weights(tower: TowerSpec, names: BlockNames, layers: range) -> Iterator[Weight]:
    hidden = tower.hidden
    sections = 3 // len(names.qkv)
    for layer in layers:
        ours = f"{tower.name}.layers.{layer}."
        theirs = f"{names.prefix}{layer}."
        yield from norm(f"{ours}input_layernorm", theirs + names.norms[0], tower)
        weight, bias = linear(
            f"{ours}linear_qkv", [theirs + n for n in names.qkv], sections * hidden, hidden, 0
        )
        if not tower.key_bias:
            bias = replace(bias, name=f"{ours}query_value_bias", parts=bias.parts[::2])
        yield from (replace(row, groups=tower.heads, sections=sections) for row in (weight, bias))
        yield from linear(f"{ours}linear_proj", [theirs + names.out], hidden, hidden, 1)
        yield from norm(f"{ours}pre_mlp_layernorm", theirs + names.norms[1], tower)
        yield from linear(
            f"{ours}linear_fc1", [theirs + n for n in names.up], tower.intermediate_size, hidden, 0
        )
        yield from linear(f"{ours}linear_fc2", [theirs + names.down], hidden, tower.intermediate_size, 1)
        if tower.stem == "dinov2":
            yield plain(f"{ours}attention_scale", f"{theirs}layer_scale1.lambda1", hidden)
            yield plain(f"{ours}mlp_scale", f"{theirs}layer_scale2.lambda1", hidden)


def projector_weights(tower: TowerSpec, first: str, second: str, outputs: int) -> Iterator[Weight]:
    ours = f"{tower.name}.projector."
    width = tower.projector_width
    bias = tower.projector_bias
    yield from linear(f"{ours}linear_fc1", [first], width, tower.hidden * tower.merge**2, 0, bias)
    yield from linear(f"{ours}linear_fc2", [second], outputs, width, 1, bias)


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
