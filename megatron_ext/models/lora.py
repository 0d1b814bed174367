"""LoRA on a TP linear layer. Only rank-sized activations cross ranks."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from megatron_ext.kernels.matmul import add_linear, branch, linear
from megatron_ext.models.lora_spec import LoraSpec
from megatron_ext.models.weights import Weight
from megatron_ext.parallel.mcore import tensor_parallel


def dropout_keys(identities: NDArray[np.int64], seed: int, step: int) -> NDArray[np.int32]:
    """A random word for each token. Dropout is a hash of it, so no layout or resume changes a mask."""
    x = identities.astype(np.uint64) + np.random.SeedSequence([seed, step]).generate_state(1, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return np.ascontiguousarray((x >> np.uint64(32)).astype(np.uint32).view(np.int32))


def keep_mask(token_keys: Tensor, channel_keys: Tensor, probability: float) -> Tensor:
    """[..., channels], each False with the given probability."""
    x = (token_keys[..., None] ^ channel_keys).mul_(0x7FEB352D)
    x = x.bitwise_xor_(x >> 15).mul_(0x2C1B3C6D)
    return x >= int(probability * 2**32) - 2**31


class Adapter(nn.Module):
    """The adapters of one fused weight: a separate A and B for each adapted part, as in PEFT."""

    def __init__(
        self, spec: LoraSpec, weight: Weight, base: Tensor, group: Any, sequence_parallel: bool
    ) -> None:
        super().__init__()
        self.spec, self.axis, self.rows = spec, weight.axis, len(base)
        self.group, self.sequence_parallel = group, sequence_parallel
        self.slices = [s for s in weight.slices(group.rank(), group.size()) if s.part in spec.adapted(weight)]
        self.slices = self.slices[:: weight.sections]
        self.whole = len(weight.parts) == 1  # B's rows then lie as the base weight's do
        self.a, self.b = nn.ParameterDict(), nn.ParameterDict()
        self.channel_keys, self.skipped = [], False
        for piece in self.slices:
            for factors, factor in zip((self.a, self.b), spec.factors(weight, piece.part), strict=True):
                parameter = nn.Parameter(base.new_empty(factor.local_shape(group.size())))
                # A replicated factor sees only this rank's tokens, so its gradient is summed over TP.
                vars(parameter)["sequence_parallel"] = sequence_parallel and factor.axis is None
                factors[factor.name.rpartition(".")[2]] = parameter
            random = np.random.default_rng(zlib.crc32(piece.part.name.encode()))
            keys = torch.from_numpy(random.integers(-(2**31), 2**31, piece.part.shape[1], dtype=np.int32))
            self.channel_keys.append(
                (keys[piece.start : piece.stop] if self.axis == 1 else keys).to(base.device)
            )

    def fused_factors(self) -> tuple[Tensor, Tensor]:
        """A [parts * rank, in] and B [out, parts * rank], whose product has the base weight's local layout."""
        a, rank = torch.cat(list(self.a.values())), self.spec.rank
        if self.whole:
            return a, torch.cat(list(self.b.values()))
        b = a.new_zeros(self.rows, len(a))
        for index, (piece, factor) in enumerate(zip(self.slices, self.b.values(), strict=True)):
            piece.write(b[:, index * rank : (index + 1) * rank], factor)
        return a, b

    @torch.no_grad()
    def update(self) -> Tensor:
        """What this adapter adds to the base weight, in fp32."""
        a, b = self.fused_factors()
        return self.spec.scale * (b.float() @ a.float())

    def is_zero(self) -> bool:
        """On every TP rank, so that all of them skip its collective or none."""
        count = torch.stack([factor.count_nonzero() for factor in self.b.values()]).sum()
        dist.all_reduce(count, group=self.group)
        return not count

    def forward(self, x: Tensor, base: Callable[[Tensor], Tensor], dropout_keys: Tensor | None) -> Tensor:
        if self.skipped:
            return base(x)
        a, b = self.fused_factors()
        scale = self.spec.scale
        if dropout_keys is None:
            x, low = branch(x, a)
        else:
            if len(dropout_keys) != len(x):  # x holds this rank's tokens only
                dropout_keys = dropout_keys.chunk(self.group.size())[self.group.rank()]
            masks = (keep_mask(dropout_keys, keys, self.spec.dropout) for keys in self.channel_keys)
            low = torch.cat(
                [linear(x * m, f) for m, f in zip(masks, a.split(self.spec.rank), strict=True)], -1
            )
            scale /= 1 - self.spec.dropout
        return add_linear(base(x), self._exchange(low * scale), b)

    def _exchange(self, low: Tensor) -> Tensor:
        """The collective of the base layer, applied between A and B."""
        if self.axis is None:
            return low
        if self.axis == 0 and self.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(low, group=self.group)
        if self.axis == 0:
            return tensor_parallel.copy_to_tensor_model_parallel_region(low, group=self.group)
        if self.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(low, group=self.group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(low, group=self.group)
