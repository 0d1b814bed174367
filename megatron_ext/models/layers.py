"""megatron-core's TP layers with our arithmetic, and a norm that allows sequence parallelism."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.kernels.embedding import lookup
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


class Embedding(tensor_parallel.VocabParallelEmbedding):
    """Rows are split over TP. The stock backward makes and adds a whole table for every microbatch."""

    def forward(self, ids: Tensor) -> Tensor:
        """[S, B] to [S, B, H], or to this rank's S / TP of that."""
        if self.tp_group.size() == 1:
            return lookup(ids, self.weight)
        own = (ids >= self.vocab_start_index) & (ids < self.vocab_end_index)
        x = lookup((ids - self.vocab_start_index) * own, self.weight).masked_fill(~own[..., None], 0)
        if self.reduce_scatter_embeddings:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(x, group=self.tp_group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(x, group=self.tp_group)


def project(layer: nn.Module, x: Tensor, dropout_keys: Tensor | None = None) -> Tensor:
    """A TP linear layer, with its bias and its LoRA adapter if it has them."""

    def base(x: Tensor) -> Tensor:
        y, bias = layer(x)
        return y if bias is None else y + bias

    adapter = getattr(layer, "adapter", None)
    return base(x) if adapter is None else adapter(x, base, dropout_keys)


class RMSNorm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        # Each rank then sees only its tokens, so megatron-core must sum this gradient over TP.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
