"""Define one step of generation for each kind of mixer, in plain PyTorch. None of it waits for the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernels.cache import DeltaStates, KeyPages, Step
from megatron_ext.kernels.delta_rule import DeltaHeads, DeltaWeights, unit
from megatron_ext.kernels.plain.dense import PlainDense, widened


class PlainDecoding(PlainDense):
    """This part of the plain backend gives each row of a step its next output, from what the cache holds."""

    page_size = 16  # tokens

    def paged_attention(
        self, query: Tensor, pages: KeyPages, step: Step, scale: float, window: int | None
    ) -> Tensor:
        """Attend from each row's one query [rows, heads, head_dim] to its cached tokens, or the last `window`."""
        key, value = (pool[step.table].flatten(1, 2).transpose(1, 2) for pool in pages)
        distances = step.lengths[:, None] - torch.arange(key.shape[2], device=key.device)
        is_seen = (distances > 0) & (distances <= (window or key.shape[2]))
        grouped = query.unflatten(1, (key.shape[1], -1))  # a KV head's queries stand in for positions
        mixed = F.scaled_dot_product_attention(grouped, key, value, is_seen[:, None, None], scale=scale)
        return mixed.flatten(1, 2)

    def cached_attention(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        pages: KeyPages,
        step: Step,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Apply RoPE to a step's fused QKV, store its keys and values, and return attention as [rows, 1, channels]."""
        query, key, value = self.split_rotated(qkv, cos, sin)
        pages.write(step.places, key, value)
        return self.paged_attention(query, pages, step, scale, window).flatten(1).unsqueeze(1)

    def delta_step(
        self,
        projected: Tensor,
        weights: DeltaWeights,
        heads: DeltaHeads,
        cache: DeltaStates,
        slots: Tensor,
        gain: Tensor,
        eps: float,
    ) -> Tensor:
        """Run Gated DeltaNet for one token of each row, from its convolution to its gated norm, and update `cache`.

        `projected` is [rows, key heads, channels] as for `delta_inputs`. The result is [rows, channels].
        """
        qkv, gate, b, a = projected.split(heads.projected_widths, -1)
        inputs = torch.cat([cache.tails.index_select(0, slots), qkv.flatten(1).unsqueeze(1)], 1)
        cache.tails.index_copy_(0, slots, inputs[:, 1:])
        convolved = F.silu((widened(inputs) * weights.convolution[:, 0].t()).sum(1))
        query, key, value = convolved.view(qkv.shape).split(heads.qkv_widths, -1)
        # Each of these is [rows, value heads, 1, its width].
        query = unit(query, heads.key_dim**-0.5).repeat_interleave(heads.values_per_key, 1).unsqueeze(2)
        key = unit(key).repeat_interleave(heads.values_per_key, 1).unsqueeze(2)
        value = value.reshape(len(value), heads.value_heads, 1, heads.value_dim)
        steps = F.softplus(widened(a.flatten(1)) + widened(weights.step_bias))
        decay = (-widened(weights.log_rates).exp() * steps).exp()[..., None, None]
        strength = widened(b.flatten(1)).sigmoid()[..., None, None]

        state = cache.states.index_select(0, slots).mul_(decay)
        state.addcmul_(key.mT, strength * (value - key @ state))
        cache.states.index_copy_(0, slots, state)
        normed = self.rms_norm((query @ state).to(projected.dtype), gain, eps)
        return self.swiglu(torch.cat([gate.flatten(1), normed.flatten(1)], -1))
