"""megatron-core's DDP and mixed-precision optimizer over a model, with its state reachable by weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint.tensors import is_finite
from megatron_ext.kernels import ops
from megatron_ext.models.lora import sum_whole_factors
from megatron_ext.models.model import Binding, Model
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel import mcore
from megatron_ext.training.schedule import rate_option
from megatron_ext.util.files import JsonObject

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class _Shard:
    master: Tensor  # fp32
    elements: slice  # of the flattened parameter


def _wrap(model: Model, options: JobOptions, sharded: bool) -> list[mcore.DistributedDataParallel]:
    groups = model.groups
    config = model.config
    wanted = groups.hardware.overlaps_reduction(options.overlap_grad_reduce)
    # A replica whose microbatch has no media never reaches the encoders, and the others would wait for it.
    overlap = wanted and groups.layout.dp > 1 and all(w.component == "decoder" for w in model.trained_weights)
    settings = mcore.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, overlap_grad_reduce=overlap, use_distributed_optimizer=sharded
    )
    chunks = [mcore.DistributedDataParallel(config, settings, stage) for stage in model.stages]
    for binding in model.trained:
        vars(binding.parameter)["reduces_early"] = overlap
    if overlap:
        config.no_sync_func = [chunk.no_sync for chunk in chunks] if len(chunks) > 1 else chunks[0].no_sync

    def finalize(stages: list[torch.nn.Module], _: Tensor, **rest: object) -> None:
        # Without a token count: the objective has already normalised the gradients.
        mcore.finalize_model_grads(stages, None, **rest)
        sum_whole_factors(model.adapters.values(), groups.tp)

    config.finalize_model_grads_func = finalize
    return chunks


def _split_by_rate(groups: list[dict[str, Any]], rates: Mapping[Tensor, str]) -> list[dict[str, Any]]:
    """megatron-core's parameter groups, with one for each learning rate in `rates`, which is by master weight."""
    names = sorted({"lr", *rates.values()})
    return [
        group | {"rate": name, "params": [master for master in group["params"] if rates[master] == name]}
        for group in groups
        for name in names
    ]


def _fused_adamw(groups: list[dict[str, Any]], options: JobOptions) -> torch.optim.Optimizer:
    """Replaces megatron-core's choice, which depends on what is installed and is unfused without it."""
    empty = [{"params": [], "weight_decay": options.weight_decay * group["wd_mult"]} for group in groups]
    betas = options.adam_beta1, options.adam_beta2
    if options.optimizer == "apex":
        from apex.optimizers import FusedAdam

        adamw = FusedAdam(empty, betas=betas, eps=options.adam_eps, adam_w_mode=True)
    else:
        adamw = torch.optim.AdamW(empty, betas=betas, eps=options.adam_eps, fused=True)
    for ours, theirs in zip(adamw.param_groups, groups, strict=True):
        ours["params"] = theirs["params"]  # afterwards, as the constructor refuses shards that are views
        ours["rate"] = theirs["rate"]
    return adamw


class Optimizer:
    """Owns the DDP wrappers (`chunks`), the fp32 master weights, AdamW's moments and the fp16 loss scale."""

    def __init__(self, model: Model, options: JobOptions) -> None:
        self.groups = model.groups
        self.clip = options.clip_grad
        self.sharded = options.distributed_optimizer and self.groups.layout.dp > 1
        self.chunks = _wrap(model, options, self.sharded)
        config = mcore.OptimizerConfig(
            lr=0.0,  # `step` sets it
            bf16=model.config.bf16,
            fp16=model.config.fp16,
            params_dtype=model.dtype,
            use_distributed_optimizer=self.sharded,
            initial_loss_scale=2.0**16,
            hysteresis=1,
        )
        chain = mcore.get_megatron_optimizer(config, self.chunks, use_gloo_process_groups=False)
        (self._mixed,) = chain.chained_optimizers
        self._scaler: Any = getattr(self._mixed, "grad_scaler", None)
        found = {binding: mcore.optimizer_shard(self._mixed, binding.parameter) for binding in model.trained}
        self._shards = {binding: _Shard(*shard) for binding, shard in found.items() if shard}
        # Only now, since `optimizer_shard` finds a master weight by its place in megatron-core's groups.
        rates = {shard.master: rate_option(options, b.weight.component) for b, shard in self._shards.items()}
        groups = _split_by_rate(self._mixed.optimizer.param_groups, rates)
        self._adamw = self._mixed.optimizer = _fused_adamw(groups, options)
        for shard in self._shards.values():  # now, so that too little memory shows before the first step
            self._adamw.state[shard.master] = {name: torch.zeros_like(shard.master) for name in MOMENTS}
        self._count_updates(0)
        if model.dtype != torch.float32:
            mcore.replace_private(self._mixed, "_copy_main_params_to_model_params", self._round_masters)

    def _round_masters(self) -> None:
        """Into the model's weights, in one call. megatron-core makes one for each parameter."""
        if self._shards:
            shards = self._shards.items()
            weights = [binding.parameter.data.view(-1)[shard.elements] for binding, shard in shards]
            torch._foreach_copy_(weights, [shard.master.data.view(-1) for _, shard in shards])

    def _count_updates(self, updates: int) -> None:
        self.updates = updates
        for group in self._adamw.param_groups:  # Apex counts by group, torch by parameter
            group["step"] = updates
        for state in self._adamw.state.values():
            state["step"] = torch.tensor(float(updates), device=self.groups.device)

    @property
    def loss_scale(self) -> Tensor:
        return self._mixed.get_loss_scale()

    def zero_grad(self) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self._mixed.zero_grad()

    def collect_gradients(self) -> bool:
        """Unscales the reduced gradients. False if fp16 overflowed, which lowers the scale for the next step."""
        overflowed = self._mixed.prepare_grads()
        return not overflowed or (self.loss_scale.item() <= self._scaler.min_scale.item())

    def squared_norm(self) -> Tensor:
        """This rank's term of the squared gradient norm: over all ranks, each element is counted once."""
        own = (s for b, s in self._shards.items() if b.primary and (self.sharded or b.replicas.rank() == 0))
        counted = [shard.master.grad for shard in own if shard.master.grad is not None]
        if not counted:
            return torch.zeros((), dtype=torch.float64, device=self.groups.device)
        return ops.backend.square_sum(counted)

    def _clip(self, gradient_norm: float) -> None:
        excess = (gradient_norm + 1e-6) / self.clip if self.clip else 0.0
        if isinstance(self._adamw, torch.optim.AdamW):
            # Its fused kernel divides each gradient as it reads it.
            divisor = torch.full((), excess, device=self.groups.device) if excess > 1 else None
            vars(self._adamw)["grad_scale"] = divisor
        elif excess > 1 and self._shards:
            gradients = [shard.master.grad for shard in self._shards.values()]
            torch._foreach_div_([gradient for gradient in gradients if gradient is not None], excess)

    def step(self, rates: Mapping[str, float], gradient_norm: float) -> None:
        """Takes `Schedule.learning_rates`."""
        self._clip(gradient_norm)
        for group in self._adamw.param_groups:
            group["lr"] = rates[group["rate"]]
        self._mixed.step_with_ready_grads()
        self.updates += 1

    def _tensor(self, shard: _Shard, kind: str) -> Tensor:
        if kind in MOMENTS:
            return self._adamw.state[shard.master][kind]
        return shard.master.data if kind == "weight" else getattr(shard.master, kind)

    def whole(self, binding: Binding, kind: str) -> Tensor:
        """The fp32 "weight", "grad" or a moment, shaped like the parameter. All its replicas must call it."""
        if not self.sharded:
            return self._tensor(self._shards[binding], kind)
        whole = torch.zeros_like(binding.parameter, dtype=torch.float32)
        if shard := self._shards.get(binding):
            whole.view(-1)[shard.elements] = self._tensor(shard, kind)
        dist.all_reduce(whole, group=binding.replicas)
        return whole

    @torch.no_grad()
    def restore(self, binding: Binding, kind: str, values: Tensor) -> None:
        """Takes what `whole` gave, in this layout."""
        if kind == "weight":
            binding.parameter.copy_(values)
        if shard := self._shards.get(binding):
            self._tensor(shard, kind).view(-1).copy_(values.view(-1)[shard.elements])

    def is_finite(self) -> bool:
        """This rank's moments, and its weights as the model holds them: rounding to fp16 can overflow."""
        moments = [self._tensor(shard, kind) for shard in self._shards.values() for kind in MOMENTS]
        return is_finite(*moments, *(binding.parameter for binding in self._shards))

    def counters(self) -> JsonObject:
        state = self._scaler.state_dict() if self._scaler else None
        return {"updates": self.updates, "loss_scaler": state and {key: float(state[key]) for key in state}}

    def restore_counters(self, counters: JsonObject) -> None:
        self._count_updates(counters["updates"])
        if self._scaler:
            saved = counters["loss_scaler"]
            scale = torch.tensor([saved["scale"]], device=self.groups.device)
            self._scaler.load_state_dict({key: int(value) for key, value in saved.items()} | {"scale": scale})
