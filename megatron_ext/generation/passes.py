"""Turn what the scheduler chose into a pass, and run a pass through one of this rank's pipeline stages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from megatron_ext.data.batch.microbatch import Microbatch, build_microbatch
from megatron_ext.data.media.modalities import Ints
from megatron_ext.generation.graphs import GraphRecord, StepGraphs, may_use_graphs, padded_rows
from megatron_ext.generation.pages import PageTable
from megatron_ext.generation.scheduler import Draft, Start
from megatron_ext.kernels.cache import Filling, Step
from megatron_ext.kernels.heads.draw import draw, draw_keys
from megatron_ext.models.blocks.base import CacheSize
from megatron_ext.models.config import local_tokens
from megatron_ext.models.model import Model
from megatron_ext.models.stage import Caches, Stage
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.parallel.transfers import lazy_zeros, to_device
from megatron_ext.planning.cache import pages_for


@dataclass(frozen=True)
class Prefill:
    """A prefill computes each of its prompts once, and draws the first token of each of their answers."""

    drafts: list[Draft]
    microbatch: Microbatch
    filling: Filling


@dataclass(frozen=True)
class Decoding:
    """A decoding pass draws one more token for each of its drafts. Its step has padding rows after theirs."""

    drafts: list[Draft]
    step: Step


Pass = Prefill | Decoding


def _new_caches(model: Model, size: CacheSize) -> dict[nn.Module, Sequence[Tensor]]:
    groups = model.groups
    caches: dict[nn.Module, Sequence[Tensor]] = {}
    for layer in (layer for stage in model.stages if stage.layers for layer in stage.decoder.layers):
        caches[layer.self_attention] = [
            lazy_zeros(sizes, torch.float32 if is_fp32 else model.dtype, groups.device)
            for sizes, is_fp32 in layer.block.mixer.cache_shapes(groups.layout, groups.tp_cp.rank(), size)
        ]
    return caches


def _held_in_slots(model: Model, caches: Caches) -> list[Tensor]:
    layers = (layer for stage in model.stages if stage.layers for layer in stage.decoder.layers)
    recurrent = (layer for layer in layers if not layer.block.mixer.keeps_each_token)
    return [tensor for layer in recurrent for tensor in caches[layer.self_attention]]


class Passes:
    """`Passes` holds this rank's cache, and builds and runs the passes that fill it and read it."""

    def __init__(
        self,
        model: Model,
        size: CacheSize,
        pages: PageTable,
        options: SamplingOptions,
        seed: int,
        record: GraphRecord,
    ) -> None:
        self.model = model
        self.pages = pages
        self.options = options
        self.seed = seed
        self.device = model.groups.device
        self.caches = _new_caches(model, size)
        self.shares_prefixes = all(block.mixer.keeps_each_token for block in model.spec.decoder.blocks)
        self.graphs = None
        if may_use_graphs(model):
            self.graphs = StepGraphs(model, self.caches, _held_in_slots(model, self.caches), record)

    def close(self) -> None:
        if self.graphs:
            self.graphs.close()

    def _filling(self, starts: list[Start], microbatch: Microbatch) -> Filling:
        tokens = []
        places = []
        prompts = []
        for number, start in enumerate(starts):
            first = 0
            for draft in start.drafts:
                tokens.append(microbatch.conversation_tokens[number][first:])
                places.append(self.pages.places(draft.slot, np.arange(first, start.length)))
                prompts.append(number)
                first = start.length - start.length % self.pages.page_size  # the others share the full pages
        slots = [draft.slot for start in starts for draft in start.drafts]
        arrays = np.concatenate(tokens), np.concatenate(places), np.array(prompts), np.array(slots)
        return Filling(*(to_device(array, self.device) for array in arrays))

    def prefill(self, starts: list[Start]) -> Prefill:
        samples = [start.sample for start in starts if start.sample]
        microbatch = build_microbatch(
            samples, range(len(starts)), "packed", self.model.token_multiple, self.shares_prefixes
        )
        starts = [starts[slot] for slot in microbatch.slots]  # sharing prefixes may have reordered them
        for tower, media in microbatch.towers.items():
            media.inputs.extend(decoded for start in starts for decoded in start.inputs.get(tower, ()))
        drafts = [draft for start in starts for draft in start.drafts]
        return Prefill(drafts, microbatch, self._filling(starts, microbatch))

    def decoding(self, drafts: list[Draft]) -> Decoding:
        """Build a step for these drafts. With none, it is a filler, which only takes part in EP's exchanges."""
        multiple = self.model.token_multiple
        rows = max(1, pages_for(len(drafts), multiple)) * multiple
        if self.graphs:
            rows = padded_rows(rows // multiple) * multiple
        tokens, slots = np.zeros((2, rows), np.int64)
        lengths = np.ones(rows, np.int32)
        positions = np.zeros(rows, np.float32)
        real = slice(len(drafts))
        tokens[real] = [draft.token_ids[-1] for draft in drafts]
        slots[real] = [draft.slot for draft in drafts]
        lengths[real] = [draft.length for draft in drafts]
        positions[real] = [draft.request.next_position + len(draft.token_ids) - 1 for draft in drafts]
        width = None if self.graphs else pages_for(lengths.max(), self.pages.page_size)  # a graph's is fixed
        table = self.pages.table[slots, :width]
        places = self.pages.places(slots, lengths.astype(np.int64) - 1)
        arrays = tokens, positions, table, lengths, places, slots
        return Decoding(drafts, Step(*(to_device(array, self.device) for array in arrays)))

    def input_shape(self, work: Pass, stage: int) -> tuple[int, int, int]:
        """Return the shape of what a pass carries into a pipeline stage."""
        if isinstance(work, Prefill):
            return self.model.boundary_shape(work.microbatch, stage)
        return local_tokens(len(work.step.tokens), self.model.config), 1, self.model.spec.decoder.hidden

    def _keys(self, drafts: list[Draft]) -> Ints:
        parts = [(draft.request.key, draft.number, len(draft.token_ids)) for draft in drafts]
        return draw_keys(self.seed, *np.array(parts, np.int64).reshape(-1, 3).T)

    def _draw(self, stage: Stage, hidden: Tensor, keys: Tensor) -> Tensor:
        options = self.options
        vocab_size = self.model.spec.decoder.vocab_size
        ids, log_probs = draw(
            stage.head(), hidden, keys, vocab_size, options.temperature, options.top_k, options.top_p
        )
        return torch.stack([ids.double(), log_probs.double()])

    def run(self, work: Pass, stage: Stage, received: Tensor | None) -> Tensor:
        """Return the next stage's input, or from the last stage each draft's token and log-prob as [2, drafts]."""
        if isinstance(work, Prefill):
            stage.set_input_tensor([received])
            output = stage.prefill(work.microbatch, self.caches, work.filling)
            if stage.post_process:
                output = output.index_select(0, work.filling.prompts)
        elif self.graphs:
            output = self.graphs.run(stage, work.step, received)
        else:
            output = stage.step(work.step, self.caches, received)
        if not stage.post_process:
            return output
        return self._draw(stage, output[: len(work.drafts)], to_device(self._keys(work.drafts), self.device))
