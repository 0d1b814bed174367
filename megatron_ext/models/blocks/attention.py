"""Define causal grouped-query attention with RoPE, perhaps within a window or behind an output gate.

TP splits it by KV head if it can. If it cannot, or under CP, ranks trade channels before and after attending.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from megatron_ext.models.blocks.base import CacheShape, CacheSize, Context, Read, Sublayer, TreeSizes
from megatron_ext.models.head_share import HeadShare, head_share
from megatron_ext.models.rotary import Rotary
from megatron_ext.models.weights import Weight, linear_weights, whole_weight

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from megatron_ext.data.batch.microbatch import Microbatch
    from megatron_ext.kernels.cache import Step
    from megatron_ext.kernels.geometry import Geometry
    from megatron_ext.parallel.groups import Groups
    from megatron_ext.parallel.layout import Layout
    from megatron_ext.parallel.mcore import TransformerConfig


@dataclass(frozen=True)
class Attention(Sublayer):
    """An attention mixer has a fused QKV, whose rows come by KV head: its query heads, its key, its value.

    If TP does not divide the KV heads, a rank has an equal share of the rows of Q, then of K, then of V.
    """

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rotary: Rotary
    qkv_bias: bool = False
    qk_norm: bool = False
    centred_norms: bool = False  # as in `DecoderSpec`
    gated: bool = False  # each query head is followed by a gate, whose sigmoid multiplies that head's output
    window: int | None = None  # a query sees this many tokens of its conversation, itself included
    scale: float | None = None  # multiplies the scores before the softmax; None is head_dim ** -0.5

    norm_fused_into = "linear_qkv"
    weightless_modules = ("core_attention",)

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    def _qkv_weights(self) -> Iterator[Weight]:
        query = self.heads * self.head_dim * (2 if self.gated else 1)
        key = self.kv_heads * self.head_dim
        qkv = {"self_attn.q_proj": query, "self_attn.k_proj": key, "self_attn.v_proj": key}
        return linear_weights("linear_qkv", qkv, self.hidden, 0, self.qkv_bias, groups=self.kv_heads)

    def weights(self) -> Iterator[Weight]:
        yield from self._qkv_weights()
        if self.qk_norm:
            yield whole_weight("q_layernorm.weight", "self_attn.q_norm.weight", self.head_dim, role="norm")
            yield whole_weight("k_layernorm.weight", "self_attn.k_norm.weight", self.head_dim, role="norm")
        attended = self.heads * self.head_dim
        yield from linear_weights("linear_proj", {"self_attn.o_proj": self.hidden}, attended, 1)

    def mixing_size(self, context: float) -> float:
        return 2.0 * self.heads * self.head_dim * min(context, self.window or context)

    def _shares(self, layout: Layout) -> list[HeadShare]:
        return [head_share(self.heads, self.kv_heads, layout, rank) for rank in range(layout.tp * layout.cp)]

    def _largest_share(self, layout: Layout) -> tuple[int, int]:
        """Return the numbers of query heads and of KV heads on the rank that attends with the most."""
        return max((sum(map(len, share.groups)), len(share.groups)) for share in self._shares(layout))

    def _expanded_heads(self, layout: Layout) -> int:
        """Return how many heads of key and value gradients FlashAttention 2 allocates: two per query head under GQA."""
        heads, groups = self._largest_share(layout)
        return 2 * heads if groups < heads else 0

    def saved_size(self, layout: Layout) -> float:
        heads, groups = self._largest_share(layout)
        kept = (heads + 2 * groups) * (2 if self.qk_norm else 1)  # Q, K and V, perhaps before their norm too
        kept += heads * (2 if self.gated else 1)  # the output, and any gate
        return (kept * self.head_dim + 2 * heads) * layout.cp  # with each head's log-sum-exp in fp32

    def stacked_sizes(self, layout: Layout) -> tuple[float, float]:
        """Return a stacked batch's extra saved elements: KV heads repeated per query head, and the mask as a bias."""
        heads, groups = self._largest_share(layout)
        return 2 * (heads - groups) * self.head_dim * layout.cp, layout.cp

    def keeps_output_input(self, layout: Layout, selective: bool) -> bool:
        """Return whether the output projection's input is a new tensor, as after a head exchange or an output gate."""
        return bool(layout.cp > 1 or self.kv_heads % layout.tp or self.gated)

    def working_size(self, layout: Layout) -> float:
        """Return backward's temporary elements per token: output and QKV gradients, and FlashAttention 2's scratch."""
        heads, groups = self._largest_share(layout)
        return (4 * heads + 2 * groups + self._expanded_heads(layout)) * self.head_dim * layout.cp

    def tree_sizes(self, layout: Layout) -> TreeSizes:
        """Return the elements per copied prefix token: its key and value, their gradients, and those per query head."""
        _, groups = self._largest_share(layout)
        return TreeSizes(key_row=(4 * groups + self._expanded_heads(layout)) * self.head_dim)

    def split_sizes(self) -> dict[str, int]:
        return {"KV channels": self.kv_heads * self.head_dim}

    def config_fields(self) -> dict[str, int]:
        return {"kv_channels": self.head_dim, "qk_layernorm": self.qk_norm}

    def megatron_arguments(self) -> dict[str, int]:
        return {
            "num_attention_heads": self.heads,
            "num_query_groups": self.kv_heads,
            "kv_channels": self.head_dim,
            "add_qkv_bias": self.qkv_bias,
            "qk_layernorm": self.qk_norm,
            "group_query_attention": self.kv_heads != self.heads,
        }

    def kernel_cases(self) -> list[str]:
        cases = [
            "RoPE and shared keys",
            "attention, packed",
            "attention, shared prefix",
            "attention, stacked",
        ]
        if self.window:
            cases.append("attention, in a window")
        if self.scale is not None:
            cases.append("attention, with a scale")
        if self.qk_norm:
            cases.append("query and key norm")
        return cases

    def decoding_cases(self) -> list[str]:
        return ["paged attention, in a window" if self.window else "paged attention"]

    def kernel_sizes(self, layout: Layout, rank: int) -> dict[str, int]:
        groups = head_share(self.heads, self.kv_heads, layout, rank).groups
        return {
            "groups": len(groups),
            "queries": len(groups[0]),
            "head_dim": self.head_dim,
            "unrotated": self.head_dim - 2 * len(self.rotary.frequencies),
        }

    def prepare(self, batch: Microbatch, device: torch.device) -> Geometry:
        from megatron_ext.kernels.geometry import Geometry
        from megatron_ext.parallel.transfers import to_device

        cos, sin = self.rotary.tables(batch.positions, device)
        rows, length = batch.tokens.shape
        if batch.segments is None:
            mask = batch.attention_mask()[:1] & ~np.tri(length, k=-(self.window or length), dtype=bool)
            return Geometry(cos, sin, None, to_device(mask, device).expand(rows, -1, -1, -1))
        _, lengths, _, prefix_lengths = batch.segments.T
        if self.window and (prefix_lengths + lengths).max() > self.window:
            return Geometry(cos, sin, batch.segments, window=self.window)
        return Geometry(cos, sin, batch.segments)

    def cache_shapes(self, layout: Layout, rank: int, size: CacheSize) -> list[CacheShape]:
        """Return the pages of keys and of values. They are kept by head, after any exchange between the ranks."""
        groups = head_share(self.heads, self.kv_heads, layout, rank).groups
        return [CacheShape((size.pages, size.page_size, len(groups), self.head_dim))] * 2

    def prepare_step(self, step: Step) -> tuple[Tensor, Tensor]:
        return self.rotary.tables_at(step.positions[:, None])

    def build(self, config: TransformerConfig, groups: Groups, number: int) -> nn.ModuleDict:
        """Build attention's layers under megatron-core's names. Its own class would need TP to divide the heads."""
        from torch import nn

        from megatron_ext.models.head_exchange import head_exchanges
        from megatron_ext.models.linear import column_linear, row_linear
        from megatron_ext.models.norm import RMSNorm

        qkv = next(self._qkv_weights())
        module: Any = nn.ModuleDict()
        module.linear_proj = row_linear(config, groups.tp, self.heads * self.head_dim, self.hidden)
        outputs = qkv.size // self.hidden
        module.linear_qkv = column_linear(config, groups.tp, self.hidden, outputs, self.qkv_bias)
        if self.qk_norm:
            module.q_layernorm = RMSNorm(config, self.head_dim, self.norm_eps)
            module.k_layernorm = RMSNorm(config, self.head_dim, self.norm_eps)
        shares = self._shares(groups.layout)
        module.to_heads, module.to_tokens = head_exchanges(qkv, self.head_dim, self.gated, shares, groups)
        module.kv_groups = len(shares[groups.tp_cp.rank()].groups)
        return module

    def _without_gates(self, fused: Tensor) -> tuple[Tensor, Tensor | None]:
        """Split [..., KV groups, slots, head_dim] into a fused QKV, and any gates' sigmoids [..., channels]."""
        import torch

        if not self.gated:
            return fused, None
        paired, key_value = fused.split([fused.shape[-2] - 2, 2], -2)
        query, gate = paired.unflatten(-2, (-1, 2)).unbind(-2)
        return torch.cat([query, key_value], -2), gate.sigmoid().flatten(-3)

    def _attend(self, module: Any, qkv: Tensor, context: Context) -> Tensor:
        """Attend within a microbatch, whose keys and values a cache may keep, or from a step's tokens to the cache."""
        from megatron_ext.kernels.cache import KeyPages
        from megatron_ext.kernels.ops import backend

        if context.step:
            cos, sin = context.prepared[self]
            pages = KeyPages(*context.caches[module])
            return backend.cached_attention(
                qkv, cos, sin, pages, context.step, self.softmax_scale, self.window
            )
        geometry = context.prepared[self]
        if context.filling:
            _, key, value = backend.split_rotated(qkv, geometry.cos, geometry.sin)
            key, value = (x.index_select(0, context.filling.tokens) for x in (key, value))
            KeyPages(*context.caches[module]).write(context.filling.places, key, value)
        return backend.rotary_attention(qkv, geometry, self.softmax_scale)

    def forward(self, module: Any, x: Tensor, context: Context) -> Tensor:
        from megatron_ext.kernels.ops import backend

        fused = module.to_heads(context.project(module.linear_qkv, x))
        qkv, gate = self._without_gates(fused.unflatten(-1, (module.kv_groups, -1, self.head_dim)))
        if self.qk_norm:
            qkv = backend.head_norm(qkv, module.q_layernorm.gain, module.k_layernorm.gain, self.norm_eps)
        mixed = self._attend(module, qkv, context)
        return context.project(module.linear_proj, module.to_tokens(mixed if gate is None else mixed * gate))

    def plain(self, read: Read, x: Tensor) -> Tensor:
        import torch
        import torch.nn.functional as F

        fused = F.linear(x, read("linear_qkv.weight"), read("linear_qkv.bias") if self.qkv_bias else None)
        groups, gate = self._without_gates(fused.view(len(x), self.kv_heads, -1, self.head_dim))
        split = groups.split([self.heads // self.kv_heads, 1, 1], 2)
        q, k, v = (part.flatten(1, 2).transpose(0, 1) for part in split)
        if self.qk_norm:
            offset = 1 if self.centred_norms else 0
            q = F.rms_norm(q, (self.head_dim,), read("q_layernorm.weight") + offset, self.norm_eps)
            k = F.rms_norm(k, (self.head_dim,), read("k_layernorm.weight") + offset, self.norm_eps)
        mask = torch.ones(len(x), len(x), dtype=torch.bool).tril().triu(1 - (self.window or len(x)))
        q, k = map(self.rotary.plain, (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=self.softmax_scale, enable_gqa=True)
        mixed = mixed.transpose(0, 1).flatten(1)
        return F.linear(mixed if gate is None else mixed * gate, read("linear_proj.weight"))
