"""List a case for each fast operation. A case draws its inputs, and returns a function that runs it on a backend.

A case is built twice from one seed: on the device in the dtype under test, and on the CPU in fp64.
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernel_checks.attention_cases import ATTENTION_CASES
from megatron_ext.kernel_checks.decoding_cases import DECODING_CASES
from megatron_ext.kernel_checks.draw_cases import DRAW_CASES
from megatron_ext.kernel_checks.expert_cases import EXPERT_CASES
from megatron_ext.kernel_checks.inputs import Case, Compute, Draw, Sizes, norm_weight
from megatron_ext.kernel_checks.lora_cases import LORA_CASES, lora_cases_of
from megatron_ext.kernel_checks.recurrent_cases import RECURRENT_CASES
from megatron_ext.kernels.heads.fused import FusedHead
from megatron_ext.kernels.packed import PackedWeight
from megatron_ext.kernels.plain import PlainBackend
from megatron_ext.kernels.quantization import quantize
from megatron_ext.models.lora_spec import LoraSpec
from megatron_ext.models.spec import ModelSpec, TowerSpec
from megatron_ext.options.weights import Scheme


def _matmuls(sizes: Sizes, draw: Draw) -> Compute:
    """Check matmuls in the layouts of a linear layer's forward and weight gradient."""
    width = sizes.matmul_width
    x = draw.normal(sizes.tokens, width)
    dy = draw.normal(sizes.tokens, width + 8)
    weight = draw.normal(width + 8, width, std=width**-0.5)
    bias = draw.normal(width + 8)
    main_grad = draw.normal(width + 8, width, dtype=torch.float32, std=sizes.tokens**0.5)

    def run(backend: PlainBackend) -> list[Tensor]:
        total = main_grad.clone()
        dx = x.clone()
        backend.add_matmul(total, dy.t(), x, 0.5)
        backend.add_matmul(dx, dy, weight, 2.0)
        scaled = [backend.scaled_matmul(x, weight.t(), 0.75, added) for added in (bias, None)]
        return [backend.matmul(x, weight.t(), bias), backend.wide_matmul(dy.t(), x), total, dx, *scaled]

    return run


def _rows(sizes: Sizes, draw: Draw) -> Compute:
    table = draw.leaf(sizes.tokens, sizes.hidden)
    ids = draw.array(draw.random.integers(0, sizes.tokens, sizes.tokens))
    main_grad, rows = (draw.normal(sizes.tokens, sizes.hidden, dtype=torch.float32) for _ in range(2))

    def run(backend: PlainBackend) -> list[Tensor]:
        total = main_grad.clone()
        backend.add_rows(total, ids, rows)
        return [backend.take_rows(table, ids), total]

    return run


def _sums(sizes: Sizes, draw: Draw) -> Compute:
    lengths = draw.random.integers(1, sizes.tokens, 9)
    values = draw.normal(int(lengths.sum()), dtype=torch.float64)
    gradients = [draw.normal(rows, sizes.hidden, dtype=torch.float32) for rows in (1, sizes.tokens)]
    runs = draw.array(lengths)
    return lambda backend: [backend.segment_sums(values, runs), backend.square_sum(gradients)]


def _exp_rows(sizes: Sizes, draw: Draw) -> Compute:
    logits = draw.normal(sizes.targets, sizes.vocab_size, std=3.0)
    edges = [0, sizes.vocab_size - 1, -2, sizes.vocab_size]  # the last two are on other ranks
    targets = draw.array(np.r_[edges, draw.random.integers(0, sizes.vocab_size, sizes.targets - len(edges))])

    def run(backend: PlainBackend) -> list[Tensor]:
        tile = logits.clone()
        return [*backend.exp_rows(tile, targets).unbind(1), tile]

    return run


def _head(sizes: Sizes, draw: Draw) -> Compute:
    width = sizes.matmul_width
    hidden = draw.normal(sizes.targets, width)
    weight = draw.normal(sizes.vocab_size, width, std=0.5 * width**-0.5)
    targets = draw.array(draw.random.integers(0, sizes.vocab_size, sizes.targets))
    upstream = draw.normal(sizes.targets, dtype=torch.float32)

    def run(backend: PlainBackend) -> list[Tensor]:
        if type(backend) is PlainBackend:
            leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
            log_probs = -F.cross_entropy(F.linear(*leaves).to(upstream.dtype), targets, reduction="none")
            return [log_probs.detach(), *torch.autograd.grad(log_probs, leaves, upstream)]
        total = torch.zeros_like(weight, dtype=torch.float32)
        head = FusedHead(weight, total, rows=sizes.targets // 2 + 1)
        return [*head.train_tokens(hidden, targets, lambda tile, _: upstream[tile]), total]

    return run


def _norms(sizes: Sizes, draw: Draw) -> Compute:
    """Check each compiled form of RMSNorm: with an update or none, with the stream used or not, trained or frozen."""
    x, update = (draw.leaf(sizes.tokens, 1, sizes.hidden) for _ in range(2))
    trained = norm_weight(sizes, draw, sizes.hidden, trained=True)
    frozen = norm_weight(sizes, draw, sizes.hidden, trained=False)
    return lambda backend: [
        *backend.add_rms_norm(x, update, trained, sizes.eps),
        *backend.add_rms_norm(x, None, frozen, sizes.eps),
        backend.rms_norm(x, trained, sizes.eps),
        backend.rms_norm(x, frozen, sizes.eps),
    ]


def _glu(sizes: Sizes, draw: Draw, gelu: bool) -> Compute:
    gate_up = draw.leaf(sizes.tokens, 1, 2 * sizes.intermediate_size)
    return lambda backend: [backend.geglu(gate_up) if gelu else backend.swiglu(gate_up)]


def _dequantize(sizes: Sizes, draw: Draw, scheme: Scheme) -> Compute:
    """Check dequantization at each input width, on the second TP rank's columns of a wider matrix.

    The device quantizes too, so a code that differs from a CPU's also shows.
    """
    attended = sizes.groups * sizes.queries * sizes.head_dim
    dtype = torch.float64 if draw.exact else draw.dtype
    rows = range(sizes.targets)
    weights = []
    for width in dict.fromkeys((sizes.hidden, attended, sizes.intermediate_size, sizes.expert_size)):
        whole = quantize(draw.normal(len(rows), 2 * width), scheme)
        weights.append(PackedWeight.cut(whole, scheme, rows, range(width, 2 * width), dtype))
    return lambda backend: [backend.dequantize(weight) for weight in weights]


_CASE_OF_SCHEME: dict[Scheme, str] = {
    "nf4": "NF4 weights",
    "nf4-double": "double-quantized NF4 weights",
    "int8": "int8 weights",
}
_OF_EVERY_MODEL = {
    "matmuls": _matmuls,
    "row lookup and sum": _rows,
    "segment and square sums": _sums,
    "softmax rows": _exp_rows,
    "fused head": _head,
    "residual and norm": _norms,
}
CASES: dict[str, Case] = {
    **_OF_EVERY_MODEL,
    "SwiGLU": partial(_glu, gelu=False),
    "GeGLU": partial(_glu, gelu=True),
    **ATTENTION_CASES,
    **LORA_CASES,
    **EXPERT_CASES,
    **RECURRENT_CASES,
    **DECODING_CASES,
    **DRAW_CASES,
    **{name: partial(_dequantize, scheme=scheme) for scheme, name in _CASE_OF_SCHEME.items()},
}


def cases_of_tower(tower: TowerSpec) -> list[str]:
    """Return the names of the kernel checks that a vision or audio encoder needs. They run at `Sizes.of_tower`."""
    names = ["attention, encoder"]
    if tower.rms_norm:
        names.append("residual and norm")
    if tower.activation == "swiglu":
        names.append("SwiGLU")
    return names


def generation_cases_of(model: ModelSpec) -> list[str]:
    """Return the names of the cases that a decoder needs besides `cases_of`, if it generates."""
    needed = [*DRAW_CASES, *(name for s in model.decoder.sublayers for name in s.decoding_cases())]
    return [name for name in CASES if name in needed]


def cases_of(model: ModelSpec, lora: LoraSpec | None, quantization: Scheme | None = None) -> list[str]:
    """Return the names of the cases that a run's decoder needs, so that no unused operation can stop the run."""
    needed = [*_OF_EVERY_MODEL, *(name for s in model.decoder.sublayers for name in s.kernel_cases())]
    if lora:
        needed += lora_cases_of(model, lora, needed)
    if lora and lora.adapts_experts(model):
        needed.append("LoRA on experts")
    if quantization:
        needed.append(_CASE_OF_SCHEME[quantization])
    return [name for name in CASES if name in needed]
