"""Reads and adds to chosen rows of a table. Sums have a fixed order, so that TP ranks' copies stay equal."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernels.matmul import gradient_placeholder


def take_rows(table: Tensor, ids: Tensor) -> Tensor:
    """table[ids], where ids may repeat."""
    return table[ids] if table.is_cuda else table.index_select(0, ids)


def add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """table[ids] += rows, where ids may repeat."""
    if table.is_cuda:
        table.index_put_((ids,), rows, accumulate=True)
    else:
        table.index_add_(0, ids, rows)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight = weight
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor | None]:
        total = ctx.weight.main_grad
        add_rows(total, ctx.saved_tensors[0].flatten(), dy.flatten(0, -2).to(total.dtype))
        return None, gradient_placeholder(ctx.weight)


def lookup(ids: Tensor, weight: Tensor) -> Tensor:
    """`F.embedding`, adding the weight's gradient straight into megatron-core's `main_grad` buffer."""
    return _Lookup.apply(ids, weight) if hasattr(weight, "main_grad") else F.embedding(ids, weight)
