"""The cases of an expert layer's operations."""

import numpy as np
import torch
from torch import Tensor

from megatron_ext.kernels.experts import Shuffle, grouped_linear
from megatron_ext.kernels.reference import Reference
from megatron_ext.models.experts.adapter import ExpertAdapter
from megatron_ext.models.lora_spec import LoraSpec
from megatron_ext.models.weights import Part, Weight
from megatron_ext.selfcheck.inputs import Draw, Run, Sizes, adapter_run

_EXPERTS = 6
_CHOSEN = 3


def _counts(tokens: int) -> list[int]:
    """Unaligned, and the first, a middle and the last expert have no rows."""
    return [0, tokens // 2 + 3, 0, 1, tokens - tokens // 2 - 4, 0]


def _ends(sizes: Sizes, draw: Draw) -> Tensor:
    return draw.array(np.cumsum(_counts(sizes.tokens), dtype=np.int32))


def _matmuls(sizes: Sizes, draw: Draw) -> Run:
    """As forward, the input gradient and the weight gradient lay them out. Widths are aligned as the model's are."""
    width = sizes.matmul_width + (sizes.hidden - sizes.matmul_width) % 16
    outputs = width + 16 + (sizes.expert_size - width) % 16
    x = draw.normal(sizes.tokens, width)
    dy = draw.normal(sizes.tokens, outputs)
    weight = draw.normal(_EXPERTS, outputs, width, std=width**-0.5)
    main_grad = draw.normal(*weight.shape, dtype=torch.float32, std=sizes.tokens**0.5)
    ends = _ends(sizes, draw)

    def run(backend: Reference) -> list[Tensor]:
        total = main_grad.clone()
        backend.add_grouped_products(total, dy, x, ends)
        return [backend.grouped_matmul(x, weight.mT, ends), backend.grouped_matmul(dy, weight, ends), total]

    return run


def _rows(sizes: Sizes, draw: Draw) -> Run:
    x = draw.leaf(sizes.tokens, sizes.hidden)
    results = draw.leaf(sizes.tokens * _CHOSEN, sizes.hidden)
    chosen = draw.random.integers(0, _EXPERTS, (sizes.tokens, _CHOSEN))
    keys = draw.array(chosen)
    sources = draw.array(chosen.argsort(None, kind="stable") // _CHOSEN)

    def run(backend: Reference) -> list[Tensor]:
        if type(backend) is Reference:
            return [x[sources], torch.zeros_like(x).index_add(0, sources, results)]
        shuffle = Shuffle.sorting(keys)
        return [shuffle.spread(x), shuffle.collect(results)]

    return run


def _weighted_swiglu(sizes: Sizes, draw: Draw) -> Run:
    gate_up = draw.leaf(sizes.tokens, 2 * sizes.expert_size)
    draw.leaves.append(draw.normal(sizes.tokens, dtype=torch.float32).requires_grad_())
    weights = draw.leaves[-1]
    return lambda backend: [backend.weighted_swiglu(gate_up, weights)]


def _lora(sizes: Sizes, draw: Draw) -> Run:
    """Gate and up. The base weight is small, so that it hides no error in the adapter."""
    width = sizes.matmul_width
    lora = LoraSpec(sizes.lora_rank, 1.5 * sizes.lora_rank)
    x = draw.normal(sizes.tokens, width)
    dy = draw.normal(sizes.tokens, 2 * width)
    base = draw.normal(_EXPERTS * 2 * width, width, std=0.5 * width**-0.5)
    ends = _ends(sizes, draw)
    parts = tuple(Part(f"part{part}.weight", (width, width)) for part in range(2 * _EXPERTS))
    adapter = ExpertAdapter(lora, Weight("mlp.fc1.weight", parts, 0, "linear", experts=_EXPERTS), base)
    with torch.no_grad():
        for factor in adapter.factors:
            factor.copy_(draw.normal(*factor.shape, std=factor.shape[1] ** -0.5))
    adapter.join()

    def plain(leaf: Tensor) -> Tensor:
        a, b = (factor.unflatten(0, (len(parts), -1)) for factor in adapter.factors)
        merged = (base + lora.scale * (b @ a).flatten(0, 1)).chunk(_EXPERTS)
        return torch.cat(
            [rows @ own.t() for rows, own in zip(leaf.split(_counts(len(x))), merged, strict=True)]
        )

    return adapter_run(plain, lambda leaf: grouped_linear(leaf, base, ends, adapter), x, dy, adapter.factors)


EXPERT_CASES = {
    "expert matmuls": _matmuls,
    "expert rows": _rows,
    "weighted SwiGLU": _weighted_swiglu,
    "LoRA on experts": _lora,
}
