"""Pass tensors to the C++ kernels, which take plain buffers."""

from collections.abc import Callable

import torch
from torch import Tensor


def supports(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def call(kernel: Callable[..., None], *arguments: Tensor | float) -> None:
    """Call a C++ kernel, which checks the tensors' sizes and strides, and writes its results into some of them."""
    kernel(*[_buffer(a) if isinstance(a, Tensor) else a for a in arguments], torch.get_num_threads())


def _buffer(tensor: Tensor) -> object:
    plain = tensor.detach() if tensor.requires_grad else tensor
    return (plain.view(torch.int16) if plain.dtype == torch.bfloat16 else plain).numpy()
