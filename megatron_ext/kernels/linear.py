"""Run a linear layer as one autograd function, with its bias, its LoRA term, and its input's TP collectives.

Weight gradients are added to `main_grad` by the matmul that forms them, while the input gradient is on its way
between the TP ranks. LoRA's term is written first and the base matmul adds to it, which spares a pass over the result.
The only other tensors written in place are `y` and `dx`, before autograd has seen them.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.kernels import ops
from megatron_ext.kernels.gradients import AutogradContext, deliver, gradient_placeholder
from megatron_ext.kernels.packed import PackedWeight
from megatron_ext.kernels.unaligned import add_product, add_weight_gradient, product

PendingResult = tuple[Tensor, dist.Work | None]  # a result, and what to wait for before it is read


@dataclass(frozen=True)
class SharedInput:
    """A shared input gathers a column-parallel layer's input [tokens, channels] over TP, and sums its gradient."""

    group: dist.ProcessGroup
    by_token: bool  # sequence parallelism: each rank holds its share of the tokens

    def start_gather(self, local: Tensor) -> PendingResult:
        if not self.by_token:
            return local, None
        whole = local.new_empty(len(local) * self.group.size(), local.shape[1])
        return whole, dist.all_gather_into_tensor(whole, local.contiguous(), self.group, async_op=True)

    def start_sum(self, term: Tensor) -> PendingResult:
        term = term.contiguous()
        if not self.by_token:
            return term, dist.all_reduce(term, group=self.group, async_op=True)
        local = term.new_empty(len(term) // self.group.size(), term.shape[1])
        return local, dist.reduce_scatter_tensor(local, term, group=self.group, async_op=True)


def finished(pending: PendingResult) -> Tensor:
    result, work = pending
    if work is not None:
        work.wait()
    return result


class LowRankTerm(Protocol):
    """A low-rank term is added to a layer's output. All its tensors are [tokens, channels], and autograd is off."""

    @property
    def factors(self) -> tuple[Tensor, ...]: ...

    def low(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        """Return the low-rank activation x A^T, which backward needs too."""

    def output(self, low: Tensor, bias: Tensor | None, dropout_keys: Tensor | None) -> Tensor:
        """Return the LoRA term, computed from `low` = x A^T, plus the layer's bias, in a new tensor."""

    def low_gradient(self, dy: Tensor) -> Tensor:
        """Return the gradient of LoRA's low-rank activation x A^T, given the gradient of the layer's output."""

    def input_gradient(self, dlow: Tensor, dropout_keys: Tensor | None) -> Tensor:
        """Return the low-rank term's share of the input's gradient, in a new tensor."""

    def add_factor_gradients(
        self, x: Tensor, low: Tensor, dlow: Tensor, dy: Tensor, dropout_keys: Tensor | None
    ) -> None:
        """Add each factor's gradient to its `main_grad`."""


def dense(weight: Tensor | PackedWeight) -> Tensor:
    """Return a weight as a dense matrix for one matmul. Backward dequantizes again, so no copy is kept."""
    if not isinstance(weight, PackedWeight):
        return weight
    values = ops.backend.dequantize(weight)
    for update in weight.updates:
        update.add_to(values)
    return values


def _weight_gradient(weight: Tensor, dy: Tensor, x: Tensor) -> Tensor | None:
    if not hasattr(weight, "main_grad"):
        return ops.backend.matmul(dy.t(), x)
    add_weight_gradient(weight.main_grad, dy, x)
    return gradient_placeholder(weight)


def _project(
    local: Tensor,
    weight: Tensor | PackedWeight | None,
    bias: Tensor | None,
    shared: SharedInput | None,
    term: LowRankTerm | None,
    dropout_keys: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Return a layer's output, and its term's low-rank activation if it has one."""
    rows = finished(shared.start_gather(local)) if shared else local
    if not term:
        assert weight is not None
        return product(rows, dense(weight).t(), bias), None
    low = term.low(rows, dropout_keys)
    y = term.output(low, bias, dropout_keys)
    if weight is not None:
        add_product(y, rows, dense(weight).t())
    return y, low


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        local: Tensor,
        weight: Tensor | PackedWeight | None,
        bias: Tensor | None,
        shared: SharedInput | None,
        term: LowRankTerm | None,
        dropout_keys: Tensor | None,
        *factors: Tensor,
    ) -> Tensor:
        y, low = _project(local, weight, bias, shared, term, dropout_keys)
        # Under sequence parallelism only this rank's tokens are kept, and backward gathers them again.
        ctx.save_for_backward(local if term or ctx.needs_input_grad[1] else None, low)
        ctx.layer = weight, bias, shared, term, dropout_keys
        return y

    @staticmethod
    def backward(ctx: AutogradContext, dy: Tensor) -> tuple[Tensor | None, ...]:
        local, low = ctx.saved_tensors
        weight, bias, shared, term, dropout_keys = ctx.layer
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]

        gathering = shared.start_gather(local) if shared and local is not None else (local, None)
        dlow = term.low_gradient(dy) if term else None
        summing = None
        if needs_dx:
            if term:
                dx = term.input_gradient(dlow, dropout_keys)
                if weight is not None:
                    add_product(dx, dy, dense(weight))
            else:
                dx = product(dy, dense(weight))
            summing = shared.start_sum(dx) if shared else (dx, None)

        x = finished(gathering)
        dweight = _weight_gradient(weight, dy, x) if needs_dweight else None
        dbias = deliver(bias, dy.sum(0, dtype=torch.float32)) if needs_dbias else None
        dfactors = []
        if term:
            term.add_factor_gradients(x, low, dlow, dy, dropout_keys)
            dfactors = [gradient_placeholder(factor) for factor in term.factors]
        dinput = finished(summing) if summing else None
        return dinput, dweight, dbias, None, None, None, *dfactors


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight | None,
    bias: Tensor | None = None,
    shared: SharedInput | None = None,
    term: LowRankTerm | None = None,
    dropout_keys: Tensor | None = None,
) -> Tensor:
    """Return `F.linear` plus `term`, or the term alone if there is no weight. Each token has a dropout key."""
    keys = None if dropout_keys is None or term is None else dropout_keys.flatten()
    operands = x.flatten(0, -2), weight, bias, shared, term, keys
    if torch.is_grad_enabled():
        y = _Linear.apply(*operands, *(term.factors if term else ()))
    else:  # in a step of generation, autograd's bookkeeping would take as long as a small matmul
        y, _ = _project(*operands)
    return y.view(-1, *x.shape[1:-1], y.shape[1])
