"""Define Gated DeltaNet, a mixer with a short convolution and then a recurrence whose state has a fixed size.

TP splits it by key head. Under CP, ranks trade their tokens for some of those heads, and back.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from megatron_ext.models.blocks.base import CacheShape, CacheSize, Context, Read, Sublayer, TreeSizes
from megatron_ext.models.weights import Part, Weight, linear_weights, whole_weight

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from megatron_ext.data.batch.microbatch import Microbatch
    from megatron_ext.kernels.cache import DeltaStates, Filling
    from megatron_ext.kernels.delta_rule import DeltaWeights
    from megatron_ext.kernels.runs import Runs
    from megatron_ext.parallel.groups import Groups
    from megatron_ext.parallel.layout import Layout
    from megatron_ext.parallel.mcore import TransformerConfig

_CHUNK = 64  # tokens that kernels mix at once. Only estimates use it, and the launcher cannot import theirs


def _mix(
    projected: Tensor, weights: DeltaWeights, runs: Runs, recompute: bool
) -> tuple[list[Tensor], Tensor]:
    """Return each round's outputs of the delta rule, and the output gate.

    With `recompute`, the rule keeps none of its inputs, and backward runs the convolution again.
    """
    from megatron_ext.kernels.ops import backend
    from megatron_ext.kernels.recomputation import SavedTensors

    rounds, gate = backend.delta_inputs(projected, weights, runs)
    if not recompute:
        return backend.branching_delta_rule(rounds, runs), gate
    saved = SavedTensors()
    with saved.recording():
        mixed = backend.branching_delta_rule(rounds, runs)
    again = cache(partial(backend.delta_inputs, projected.detach(), weights, runs))

    def remade(number: int, field: int) -> Tensor:
        rounds, _ = again()
        return rounds[number][field]

    for number, inputs in enumerate(rounds):
        for field, tensor in enumerate(inputs):
            saved.recompute(tensor, partial(remade, number, field))
    return mixed, gate


def _mix_and_keep(
    projected: Tensor, weights: DeltaWeights, runs: Runs, cache: DeltaStates, filling: Filling
) -> tuple[list[Tensor], Tensor]:
    """Return what `_mix` does for prompts that share no prefix, and give each answer a copy of its prompt's state."""
    from megatron_ext.kernels.ops import backend

    (inputs,), gate = backend.delta_inputs(projected, weights, runs)
    mixed, states = backend.delta_rule(inputs, None, replace(runs.rounds[0], hands_over=True))
    assert states is not None
    places, tokens = (index.index_select(0, filling.prompts) for index in runs.endings)
    cache.states.index_copy_(0, filling.slots, states.index_select(0, places))
    channels = cache.tails.shape[2] // projected.shape[1]
    tails = projected[tokens, :, :channels].flatten(2).masked_fill(tokens[..., None] < 0, 0)
    cache.tails.index_copy_(0, filling.slots, tails)
    return [mixed], gate


@dataclass(frozen=True)
class GatedDeltaNet(Sublayer):
    """A Gated DeltaNet mixer groups the rows of its fused input projection by key head.

    Each key head has its query and key, and then its value heads' values, output gates z, strengths b and decays a.
    The convolution's channels are in the same order, without the last three.
    """

    hidden: int
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    conv_width: int
    norm_eps: float
    stored_by_head: bool = False  # Qwen3-Next's two projections are in that order already; Qwen3.5 has four

    keeps_each_token = False

    @property
    def values_per_key(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def _qkv_widths(self) -> list[int]:
        return [self.key_dim, self.key_dim, self.values_per_key * self.value_dim]

    @property
    def _projected_widths(self) -> list[int]:
        """Return a key head's widths in the input projection: convolved QKV, output gate z, strength b and decay a."""
        return [sum(self._qkv_widths), self._qkv_widths[2], self.values_per_key, self.values_per_key]

    def weights(self) -> Iterator[Weight]:
        qkv, z, b, a = (self.key_heads * width for width in self._projected_widths)
        sections = tuple(self.key_heads * width for width in self._qkv_widths)
        stored = {"qkv": qkv, "z": z, "b": b, "a": a}
        if self.stored_by_head:
            stored = {"qkvz": qkv + z, "ba": b + a}
        outputs = {f"linear_attn.in_proj_{name}": size for name, size in stored.items()}
        (fused,) = linear_weights("linear_in", outputs, self.hidden, 0, groups=self.key_heads)
        yield fused if self.stored_by_head else replace(fused, sections=sections)
        taps = Part("linear_attn.conv1d.weight", (qkv, 1, self.conv_width))
        yield Weight("convolution", (taps,), 0, groups=self.key_heads, sections=sections)
        yield Weight("log_rates", (Part("linear_attn.A_log", (a,)),), 0, "decay_rates")
        yield Weight("step_bias", (Part("linear_attn.dt_bias", (a,)),), 0)
        yield whole_weight("output_gain", "linear_attn.norm.weight", self.value_dim)
        yield from linear_weights("linear_out", {"linear_attn.out_proj": self.hidden}, z, 1)

    def mixing_size(self, context: float) -> float:
        """Count a token's three products with the recurrent state, and its products within a chunk."""
        within = 2 * _CHUNK * (self.key_heads * self.key_dim + self.value_heads * self.value_dim)
        return 3.0 * self.value_heads * self.key_dim * self.value_dim + within

    def saved_size(self, layout: Layout) -> float:
        """Return the elements saved per token: the input projection's output, and what the delta rule keeps."""
        return self.key_heads * (sum(self._projected_widths) + self._row_size) / layout.tp

    def unfused_size(self, layout: Layout) -> float:
        """Return the extra elements per token that the unfused convolution and norm save (6.5 is a fit to a trace)."""
        qkv, gate, *_ = self._projected_widths
        return self.key_heads * (qkv + 6.5 * gate) / layout.tp

    def recomputed_size(self, layout: Layout) -> float:
        """Return the elements per token that selective recomputation does not save: the convolution's output."""
        return self.key_heads * self._projected_widths[0] / layout.tp

    def keeps_output_input(self, layout: Layout, selective: bool) -> bool:
        return not selective or layout.cp > 1

    def tree_sizes(self, layout: Layout) -> TreeSizes:
        """Return the elements for each conversation's fp32 initial state, and for the rows that read a fork's state."""
        heads = self.key_heads / (layout.tp * layout.cp)
        state = self.values_per_key * self.key_dim * self.value_dim
        return TreeSizes(branch=2 * heads * state, fork=heads * self.key_dim * self._row_size)

    @property
    def _row_size(self) -> int:
        """Return the elements that the delta rule keeps for one token and one key head.

        They are its query, key, values and outputs, a row of each chunk's triangular inverse, and two gates in fp32.
        """
        qkv, outputs, *_ = self._projected_widths
        return qkv + outputs + self.values_per_key * (_CHUNK + 4)

    def working_size(self, layout: Layout) -> float:
        """Count the peak of flash-linear-attention's backward, and the gradient of the input projection's output.

        A value head then has three rows as wide as a key and five as wide as a value, one of which takes the place of
        the rule's output. It also has each chunk's state and that state's gradient.
        """
        states = 2 * self.key_dim * self.value_dim / _CHUNK
        rule = self.values_per_key * (3 * self.key_dim + 4 * self.value_dim + states)
        if self.values_per_key > 1:
            rule += self.key_dim  # a sum over the value heads
        return self.key_heads * (rule + sum(self._projected_widths)) / layout.tp

    def split_sizes(self) -> dict[str, int]:
        return {"DeltaNet key heads": self.key_heads}

    def context_split_sizes(self) -> dict[str, int]:
        return self.split_sizes()

    def config_fields(self) -> dict[str, int]:
        return {}

    def kernel_cases(self) -> list[str]:
        return ["convolution", "delta rule", "gated norm"]

    def decoding_cases(self) -> list[str]:
        return ["DeltaNet's step"]

    def kernel_sizes(self, layout: Layout, rank: int) -> dict[str, int]:
        names = ("key_dim", "value_dim", "values_per_key", "conv_width")
        sizes = {name: getattr(self, name) for name in names}
        return sizes | {"key_heads": self.key_heads // (layout.tp * layout.cp)}

    def prepare(self, batch: Microbatch, device: torch.device) -> Runs:
        from megatron_ext.kernels.runs import Runs

        return Runs(batch.segments, batch.tokens.shape, self.conv_width, self.key_dim, device)

    def cache_shapes(self, layout: Layout, rank: int, size: CacheSize) -> list[CacheShape]:
        """Return the convolution's last inputs and the recurrence's state, for each sequence."""
        heads = self.key_heads // (layout.tp * layout.cp)
        tails = size.slots, self.conv_width - 1, heads * sum(self._qkv_widths)
        states = size.slots, heads * self.values_per_key, self.key_dim, self.value_dim
        return [CacheShape(tails), CacheShape(states, is_fp32=True)]

    def build(self, config: TransformerConfig, groups: Groups, number: int) -> nn.ModuleDict:
        import torch
        from torch import nn

        from megatron_ext.models.head_exchange import whole_head_exchanges
        from megatron_ext.models.linear import column_linear, row_linear

        module: Any = nn.ModuleDict()
        projected = self.key_heads * sum(self._projected_widths)
        module["linear_in"] = column_linear(config, groups.tp, self.hidden, projected, bias=False)
        module["linear_out"] = row_linear(config, groups.tp, self.value_heads * self.value_dim, self.hidden)
        for weight in (weight for weight in self.weights() if weight.role != "linear"):
            shape = weight.local_shape(groups.tp.size())
            parameter: Any = nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
            parameter.shared_by_heads = weight.axis is None
            module.register_parameter(weight.name, parameter)
        module["to_heads"], module["to_tokens"] = whole_head_exchanges(self.key_heads, groups)
        module.cp = groups.cp
        return module

    def forward(self, module: Any, x: Tensor, context: Context) -> Tensor:
        from megatron_ext.kernels.cache import DeltaStates
        from megatron_ext.kernels.delta_rule import DeltaHeads, DeltaWeights
        from megatron_ext.kernels.ops import backend

        weights = DeltaWeights(module.convolution, module.log_rates, module.step_bias)
        if module.cp.size() > 1:
            weights = DeltaWeights(*(whole.chunk(module.cp.size())[module.cp.rank()] for whole in weights))
        projected = module.to_heads(context.project(module.linear_in, x))  # all tokens of this rank's heads
        by_head = projected.flatten(0, 1).unflatten(1, (-1, sum(self._projected_widths)))
        if context.step:
            heads = DeltaHeads(by_head.shape[1], self.key_dim, self.values_per_key, self.value_dim)
            cache = DeltaStates(*context.caches[module])
            gated = backend.delta_step(
                by_head, weights, heads, cache, context.step.slots, module.output_gain, self.norm_eps
            )
            return context.project(module.linear_out, module.to_tokens(gated.unsqueeze(1)))
        runs = context.prepared[self]
        if context.filling:
            cache = DeltaStates(*context.caches[module])
            mixed, gate = _mix_and_keep(by_head, weights, runs, cache, context.filling)
        else:
            mixed, gate = _mix(by_head, weights, runs, context.selective_recompute)

        def gated_norm(gate: Tensor, *mixed: Tensor) -> Tensor:
            return backend.gated_norm(mixed, gate, module.output_gain, self.norm_eps, runs)

        gated = gated_norm(gate, *mixed)
        output = module.to_tokens(gated.unflatten(0, projected.shape[:2]))
        with context.recomputing(gated, gated_norm, gate, *mixed):  # under CP, `output` is a copy and is kept
            return context.project(module.linear_out, output)

    def plain(self, read: Read, x: Tensor) -> Tensor:
        import torch
        import torch.nn.functional as F

        projected = F.linear(x, read("linear_in.weight")).view(len(x), self.key_heads, -1)
        qkv, z, b, a = (part.flatten(1) for part in projected.split(self._projected_widths, -1))
        padded = F.pad(qkv.T, (self.conv_width - 1, 0))
        convolved = F.silu(F.conv1d(padded, read("convolution"), groups=len(padded))).T
        q, k, v = convolved.unflatten(1, (self.key_heads, -1)).split(self._qkv_widths, -1)
        q, k = (heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt() for heads in (q, k))
        q, k = (heads.repeat_interleave(self.values_per_key, 1)[..., None] for heads in (q, k))
        v = v.reshape(len(x), self.value_heads, 1, self.value_dim)
        decays = (-read("log_rates").exp() * F.softplus(a + read("step_bias"))).exp()
        state = x.new_zeros(self.value_heads, self.key_dim, self.value_dim)
        outputs = []
        for query, key, value, decay, strength in zip(q, k, v, decays, b.sigmoid(), strict=True):
            state = state * decay[:, None, None]
            state = state + key * strength[:, None, None] * (value - key.mT @ state)
            outputs.append(query.mT @ state * self.key_dim**-0.5)
        normed = F.rms_norm(torch.stack(outputs), (self.value_dim,), read("output_gain"), self.norm_eps)
        return F.linear(normed.flatten(1) * F.silu(z), read("linear_out.weight"))
