"""Run a step's attention on torch's fast CUDA kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from megatron_ext.kernels.cache import KeyPages, Step
from megatron_ext.kernels.cuda import flash
from megatron_ext.kernels.cuda.decoding import paged_flash
from megatron_ext.kernels.plain import PlainBackend

_GATHERED_BYTES = 1 << 27  # of keys that the plain form copies out of their pages at once


class CudaDecoding(PlainBackend):
    page_size = paged_flash.PAGE_SIZE
    has_paged_flash: bool

    def paged_attention(
        self, query: Tensor, pages: KeyPages, step: Step, scale: float, window: int | None
    ) -> Tensor:
        if self.has_paged_flash and flash.accepts(query.dtype, query.shape[-1]):
            return paged_flash.attend(query, pages, step.table, step.lengths, scale, window)
        return self._paged_without_flash(query, pages, step, scale, window)

    def _paged_without_flash(
        self, query: Tensor, pages: KeyPages, step: Step, scale: float, window: int | None
    ) -> Tensor:
        """Run the plain form on as many rows at a time as keep its copies of their pages small."""
        row_bytes = step.table.shape[1] * pages.keys.stride(0) * pages.keys.element_size()
        count = max(1, _GATHERED_BYTES // row_bytes)
        results = []
        for start in range(0, len(query), count):
            rows = slice(start, start + count)
            part = replace(step, table=step.table[rows], lengths=step.lengths[rows])
            results.append(super().paged_attention(query[rows], pages, part, scale, window))
        return results[0] if len(results) == 1 else torch.cat(results)
