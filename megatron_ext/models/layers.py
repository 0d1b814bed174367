"""megatron-core's TP layers with our arithmetic, and a norm that allows sequence parallelism."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.kernels import ops
from megatron_ext.kernels.embedding import lookup
from megatron_ext.kernels.linear import SharedInput, linear
from megatron_ext.models.lora import Adapter
from megatron_ext.parallel.mcore import tensor_parallel


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    """Output channels are split over TP. `project` runs it."""


class RowLinear(tensor_parallel.RowParallelLinear):
    """Input channels are split over TP, and the output is summed over it. `project` runs it."""


class WholeLinear(nn.Module):
    """A linear layer of which every TP rank has a copy. `project` runs it."""

    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(outputs, dtype=dtype))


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


def _column(layer: Any, group: Any, x: Tensor, *, base: bool, **lora: Any) -> Tensor:
    shared = SharedInput(group, layer.sequence_parallel) if group.size() > 1 else None
    weight, bias = (layer.weight, layer.bias) if base else (None, None)
    return linear(x, weight, bias, shared, **lora)


def _row(layer: Any, group: Any, x: Tensor, *, base: bool, **lora: Any) -> Tensor:
    weight, bias = (layer.weight, layer.bias) if base else (None, None)
    if group.size() == 1:
        return linear(x, weight, bias, **lora)
    term = linear(x, weight, **lora)
    if layer.sequence_parallel:
        y = tensor_parallel.reduce_scatter_to_sequence_parallel_region(term, group=group)
    else:
        y = tensor_parallel.reduce_from_tensor_model_parallel_region(term, group=group)
    return y if bias is None else y + bias


def project(layer: nn.Module, x: Tensor, dropout_keys: Tensor | None = None) -> Tensor:
    """A linear layer, with its bias and its LoRA adapter if it has them."""
    adapter: Adapter | None = getattr(layer, "adapter", None)
    if adapter is not None and adapter.skipped:
        adapter = None
    lora: dict[str, Any] = {"term": adapter, "dropout_keys": dropout_keys}
    if isinstance(layer, ColumnLinear):
        return _column(layer, layer.tp_group, x, base=True, **lora)
    if isinstance(layer, RowLinear):
        return _row(layer, layer.tp_group, x, base=True, **lora)
    if isinstance(layer, WholeLinear):
        return linear(x, layer.weight, layer.bias, **lora)
    # Transformer Engine's layers run themselves, so an adapter makes the layer's collectives a second time.
    y, bias = layer(x)
    y = y if bias is None else y + bias
    if adapter is None:
        return y
    return y + (_column if adapter.axis == 0 else _row)(layer, adapter.group, x, base=False, **lora)


class RMSNorm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        # Each rank then sees only its tokens, so megatron-core must sum this gradient over TP.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return ops.backend.rms_norm(x, self.weight, self.eps)

    def on_stream(self, x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The residual stream `x + update`, and its norm."""
        return ops.backend.add_rms_norm(x, update, self.weight, self.eps)
