"""Size the cache of generation. The sampler sizes it by the memory that it finds free, and `plan` by an estimate."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np

from megatron_ext.data.media.modalities import Ints
from megatron_ext.hub.configs import nested_sections
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.models.blocks.base import CacheSize
from megatron_ext.models.quantized import is_quantizable
from megatron_ext.models.spec import DecoderSpec
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.options.layout import LayoutOptions
from megatron_ext.parallel.layout import Layout
from megatron_ext.planning.state import local_shape
from megatron_ext.util.errors import InputError

_PREFILL_TOKENS = 8192  # the most in one pass of prompts, unless one is longer. More would gain no speed
_STATES_SHARE = 0.5  # of the cache's room: the most that recurrent states may take, if not everything fits
_NO_CONTEXT = 1 << 24  # positions beyond this are not exact in fp32


def context_length(plan: ModelPlan) -> int:
    """Return the most tokens that a prompt and its answer may have together."""
    length = nested_sections(plan.spec.config)[-1].get("max_position_embeddings")
    if plan.rope_scaling:
        length = plan.rope_scaling.max_position_embeddings
    return min(filter(None, (length, plan.spec.decoder.longest, _NO_CONTEXT)))


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


@dataclass(frozen=True)
class CacheCost:
    """A cache cost gives the bytes that the fullest rank of a pipeline stage needs to generate."""

    token: int  # for each cached token
    sequence: int  # for each answer that is being written

    @classmethod
    def of(cls, decoder: DecoderSpec, layout: Layout, layers: Iterable[int], itemsize: int) -> Self:
        mixers = [decoder.blocks[layer].mixer for layer in layers]

        def fullest(size: CacheSize) -> int:
            totals = []
            for rank in range(layout.tp * layout.cp):
                shapes = [shape for mixer in mixers for shape in mixer.cache_shapes(layout, rank, size)]
                totals.append(sum(prod(sizes) * (4 if is_fp32 else itemsize) for sizes, is_fp32 in shapes))
            return max(totals)

        return cls(token=fullest(CacheSize(1, 1, 0)), sequence=fullest(CacheSize(0, 1, 1)))

    def total(self, size: CacheSize) -> int:
        return self.token * size.pages * size.page_size + self.sequence * size.slots

    def fitted(self, wanted: CacheSize, least: CacheSize, room: float) -> CacheSize:
        """Return `wanted` if it fits in `room` bytes, or else the largest cache that does: `least`, if possible."""
        if self.total(wanted) <= room:
            return wanted
        room = max(room, 0)
        slots = wanted.slots
        if self.sequence:
            all_pages = self.total(wanted._replace(slots=0))
            least_pages = self.total(least._replace(slots=0))
            for_states = max(_STATES_SHARE * room, room - all_pages, self.sequence * least.slots)
            slots = min(slots, int(max(0, min(for_states, room - least_pages)) // self.sequence))
        pages = wanted.pages
        if self.token:
            pages = min(pages, int((room - slots * self.sequence) // (self.token * wanted.page_size)))
        return CacheSize(pages, wanted.page_size, slots)


def prefill_tokens(options: LayoutOptions, budget: int) -> int:
    """Return the most tokens in a pass of several prompts. `budget` is that of a microbatch, if no option gives one."""
    return options.micro_batch_tokens or min(budget, _PREFILL_TOKENS)


def longest_sequence(options: SamplingOptions, lengths: Ints, context: int) -> int:
    return min(int(lengths.max()) + options.max_new_tokens, context)


def least_size(options: SamplingOptions, lengths: Ints, context: int, page_size: int) -> CacheSize:
    """Return the smallest cache that can finish: one that holds the longest prompt and one longest answer."""
    return CacheSize(1 + pages_for(longest_sequence(options, lengths, context), page_size), page_size, 2)


def check_cache_tokens(options: SamplingOptions, lengths: Ints, context: int, page_size: int) -> None:
    """Refuse a `--cache-tokens` that cannot hold the longest of these prompts with its answer."""
    tokens = longest_sequence(options, lengths, context)
    if options.cache_tokens and pages_for(options.cache_tokens, page_size) * page_size < tokens:
        raise InputError(
            f"--cache-tokens is {options.cache_tokens:,}, and the longest prompt and its answer can have "
            f"{tokens:,} tokens",
            "raise it, or lower --max-new-tokens",
        )


def wanted_size(options: SamplingOptions, lengths: Ints, context: int, page_size: int) -> CacheSize:
    """Return the cache in which none of a replica's answers to prompts of these lengths ever waits for a page."""
    sequences = min(options.max_sequences, len(lengths) * options.answers)
    if options.cache_tokens:
        return CacheSize(1 + pages_for(options.cache_tokens, page_size), page_size, 1 + sequences)
    shared = int((np.sort(lengths)[-sequences:] // page_size).sum())
    own = pages_for(page_size - 1 + min(options.max_new_tokens, context), page_size)
    return CacheSize(1 + shared + sequences * own, page_size, 1 + sequences)


def working_bytes(plan: ModelPlan, layout: Layout, tokens: int, sequences: int, itemsize: int) -> float:
    """Return a bound on what a rank needs beside its cache, for a pass of this many tokens and a draw of sequences.

    Without backward only one layer's tensors are live, and a layer's forward needs less than its backward does.
    CUDA graphs keep a step's tensors, with its padding rows and one dequantized weight, beside those of a prefill.
    """
    decoder = plan.spec.decoder
    widest = max(
        sublayer.working_size(layout) + sublayer.saved_size(layout) for sublayer in decoder.sublayers
    )
    layer = (widest + 4 * decoder.hidden) / layout.cp
    for tower in plan.spec.towers:  # as if all the tokens were media
        patches = tower.merge**2 * tower.pool
        layer = max(
            layer, patches * (4 * tower.hidden + (4 * tower.hidden + 2 * tower.fc1_width) / layout.tp)
        )
    logits = sequences * decoder.vocab_size / (layout.tp * layout.cp)
    dequantized = 0
    if plan.quantization:
        packed = filter(is_quantizable, plan.spec.weights)
        dequantized = max((prod(local_shape(weight, layout)) for weight in packed), default=0)
    return ((tokens + 2 * sequences) * layer + 2 * dequantized) * itemsize + logits * (itemsize + 8)
