"""Provide what a kernel check is made from: a rank's sizes, and seeded inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ext.kernels.plain import PlainBackend
from megatron_ext.models.lora_spec import LoraSpec
from megatron_ext.models.spec import DecoderSpec, TowerSpec
from megatron_ext.parallel.layout import Layout
from megatron_ext.parallel.transfers import to_device

Compute = Callable[[PlainBackend], Sequence[Tensor]]  # runs a case on a backend, and returns its outputs


@dataclass(frozen=True)
class Sizes:
    """`Sizes` holds one rank's widths. The defaults are small and awkward, and cross flash attention's blocks."""

    tokens: int = 331
    hidden: int = 200
    intermediate_size: int = 1100
    groups: int = 2
    queries: int = 3  # heads in a KV group
    head_dim: int = 64
    vocab_size: int = 4507
    targets: int = 37
    matmul_width: int = 200
    lora_rank: int = 16
    eps: float = 1e-2
    centred_norms: bool = False  # their gains are then in fp32
    expert_size: int = 264
    experts_per_token: int = 3
    unrotated: int = 0  # a head's channels that RoPE leaves alone
    # Gated DeltaNet
    key_heads: int = 2
    key_dim: int = 32
    values_per_key: int = 2
    value_dim: int = 48
    conv_width: int = 4
    first_id: int = 0  # of the rank's share of the vocabulary

    @classmethod
    def of(cls, decoder: DecoderSpec, layout: Layout, rank: int, lora: LoraSpec | None) -> "Sizes":
        """Return the widths that one rank of `Groups.tp_cp` runs, since kernels are compiled for their widths."""
        widths = {name: n for s in decoder.sublayers for name, n in s.kernel_sizes(layout, rank).items()}
        return cls(
            **widths,
            hidden=decoder.hidden,
            vocab_size=len(decoder.scored_ids(layout, rank)),
            first_id=decoder.scored_ids(layout, rank).start,
            lora_rank=lora.rank if lora else cls.lora_rank,
            eps=decoder.norm_eps,
            centred_norms=decoder.centred_norms,
        )

    @classmethod
    def of_tower(cls, tower: TowerSpec, layout: Layout) -> "Sizes":
        return cls(
            hidden=tower.hidden,
            intermediate_size=tower.intermediate_size // layout.tp,
            groups=tower.heads // layout.tp,
            queries=1,
            head_dim=tower.hidden // tower.heads,
            eps=tower.norm_eps,
        )


class Draw:
    """`Draw` makes the seeded random inputs of a kernel check. With `exact`, it gives the same values in fp64."""

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        self.exact = exact
        self.random = np.random.default_rng(0)
        self.leaves: list[Tensor] = []  # whose gradients are compared

    def array(self, values: NDArray[np.generic]) -> Tensor:
        return to_device(values, self.device)

    def normal(self, *shape: int, dtype: torch.dtype | None = None, std: float = 1.0) -> Tensor:
        values = self.array(np.asarray(std * self.random.standard_normal(shape, np.float32)))
        rounded = values.to(dtype or self.dtype)
        return rounded.double() if self.exact else rounded

    def leaf(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self.leaves.append(self.normal(*shape, dtype=dtype).requires_grad_())
        return self.leaves[-1]

    def keys(self, count: int) -> Tensor:
        return self.array(self.random.integers(-(2**31), 2**31, count, dtype=np.int32))


Case = Callable[[Sizes, Draw], Compute]


def norm_weight(sizes: Sizes, draw: Draw, width: int, trained: bool) -> Tensor:
    dtype = torch.float32 if sizes.centred_norms else None
    return draw.leaf(width, dtype=dtype) if trained else draw.normal(width, dtype=dtype)


def segment_lengths(tokens: int) -> list[int]:
    leading = [tokens // 2 + 3, tokens // 9, 1]
    return [*leading, tokens - sum(leading)]


def packed_segments(tokens: int, shared: bool) -> NDArray[np.int64]:
    """Return a test layout of four packed sequences. If `shared`, the last three each see a prefix of the first."""
    lengths = segment_lengths(tokens)
    prefixes = [0, lengths[0] - 2, 5, lengths[0] // 2] if shared else [0] * 4
    return np.array([np.cumsum([0, *lengths[:-1]]), lengths, [0] * 4, prefixes]).T.copy()


def adapter_run(
    plain: Callable[..., Tensor],
    fused: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    dy: Tensor,
    factors: Sequence[Tensor],
) -> Compute:
    """Return a function that gives a LoRA layer's output, and the gradients of its inputs and factors.

    The plain backend runs `plain` under autograd. Any other runs `fused`, which adds to each factor's `main_grad`.
    """

    def run(backend: PlainBackend) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        if type(backend) is PlainBackend:
            y = plain(*leaves)
            return [y.detach(), *torch.autograd.grad(y, [*leaves, *factors], dy)]
        totals = [torch.zeros_like(factor, dtype=torch.float32) for factor in factors]
        for factor, total in zip(factors, totals, strict=True):
            factor.main_grad = total  # type: ignore[attr-defined]
        y = fused(*leaves)
        return [y.detach(), *torch.autograd.grad(y, leaves, dy), *totals]

    return run
