"""What Partial LoRA adds to one fused linear layer."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_ext.models.linear import Linear, column_linear, row_linear, whole_linear
from megatron_ext.models.weights import Weight
from megatron_ext.parallel.mcore import TransformerConfig


class PartialTerm(nn.Module):
    """B A x for each part. Between the two factors a rank has every channel of its own tokens, and masks those."""

    def __init__(self, config: TransformerConfig, group: ProcessGroup, weight: Weight, rank: int) -> None:
        super().__init__()
        self.factors: list[tuple[Linear, Linear]] = []
        for outputs, inputs in (part.shape for part in weight.parts):
            if weight.axis == 0:
                pair = (
                    whole_linear(config, inputs, rank),
                    column_linear(config, group, rank, outputs, bias=False),
                )
                self.factors.append(pair)
            else:
                self.factors.append(
                    (row_linear(config, group, inputs, rank), whole_linear(config, rank, outputs))
                )
        self.a, self.b = (nn.ModuleList(each) for each in zip(*self.factors, strict=True))

    def forward(self, y: Tensor, x: Tensor, is_image: Tensor | None) -> Tensor:
        """Adds to the layer's output. Without images it runs only to train: overlapped reduction waits for that."""
        if is_image is None and not (self.training and self.factors[0][0].weight.requires_grad):
            return y
        mask = 0 if is_image is None else is_image
        terms = [b.project(a.project(x) * mask) for a, b in self.factors]
        return y + (torch.cat(terms, -1) if len(terms) > 1 else terms[0])
