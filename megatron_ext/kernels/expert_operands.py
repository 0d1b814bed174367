"""What the operations of an expert layer take, beside plain tensors."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """The rows of `table` at `sources`, or all of them. A kernel may read them in place, with no copy."""

    table: Tensor
    sources: Tensor | None = None

    def __len__(self) -> int:
        return len(self.table if self.sources is None else self.sources)

    @cached_property
    def gathered(self) -> Tensor:
        """Return the rows as one tensor, which lives as long as this object does."""
        return self.table if self.sources is None else self.table.index_select(0, self.sources)


@dataclass(frozen=True)
class GroupedTerm:
    """LoRA's term on one projection of a rank's experts: scale * B A for each part of each expert.

    The parts are the gate and up projections, or the down projection alone. Matmuls see a factor as blocks
    [experts, blocks, height, width], which stand for one block-diagonal matrix for each expert.
    """

    factors: tuple[Tensor, ...]  # A [experts * parts * rank, in] and B [experts * parts * out, rank]
    experts: int
    parts: int
    scale: float

    @property
    def rank(self) -> int:
        return self.factors[1].shape[1]

    @property
    def a(self) -> Tensor:
        """Return A as one block, since all parts read the same input."""
        return self.factors[0].view(self.experts, 1, self.parts * self.rank, -1)

    @property
    def b(self) -> Tensor:
        """Return B as a block for each part."""
        return self.factors[1].view(self.experts, self.parts, -1, self.rank)

    @property
    def gradients(self) -> "GroupedTerm":
        """Return the factors' `main_grad` in the same form."""
        totals = tuple(vars(factor)["main_grad"] for factor in self.factors)
        return GroupedTerm(totals, self.experts, self.parts, self.scale)


Terms = tuple[GroupedTerm | None, GroupedTerm | None]  # of the projections before and after SwiGLU
