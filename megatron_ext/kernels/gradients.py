"""Weight gradients that go straight into megatron-core's fp32 `main_grad` buffers, and not through autograd."""

from typing import Any, Protocol

import torch
from torch import Tensor


class AutogradContext(Protocol):
    """The `ctx` of a `torch.autograd.Function`. Forward may also leave attributes of its own on it."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


def gradient_placeholder(weight: Tensor) -> Tensor | None:
    """What backward returns for a weight whose gradient is already in `main_grad`.

    Overlapped reduction counts a weight as ready only once autograd has delivered a gradient for it. The flag
    tells megatron-core not to read that, so it need not be written. Such a weight must get no other gradient
    through autograd.
    """
    if not getattr(weight, "reduces_early", False):
        return None
    vars(weight).update(grad_added_to_main_grad=True, zero_out_wgrad=False)
    return torch.empty_like(weight)


def deliver(weight: Tensor, gradient: Tensor) -> Tensor | None:
    """Takes a weight's fp32 gradient, and gives what backward should return for it."""
    if not hasattr(weight, "main_grad"):
        return gradient.to(weight.dtype)
    weight.main_grad.add_(gradient)
    return gradient_placeholder(weight)
