"""How megatron-core names the rows of the weight table, and how TP splits them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from megatron_ext.models.blocks.base import NORMS
from megatron_ext.models.spec import ModelSpec
from megatron_ext.models.weights import Weight

LAYERS = "decoder.layers."
CARRIED = "carried"  # the stem of the safetensors that hold what no parameter does, such as Omni's talker
FINAL_NORM = "decoder.final_layernorm.weight"


class Name(NamedTuple):
    """A parameter's name, with its decoder layer's number apart."""

    layer: int | None
    rest: str

    @classmethod
    def parse(cls, name: str) -> "Name":
        """Takes local or Transformer Engine names, and gives the local one."""
        match = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name)
        if not match:
            return cls(None, name)
        fused = re.fullmatch(r"(self_attention|mlp)\.\w+\.layer_norm_weight", match[2])
        return cls(int(match[1]), NORMS[fused[1]] if fused else match[2])

    def in_engine(self, spec: ModelSpec) -> "Name":
        """Transformer Engine fuses each norm into the linear layer that follows it."""
        if self.layer is not None:
            for module, sublayer in spec.decoder.blocks[self.layer].sublayers.items():
                if self.rest == NORMS[module] and sublayer.norm_fused_into:
                    return Name(self.layer, f"{module}.{sublayer.norm_fused_into}.layer_norm_weight")
        return self

    def spelt(self, first_layer: int = 0) -> str:
        """With layers numbered from `first_layer`, as a pipeline stage has them."""
        return self.rest if self.layer is None else f"{LAYERS}{self.layer - first_layer}.{self.rest}"

    def stacked(self, spec: ModelSpec) -> str:
        """The `torch_dist` key: one tensor holds every layer, under Transformer Engine's name."""
        return self.rest if self.layer is None else LAYERS + self.in_engine(spec).rest


def shard_runs(weight: Weight, length: int, rank: int, tp: int) -> Iterator[tuple[int, int, int]]:
    """(start in the shard, start in the whole, size) along the TP axis, for a shard that is `length` long.

    A shard is one run of the whole parameter, unless it has a slice of each part in turn (gate, then up).
    """
    total = sum(part.shape[0] for part in weight.parts)
    by_part = len(weight.parts) > 1 and weight.groups is None and length * tp == total
    start = 0
    for size in [part.shape[0] // tp for part in weight.parts] if by_part else [length]:
        yield start, start * tp + rank * size, size
        start += size
