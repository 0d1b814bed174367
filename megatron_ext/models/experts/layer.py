"""The modules of a mixture of experts. They hold its parameters under megatron-core's names."""

from functools import partial

import torch
from torch import Tensor, nn

from megatron_ext.kernels.experts import Projection, run_experts
from megatron_ext.kernels.packed import PackedWeight
from megatron_ext.kernels.shuffle import Shuffle
from megatron_ext.models.linear import whole_linear
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.mcore import TransformerConfig


class ExpertLinear(nn.Module):
    """One projection of each of a rank's experts, as [experts * outputs, inputs]. It may get an `adapter`."""

    packed: PackedWeight | None = None  # if the weight is quantized

    def __init__(self, empty: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(empty)
        # Its gradient is summed over the ranks that hold the same experts. Even with EP 1 that includes TP.
        vars(self.weight)["allreduce"] = False

    def operands(self) -> Projection:
        adapter = getattr(self, "adapter", None)
        term = None if adapter is None or adapter.skipped else adapter.term
        return Projection(self.packed or self.weight, term)


class Experts(nn.Module):
    """A rank's `count` experts, each `width` channels wide."""

    def __init__(self, config: TransformerConfig, count: int, width: int) -> None:
        super().__init__()
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        empty = partial(torch.empty, dtype=config.params_dtype, device=device)
        self.linear_fc1 = ExpertLinear(empty(count * 2 * width, config.hidden_size))
        self.linear_fc2 = ExpertLinear(empty(count * config.hidden_size, width))

    def forward(self, x: Tensor, weights: Tensor, shuffle: Shuffle, recompute: bool) -> Tensor:
        first = self.linear_fc1.operands()
        return run_experts(x, weights, shuffle, first, self.linear_fc2.operands(), recompute)


class ExpertLayer(nn.Module):
    """Holds the router and this rank's share of all the `experts`. `MixtureOfExperts.forward` runs them."""

    def __init__(
        self, config: TransformerConfig, groups: Groups, number: int, experts: int, width: int
    ) -> None:
        super().__init__()
        self.groups = groups
        self.number = number
        self.router = whole_linear(config, config.hidden_size, experts)
        self.experts = Experts(config, experts // groups.ep.size(), width)

    def own_keys(self, dropout_keys: Tensor | None) -> Tensor | None:
        """Return those of this TP rank's tokens."""
        if dropout_keys is None:
            return None
        return dropout_keys.chunk(self.groups.tp.size())[self.groups.tp.rank()]
