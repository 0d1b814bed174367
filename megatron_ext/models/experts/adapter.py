"""LoRA on a rank's experts: an A and a B for each projection of each expert, run as two grouped matmuls."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_ext.kernels import ops
from megatron_ext.models.lora_spec import EXPERT_FACTORS, LoraSpec
from megatron_ext.models.weights import Weight

_WIDTH_MULTIPLE = 8  # a GPU's grouped matmul needs rows of whole 16-byte words


class ExpertAdapter(nn.Module):
    """Each factor is one parameter, with its parts in the order of the base weight's.

    Matmuls use joined copies, which `join` renews: A [experts, width, in] and a block-diagonal B [experts, out, width].
    """

    def __init__(
        self, spec: LoraSpec, weight: Weight, base: Tensor, group: ProcessGroup | None = None
    ) -> None:
        super().__init__()
        ranks = group.size() if group else 1
        self.spec = spec
        self.skipped = False
        self.parts = len(weight.parts) // weight.experts  # of one expert
        self.experts = weight.experts // ranks
        (rows,) = spec.factor_rows(weight)
        self.factors: tuple[Tensor, ...] = tuple(
            nn.Parameter(base.new_empty(row.local_shape(ranks))) for row in rows
        )
        self.a, self.b = (nn.ParameterDict({EXPERT_FACTORS: factor}) for factor in self.factors)
        used = self.parts * spec.rank
        width = used + -used % _WIDTH_MULTIPLE
        self.matrices = (
            base.new_zeros(self.experts, width, base.shape[1]),
            base.new_zeros(self.experts, len(base) // self.experts, width),
        )

    def _blocks(self, a: Tensor, b: Tensor) -> list[Tensor]:
        """Where the factors lie in joined matrices: [experts, parts * rank, in] and [experts, parts, out, rank]."""
        used = self.parts * self.spec.rank
        grid = b[..., :used].unflatten(2, (self.parts, -1)).unflatten(1, (self.parts, -1))
        return [a[:, :used], grid.diagonal(dim1=1, dim2=3).movedim(-1, 1)]

    @torch.no_grad()
    def join(self) -> None:
        for block, factor in zip(self._blocks(*self.matrices), self.factors, strict=True):
            block.copy_(factor.view(block.shape))

    @torch.no_grad()
    def update(self) -> Tensor:
        """What this adapter adds to the base weight, in fp32. Each part's product is formed as a merge forms it."""
        count = self.experts * self.parts
        pairs = zip(*(factor.float().chunk(count) for factor in self.factors), strict=True)
        return torch.cat([self.spec.scale * (b @ a) for a, b in pairs])

    def is_zero(self) -> bool:
        """It runs no collective, so ranks need not agree."""
        return not self.factors[1].any()

    # The rest is `kernels.experts.GroupedTerm`.

    def add_output(self, y: Tensor, x: Tensor, ends: Tensor) -> Tensor:
        a, b = self.matrices
        low = ops.backend.grouped_matmul(x, a.mT, ends)
        y.add_(ops.backend.grouped_matmul(low, b.mT, ends), alpha=self.spec.scale)
        return low

    def add_gradients(self, dx: Tensor | None, x: Tensor, low: Tensor, dy: Tensor, ends: Tensor) -> None:
        a, b = self.matrices
        dlow = ops.backend.grouped_matmul(dy, b, ends)
        if dx is not None:
            dx.add_(ops.backend.grouped_matmul(dlow, a, ends), alpha=self.spec.scale)
        da, db = (torch.zeros_like(matrix, dtype=torch.float32) for matrix in self.matrices)
        ops.backend.add_grouped_products(da, dlow, x, ends)
        ops.backend.add_grouped_products(db, dy, low, ends)
        for block, factor in zip(self._blocks(da, db), self.factors, strict=True):
            vars(factor)["main_grad"].view(block.shape).add_(block, alpha=self.spec.scale)
