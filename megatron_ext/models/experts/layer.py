"""megatron-core's MoE layer, with a router that can hold an adapter, and experts that run as grouped matmuls."""

from functools import partial

import torch
from torch import Tensor, nn

from megatron_ext.kernels import ops
from megatron_ext.kernels.experts import grouped_linear
from megatron_ext.kernels.packed import PackedWeight
from megatron_ext.models.experts.dispatcher import Dispatcher
from megatron_ext.models.linear import Linear, WholeLinear, whole_linear
from megatron_ext.parallel import mcore
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.mcore import TransformerConfig


class TokenLinear(WholeLinear):
    def set_layer_number(self, number: int) -> None:
        """megatron-core tells its routers."""


def token_linear(config: TransformerConfig, outputs: int, **_: object) -> Linear:
    return whole_linear(config, config.hidden_size, outputs, TokenLinear)


class ExpertLinear(nn.Module):
    """One projection of each of a rank's experts, as [experts * outputs, inputs]. It may get an `adapter`."""

    packed: PackedWeight | None = None  # if the weight is quantized

    def __init__(self, empty: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(empty)
        # Its gradient is summed over the ranks that hold the same experts. Even with EP 1 that includes TP.
        vars(self.weight)["allreduce"] = False

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        adapter = getattr(self, "adapter", None)
        return grouped_linear(
            rows, self.packed or self.weight, ends, None if adapter is None or adapter.skipped else adapter
        )


class Experts(nn.Module):
    def __init__(self, count: int, config: TransformerConfig, **_: object) -> None:
        super().__init__()
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        empty = partial(torch.empty, dtype=config.params_dtype, device=device)
        self.linear_fc1 = ExpertLinear(empty(count * 2 * config.moe_ffn_hidden_size, config.hidden_size))
        self.linear_fc2 = ExpertLinear(empty(count * config.hidden_size, config.moe_ffn_hidden_size))

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`rows` come expert by expert. With none, this still builds a graph, or backward would skip an all-to-all."""
        ends = counts.cumsum(0, dtype=torch.int32)
        # The weights go in before the down projection, so that backward need not keep its wider output.
        inner = ops.backend.weighted_swiglu(self.linear_fc1(rows, ends), weights)
        return self.linear_fc2(inner, ends), None


class ExpertLayer(mcore.MoELayer):
    """`MixtureOfExperts.forward` calls its steps in turn."""

    def __init__(self, config: TransformerConfig, groups: Groups, number: int) -> None:
        router = partial(token_linear, outputs=config.num_moe_experts)
        super().__init__(
            config, mcore.MoESubmodules(experts=Experts, router=router), number, groups.collection
        )
        own = self.num_local_experts, self.local_expert_indices
        self.token_dispatcher = Dispatcher(*own, config=config, pg_collection=groups.collection)

    def own_keys(self, dropout_keys: Tensor | None) -> Tensor | None:
        """Those of this TP rank's tokens."""
        return (
            None if dropout_keys is None else dropout_keys.chunk(self.tp_group.size())[self.tp_group.rank()]
        )
