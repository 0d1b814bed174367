"""AdamW over one rank's share of the trained weights, with its state on the device."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from megatron_ext.options.job import JobOptions

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True, eq=False)
class Shard:
    """The elements of one parameter that this rank updates."""

    master: Tensor  # fp32, with the gradient as its `grad`. In an fp32 model it is the weight itself.
    elements: slice  # of the flattened parameter
    weight: Tensor  # those elements, as the model holds them
    weight_decay: float
    rate: str  # which of `Schedule.learning_rates` it takes

    @property
    def is_rounded(self) -> bool:
        return self.weight.dtype != self.master.dtype

    @property
    def gradient(self) -> Tensor:
        assert self.master.grad is not None
        return self.master.grad.view(-1)


class Updater(Protocol):
    """Owns the master weights and the moments."""

    def state(self, shard: Shard, kind: str) -> Tensor:
        """The fp32 "weight" or a moment, flat. It may be written to."""

    def count_updates(self, updates: int) -> None:
        """Says how many steps have been taken."""

    def step(self, rates: Mapping[str, float], divisor: Tensor | None) -> None:
        """Updates the model's weights too. Gradients are first divided by the scalar `divisor`, if there is one."""


class ResidentAdamW:
    """An `Updater`. megatron-core's own choice depends on what is installed, and is unfused without it."""

    def __init__(self, shards: Sequence[Shard], options: JobOptions) -> None:
        self.shards = shards
        members = defaultdict(list)
        for shard in shards:
            members[shard.weight_decay, shard.rate].append(shard.master)
        keys = list(members) or [(0.0, "lr")]  # a stage may have nothing to train
        empty = [{"params": [], "weight_decay": decay, "rate": rate} for decay, rate in keys]
        betas = options.adam_beta1, options.adam_beta2
        if options.optimizer == "apex":
            from apex.optimizers import FusedAdam

            self._adamw = FusedAdam(empty, betas=betas, eps=options.adam_eps, adam_w_mode=True)
        else:
            self._adamw = torch.optim.AdamW(empty, betas=betas, eps=options.adam_eps, fused=True)
        for group, key in zip(self._adamw.param_groups, keys, strict=True):
            group["params"] = members[key]  # afterwards, as the constructor refuses shards that are views
        for shard in shards:  # now, so that too little memory shows before the first step
            self._adamw.state[shard.master] = {name: torch.zeros_like(shard.master) for name in MOMENTS}

    def state(self, shard: Shard, kind: str) -> Tensor:
        return (shard.master.data if kind == "weight" else self._adamw.state[shard.master][kind]).view(-1)

    def count_updates(self, updates: int) -> None:
        for group in self._adamw.param_groups:  # Apex counts by group, torch by parameter
            group["step"] = updates
        for master, state in self._adamw.state.items():
            state["step"] = torch.tensor(float(updates), device=master.device)

    def step(self, rates: Mapping[str, float], divisor: Tensor | None) -> None:
        if isinstance(self._adamw, torch.optim.AdamW):
            vars(self._adamw)["grad_scale"] = divisor  # its fused kernel divides each gradient as it reads it
        elif divisor is not None and self.shards:
            torch._foreach_div_([shard.gradient for shard in self.shards], divisor)
        for group in self._adamw.param_groups:
            group["lr"] = rates[group["rate"]]
        self._adamw.step()
        if rounded := [shard for shard in self.shards if shard.is_rounded]:
            torch._foreach_copy_(
                [own.weight for own in rounded], [self.state(own, "weight") for own in rounded]
            )
