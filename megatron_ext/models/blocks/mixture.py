"""Define a mixture of SwiGLU experts, of which a router chooses a few for each token. No token is dropped.

EP deals whole experts out to ranks. TP splits only the shared expert, and the tokens that are routed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import comb
from typing import TYPE_CHECKING, Any

from megatron_ext.models.blocks.base import Context, Read, Sublayer
from megatron_ext.models.blocks.gated_mlp import GatedMLP
from megatron_ext.models.experts.router import Router
from megatron_ext.models.weights import Part, ProjectionKind, Weight, linear_weights

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ext.models.experts.layer import ExpertLayer
    from megatron_ext.parallel.groups import Groups
    from megatron_ext.parallel.layout import Layout
    from megatron_ext.parallel.mcore import TransformerConfig


@dataclass(frozen=True)
class MixtureOfExperts(Sublayer):
    """A mixture of experts stacks a rank's experts in two weights: one for gate and up, and one for down."""

    hidden: int
    router: Router
    intermediate_size: int  # of one expert
    shared_size: int = 0  # of an expert that every token passes through, behind a sigmoid gate
    # Hugging Face's names for the whole, and for an expert's gate, up and down projections.
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @property
    def expert_count(self) -> int:
        return self.router.experts

    @property
    def experts_per_token(self) -> int:
        return self.router.chosen

    @property
    def shared(self) -> GatedMLP | None:
        if not self.shared_size:
            return None
        return GatedMLP(self.hidden, self.shared_size, f"{self.module}.shared_expert")

    def _of_experts(
        self, ours: str, kind: ProjectionKind, modules: tuple[str, ...], shape: tuple[int, int]
    ) -> Weight:
        count = self.expert_count
        names = (f"{self.module}.experts.{n}.{module}.weight" for n in range(count) for module in modules)
        parts = tuple(Part(name, shape) for name in names)
        return Weight(f"experts.{ours}.weight", parts, 0, "linear", experts=count, projection=kind)

    def weights(self) -> Iterator[Weight]:
        yield from (weight.under("router.", f"{self.module}.") for weight in self.router.weights())
        gate, up, down = self.projections
        yield self._of_experts("linear_fc1", "input", (gate, up), (self.intermediate_size, self.hidden))
        yield self._of_experts("linear_fc2", "output", (down,), (self.hidden, self.intermediate_size))
        if self.shared:
            yield from (weight.under("shared_experts.") for weight in self.shared.weights())
            outputs = {f"{self.module}.shared_expert_gate": 1}
            yield from linear_weights("shared_experts.gate", outputs, self.hidden, None, projection="gate")

    def ranks_per_token(self, layout: Layout) -> float:
        """Return how many EP ranks a token goes to, on average, if any set of experts is as likely as another."""
        experts = self.expert_count
        elsewhere = experts - experts // layout.ep
        return layout.ep * (1 - comb(elsewhere, self.router.chosen) / comb(experts, self.router.chosen))

    def saved_size(self, layout: Layout) -> float:
        """Return the elements saved per token under even routing. An fp32 counts as two, and an index as four."""
        chosen = self.router.chosen
        indices = chosen * (3 + self.ranks_per_token(layout))  # with the choices' weights
        size = 2 * chosen * self.intermediate_size + self.router.saved_size() + 4 * indices
        if self.shared:
            size += 2 * self.shared_size + self.hidden
        return size / layout.tp

    def unfused_size(self, layout: Layout) -> float:
        """Count the shared expert's activated gate, which torch's kernels keep. The routed experts keep none."""
        return self.shared_size / layout.tp

    def keeps_output_input(self, layout: Layout, selective: bool) -> bool:
        return not selective

    def working_size(self, layout: Layout) -> float:
        """Count the gradients of the tokens that arrived, of their copies for each expert, and of SwiGLU's input."""
        copies = self.router.chosen * (self.hidden + 2 * self.intermediate_size)
        return (copies + self.ranks_per_token(layout) * self.hidden) / layout.tp

    def split_sizes(self) -> dict[str, int]:
        return {"shared expert's channels": self.shared_size} if self.shared else {}

    def config_fields(self) -> dict[str, int]:
        """Return only the shared expert's config fields, as MoE fields would turn on megatron-core's router losses."""
        return self.shared.config_fields() if self.shared else {}

    def megatron_arguments(self) -> dict[str, int]:
        arguments = self.router.megatron_arguments()
        arguments |= {"moe_ffn_hidden_size": self.intermediate_size, "swiglu": True}
        if self.shared:
            arguments |= {
                "moe_shared_expert_intermediate_size": self.shared_size,
                "moe_shared_expert_gate": True,
            }
        return arguments

    def kernel_cases(self) -> list[str]:
        shared = self.shared.kernel_cases() if self.shared else []
        return ["expert matmuls", "expert rows", "weighted SwiGLU", *shared]

    def kernel_sizes(self, layout: Layout, rank: int) -> dict[str, int]:
        shared = self.shared.kernel_sizes(layout, rank) if self.shared else {}
        return shared | {"expert_size": self.intermediate_size, "experts_per_token": self.router.chosen}

    def build(self, config: TransformerConfig, groups: Groups, number: int) -> ExpertLayer:
        from megatron_ext.models.experts.layer import ExpertLayer
        from megatron_ext.models.linear import whole_linear

        module = ExpertLayer(config, groups, number, self.router, self.intermediate_size)
        if self.shared:
            shared = self.shared.build(config, groups, number)
            shared.gate = whole_linear(config, self.hidden, 1)
            module.shared_experts = shared
        return module

    def forward(self, module: Any, x: Tensor, context: Context) -> Tensor:
        from megatron_ext.models.experts.dispatcher import Dispatch

        keys = module.local_keys(context.dropout_keys)
        selection = self.router.forward(module.router, x, keys)
        weights = context.routed.record(module.number, *selection) if context.routed else selection.weights
        dispatch = Dispatch(selection.experts, self.expert_count, module.groups.ep)
        shared = None
        if self.shared:  # here, so that a GPU has work while the host waits for the experts' counts
            gate = module.shared_experts.gate.project(x, keys).sigmoid()
            shared = gate * self.shared.forward(module.shared_experts, x, context)
        results = module.experts(*dispatch.send(x.flatten(0, 1), weights), context.selective_recompute)
        y = dispatch.bring_back(results).view(x.shape)
        return y if shared is None else y + shared

    def plain(self, read: Read, x: Tensor) -> Tensor:
        import torch.nn.functional as F

        chosen, weights, _ = self.router.plain(lambda name: read(f"router.{name}"), x)
        y = x.new_zeros(x.shape)
        for expert in chosen.unique().tolist():
            gate_up, down = (read(f"experts.local_experts.{expert}.linear_fc{n}.weight") for n in (1, 2))
            gate, up = F.linear(x, gate_up).chunk(2, -1)
            y += (weights * (chosen == expert)).sum(-1, keepdim=True) * F.linear(F.silu(gate) * up, down)
        if self.shared:
            shared = self.shared.plain(lambda name: read(f"shared_experts.{name}"), x)
            y += F.linear(x, read("shared_experts.gate_weight")).sigmoid() * shared
        return y
