"""Run a step's mixers on our Triton kernels. Importing this module imports Triton."""

from torch import Tensor

from megatron_ext.kernels.cache import DeltaStates, KeyPages, Step
from megatron_ext.kernels.cuda import rope
from megatron_ext.kernels.cuda.decoding import attention
from megatron_ext.kernels.cuda.decoding.backend import CudaDecoding
from megatron_ext.kernels.cuda.decoding.delta_step import delta_step
from megatron_ext.kernels.delta_rule import DeltaHeads, DeltaWeights


class TritonDecoding(CudaDecoding):
    def _paged_without_flash(
        self, query: Tensor, pages: KeyPages, step: Step, scale: float, window: int | None
    ) -> Tensor:
        return attention.attend(query, pages, step.table, step.lengths, scale, window)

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
        query = rope.rotate_and_store(
            qkv.contiguous(), cos.contiguous(), sin.contiguous(), pages, step.places
        )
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
        return delta_step(projected, weights, heads, cache, slots, gain, eps)
