"""What passes from one pipeline stage to the next. If it is more than the text, all of it goes in one flat tensor."""

from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from megatron_ext.data.batch.microbatch import Microbatch
from megatron_ext.models.config import text_shape
from megatron_ext.models.spec import ModelSpec
from megatron_ext.parallel.mcore import TransformerConfig

Shape = tuple[int, ...]


@dataclass
class Flow:
    """A microbatch on its way through the model."""

    text: Tensor  # [this rank's tokens, B, H]
    rows: Tensor | None = None  # [N, 1, the tower's width], within a tower
    # DeepStack: features [F, H] from the vision tower's blocks, by the decoder layer that has yet to add them
    deep: dict[int, Tensor] = field(default_factory=dict)


class Boundary:
    """The cut before one of `ModelSpec.units`. Its sizes follow from the microbatch, so both sides know them."""

    def __init__(self, spec: ModelSpec, unit: int, batch: Microbatch, config: TransformerConfig) -> None:
        stack, layer = spec.units[unit]
        self.text = text_shape(batch, config)
        self.rows: Shape | None = None
        self.deep: dict[int, Shape] = {}
        for tower in (tower for tower in spec.towers if tower.name in batch.towers):
            media = batch.towers[tower.name]
            if tower.name == stack and layer > 0:
                self.rows = len(media.identities), 1, tower.hidden
            features = sum(item.features(tower.name) for item in media.items)
            for target, source in spec.deepstack(tower).items():
                if spec.units.index((tower.name, source)) < unit <= spec.units.index(("decoder", target)):
                    self.deep[target] = features, spec.decoder.hidden

    @property
    def _shapes(self) -> list[Shape]:
        return [self.text, *filter(None, [self.rows]), *self.deep.values()]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.text if len(self._shapes) == 1 else (sum(map(prod, self._shapes)), 1, 1)

    def pack(self, flow: Flow) -> Tensor:
        others = [*([] if flow.rows is None else [flow.rows]), *(flow.deep[layer] for layer in self.deep)]
        return (
            torch.cat([part.flatten() for part in (flow.text, *others)]).view(self.shape)
            if others
            else flow.text
        )

    def unpack(self, received: Tensor) -> Flow:
        shapes = self._shapes
        if len(shapes) == 1:
            return Flow(received)
        pieces = received.flatten().split([prod(shape) for shape in shapes])
        text, *others = (piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True))
        rows = others.pop(0) if self.rows else None
        return Flow(text, rows, dict(zip(self.deep, others, strict=True)))
