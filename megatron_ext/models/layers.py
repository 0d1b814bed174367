"""megatron-core's TP layers with CPU arithmetic, and a norm that allows sequence parallelism."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.kernels.matmul import linear
from megatron_ext.kernels.pointwise import rms_norm
from megatron_ext.parallel.mcore import tensor_parallel


class _CpuArithmetic:
    """On CUDA the stock code runs, which overlaps its collectives with the weight gradient."""

    tp_group: Any

    def _forward_impl(self, input: Tensor, weight: Tensor, **settings: Any) -> Tensor:
        if input.is_cuda:
            return super()._forward_impl(input=input, weight=weight, **settings)  # type: ignore[misc]
        if settings["sequence_parallel"]:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=self.tp_group)
        elif settings["allreduce_dgrad"]:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=self.tp_group)
        return linear(input, weight, settings["bias"])


class ColumnLinear(_CpuArithmetic, tensor_parallel.ColumnParallelLinear):
    """Output channels are split over TP."""


class RowLinear(_CpuArithmetic, tensor_parallel.RowParallelLinear):
    """Input channels are split over TP; the output is summed over it."""


def project(layer: nn.Module, x: Tensor, dropout_keys: Tensor | None = None) -> Tensor:
    """A TP linear layer, with its bias and its LoRA adapter if it has them."""
    y, bias = layer(x)
    if bias is not None:
        y = y + bias
    adapter = getattr(layer, "adapter", None)
    return y if adapter is None else adapter(x, y, dropout_keys)


class RMSNorm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        # Each rank then sees only its tokens, so megatron-core must sum this gradient over TP.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
