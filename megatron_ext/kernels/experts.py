"""The two operations of an expert layer: moving rows to and from their experts, and a linear layer for each expert.

Rows are [rows, channels], expert by expert. `ends` is [experts], int32: where each expert's rows stop.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from megatron_ext.kernels import ops
from megatron_ext.kernels.gradients import AutogradContext, gradient_placeholder
from megatron_ext.kernels.linear import dense
from megatron_ext.kernels.packed import PackedWeight


@dataclass(frozen=True)
class Shuffle:
    """Gives each input row one or more places. Both directions only gather, so sums have a fixed order."""

    order: Tensor  # [places]: the flat index, in `places`, of what is at each place
    sources: Tensor  # [places]: the input row at each
    places: Tensor  # [input rows, copies]

    @classmethod
    def sorting(cls, keys: Tensor) -> "Shuffle":
        """`keys` is [input rows, copies]. Places are in the order of the keys, and then of the rows."""
        order = keys.flatten().argsort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        copies = keys.shape[1]
        return cls(order, order // copies if copies > 1 else order, places.view(keys.shape))

    def spread(self, x: Tensor) -> Tensor:
        return _Gather.apply(x, self.sources[:, None], self.places)

    def reorder(self, values: Tensor) -> Tensor:
        """Takes one number for each copy."""
        return _Gather.apply(values, self.order[:, None], self.places.view(-1, 1))

    def collect(self, rows: Tensor) -> Tensor:
        """For each input row, the sum of what is at its places."""
        return _Gather.apply(rows, self.places, self.sources[:, None])


def _gathered(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids[:, 0]) if ids.shape[1] == 1 else ops.backend.sum_rows(table, ids)


class _Gather(torch.autograd.Function):
    """`table[ids].sum(1)`, where `inverse` has the results that each row of the table goes into."""

    @staticmethod
    def forward(ctx: AutogradContext, table: Tensor, ids: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _gathered(table, ids)

    @staticmethod
    def backward(ctx: AutogradContext, dy: Tensor) -> tuple[Tensor, None, None]:
        return _gathered(dy, ctx.saved_tensors[0]), None, None


class GroupedTerm(Protocol):
    """As `kernels.linear.LowRankTerm`, with factors for each expert."""

    @property
    def factors(self) -> tuple[Tensor, ...]: ...

    def add_output(self, y: Tensor, x: Tensor, ends: Tensor) -> Tensor:
        """Adds the term to y, and returns the rank-sized activation that backward needs."""

    def add_gradients(self, dx: Tensor | None, x: Tensor, low: Tensor, dy: Tensor, ends: Tensor) -> None:
        """Into dx, and into each factor's `main_grad`."""


def _by_expert(weight: Tensor, ends: Tensor) -> Tensor:
    return weight.view(len(ends), -1, weight.shape[1])


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        weight: Tensor | PackedWeight,
        ends: Tensor,
        term: GroupedTerm | None,
        *factors: Tensor,
    ) -> Tensor:
        y = ops.backend.grouped_matmul(x, _by_expert(dense(weight), ends).mT, ends)
        low = term.add_output(y, x, ends) if term else None
        ctx.save_for_backward(x if term or ctx.needs_input_grad[1] else None, low, ends)
        ctx.layer = weight, term
        return y

    @staticmethod
    def backward(ctx: AutogradContext, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, low, ends = ctx.saved_tensors
        weight, term = ctx.layer
        needs_dx, needs_dweight = ctx.needs_input_grad[:2]
        dy = dy.contiguous()
        dx = ops.backend.grouped_matmul(dy, _by_expert(dense(weight), ends), ends) if needs_dx else None
        dweight = None
        if needs_dweight:
            ops.backend.add_grouped_products(_by_expert(weight.main_grad, ends), dy, x, ends)
            dweight = gradient_placeholder(weight)
        dfactors = []
        if term:
            term.add_gradients(dx, x, low, dy, ends)
            dfactors = [gradient_placeholder(factor) for factor in term.factors]
        return dx, dweight, None, None, *dfactors


def grouped_linear(
    x: Tensor, weight: Tensor | PackedWeight, ends: Tensor, term: GroupedTerm | None = None
) -> Tensor:
    """`weight` is [experts * outputs, inputs]. Its gradient is added to its `main_grad`."""
    return _GroupedLinear.apply(x, weight, ends, term, *(term.factors if term else ()))
