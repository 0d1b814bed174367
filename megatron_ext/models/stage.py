"""Run one pipeline stage: some layers, with the embedding if the stage is first and the head if it is last.

Text embeddings pass through every stage, and each tower's features replace their placeholders where that
tower ends. Every CP rank runs the towers whole.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_ext.data.batch.microbatch import Microbatch
from megatron_ext.data.media.modalities import Ints
from megatron_ext.kernels.cache import Filling, Step
from megatron_ext.kernels.gradients import gradient_placeholder
from megatron_ext.kernels.heads.fused import FusedHead, RewardHead, tile_rows
from megatron_ext.models.blocks.base import Context, DeepStack
from megatron_ext.models.boundary import Boundary, Flow
from megatron_ext.models.config import token_multiple
from megatron_ext.models.decoder import build_decoder
from megatron_ext.models.experts.routing import RoutedTokens, Routing
from megatron_ext.models.linear import ColumnLinear
from megatron_ext.models.lora import dropout_keys
from megatron_ext.models.norm import Embedding
from megatron_ext.models.placeholders import Placeholders
from megatron_ext.models.spec import ModelSpec
from megatron_ext.models.towers.part import TowerPart
from megatron_ext.options.tuning import Component
from megatron_ext.parallel import mcore
from megatron_ext.parallel.groups import Groups
from megatron_ext.parallel.mcore import TransformerConfig, tensor_parallel
from megatron_ext.parallel.transfers import to_device

DropoutSeed = tuple[int, int] | None  # the run's seed and the step; None without LoRA dropout
Caches = Mapping[nn.Module, Sequence[Tensor]]  # as `Context.caches`


def _local_run(tokens: Ints, group: ProcessGroup) -> Ints:
    """Return this rank's equal share of an array's first axis."""
    return np.split(tokens, group.size())[group.rank()].copy()


class _GivenGradient(torch.autograd.Function):
    """This autograd function returns a dummy loss, whose backward gives the hidden states a precomputed gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.weight = weight
        return hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return ctx.saved_tensors[0], None if ctx.weight is None else gradient_placeholder(ctx.weight), None


class Stage(mcore.LanguageModule):
    """A stage holds one rank's shards of a range of units, under the names of megatron-core's `GPTModel`."""

    model_type = mcore.ModelType.encoder_or_decoder

    def __init__(
        self, config: TransformerConfig, model: ModelSpec, groups: Groups, index: int, units: range
    ) -> None:
        super().__init__(config=config, pg_collection=groups.collection)
        spec = model.decoder
        layout = groups.layout
        self.model_spec = model
        self.spec = spec
        self.units = units
        self.layers = model.layers_in(units, "decoder")
        self.mixers = list(dict.fromkeys(spec.blocks[layer].mixer for layer in self.layers))
        self.device = groups.device
        self.groups = groups
        self.tp = groups.tp
        self.pre_process = index == 0
        self.post_process = index == layout.stages - 1
        self.vp_stage = index // layout.pp if layout.virtual_stages > 1 else None
        self.share_embeddings_and_output_weights = spec.tied
        self.head_is_embedding = spec.tied and self.pre_process  # one parameter, not a copy
        # Rounded to the weights' dtype, as the model was trained.
        scale = torch.tensor(spec.embedding_scale, dtype=config.params_dtype, device="cpu")
        self.embedding_scale = scale.item()
        self.reads_image_tokens = any(sublayer.reads_image_tokens for sublayer in spec.sublayers)
        self.received: Tensor | None = None
        self.selective_recompute = False
        # `Model` fills these: the stacks and components that earlier stages train, and all that any stage does.
        self.trained_upstream: set[tuple[str, Component]] = set()
        self.trained_components: set[Component] = set()

        vocab_size = spec.vocab_size + -spec.vocab_size % layout.tp
        self.head_rows = tile_rows(vocab_size // layout.tp, groups.hardware)
        shared = {"config": config, "init_method": config.init_method, "tp_group": groups.tp}
        if self.pre_process:
            by_token = layout.sequence_parallel
            table = Embedding(vocab_size, spec.hidden, reduce_scatter_embeddings=by_token, **shared)
            table.padding_id = spec.padding_id
            self.embedding = nn.ModuleDict({"word_embeddings": table})
        self.towers: list[TowerPart] = []
        for tower in model.towers:
            if blocks := model.layers_in(units, tower.name):
                self.towers.append(TowerPart(config, model, tower, blocks, groups.tp))
                self.add_module(tower.name, self.towers[-1])
        if self.layers:
            specs = {layer: spec.blocks[layer] for layer in self.layers}
            self.decoder = build_decoder(config, groups, specs, self.post_process, self.vp_stage)
        if self.post_process and spec.is_classifier:
            self.output_layer = nn.Linear(spec.hidden, 1, bias=False, dtype=config.params_dtype)
        elif self.post_process:
            shared["skip_weight_param_allocation"] = self.head_is_embedding
            self.output_layer = ColumnLinear(spec.hidden, vocab_size, bias=False, **shared)
        self.setup_embeddings_and_output_layer()

    def named_weights(self) -> dict[str, nn.Parameter]:
        """Return the stage's parameters under their names in the whole model."""
        named = {}
        for local, parameter in self.named_parameters():
            name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda match: str(self.layers[int(match[0])]), local)
            named[name] = parameter
        return named

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.received = received[0]

    def forward(
        self, batch: Microbatch, dropout_seed: DropoutSeed = None, routing: Routing | None = None
    ) -> Tensor:
        """Return what the next stage receives. The last stage returns [targets, H] on every TP and CP rank."""
        return self._run(batch, dropout_seed, self._context(batch, dropout_seed, routing))

    def prefill(self, batch: Microbatch, caches: Caches, filling: Filling) -> Tensor:
        """Run a microbatch of prompts as `forward` does, and keep in `caches` what their answers need of them."""
        return self._run(
            batch, None, replace(self._context(batch, None, None), caches=caches, filling=filling)
        )

    def step(self, step: Step, caches: Caches, received: Tensor | None) -> Tensor:
        """Run one new token of each row, after those in `caches`. The last stage returns [rows, H]."""
        x = received
        if x is None:
            x = self._embed(step.tokens.chunk(self.groups.cp.size())[self.groups.cp.rank()][:, None])
        if self.layers:
            prepared = {mixer: mixer.prepare_step(step) for mixer in self.mixers}
            context = Context(prepared, None, None, caches=caches, step=step)
            x = self.decoder(hidden_states=x, attention_mask=None, packed_seq_params=context)
        return self._for_head(x)[:, 0] if self.post_process else x

    def _run(self, batch: Microbatch, dropout_seed: DropoutSeed, context: Context) -> Tensor:
        flow = self._start(batch)
        for tower in self.towers:
            if tower.spec.name in batch.towers:
                self._encode(tower, flow, batch, dropout_seed)
        if self.layers:
            flow.text = self._decode(flow, batch, context)
        if not self.post_process:
            return Boundary(self.model_spec, self.units.stop, batch, self.config).pack(flow)
        return self._for_head(flow.text)[: len(batch.targets), 0]

    def _for_head(self, x: Tensor) -> Tensor:
        """Give every TP and CP rank all the tokens of the last layer's output."""
        # Backward sums the TP and CP ranks' terms of the head's hidden gradient.
        if self.groups.token_shards.size() > 1:
            x = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.groups.token_shards)
        if not self.config.sequence_parallel:
            x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.tp)
        return x

    def _dropout_keys(self, identities: Ints, seed: DropoutSeed) -> Tensor | None:
        return None if seed is None else to_device(dropout_keys(identities, *seed), self.device)

    def _embed(self, tokens: Tensor) -> Tensor:
        x = self.embedding["word_embeddings"](tokens)
        return x if self.embedding_scale == 1 else x * self.embedding_scale

    def _start(self, batch: Microbatch) -> Flow:
        if self.pre_process:
            return Flow(self._embed(to_device(_local_run(batch.tokens.T, self.groups.cp), self.device)))
        assert self.received is not None
        flow = Boundary(self.model_spec, self.units.start, batch, self.config).unpack(self.received)
        self.received = None
        stack = self.model_spec.units[self.units.start].stack
        if flow.rows is not None and (stack, "tower") not in self.trained_upstream:
            # A frozen tower then keeps no activations; the text still sends a gradient.
            flow.rows = flow.rows.detach()
        return flow

    def _encode(self, tower: TowerPart, flow: Flow, batch: Microbatch, dropout_seed: DropoutSeed) -> None:
        media = batch.towers[tower.spec.name]
        rows, deep = tower(media, flow.rows, self._dropout_keys(media.identities[:, None], dropout_seed))
        flow.deep |= deep
        flow.rows = rows if tower.layer_range.stop < tower.spec.layers else None
        if flow.rows is None:
            placeholders = Placeholders(media, flow.text, self.groups)
            flow.text = placeholders.put(flow.text, placeholders.select(rows))

    def _decode(self, flow: Flow, batch: Microbatch, context: Context) -> Tensor:
        x = flow.text
        # Recomputed layers above a frozen embedding would get no gradient. And under EP, a replica without media
        # would skip the all-to-alls of backward, which its peers run for their encoders.
        peers_may_need = self.groups.layout.ep > 1 and self.trained_components - {"decoder"}
        if self.training and (self.config.recompute_granularity or peers_may_need) and not x.requires_grad:
            x.requires_grad_()
        deep = None
        layers = [layer for layer in flow.deep if layer in self.layers]
        if layers:
            placeholders = Placeholders(batch.towers["vision"], x, self.groups)
            deep = torch.stack([placeholders.select(flow.deep[layer]) for layer in layers])
            context = replace(context, deepstack=DeepStack(placeholders, layers))
        # Recomputation treats `context` as an input. Inside ours, each layer would run the tower's backward again.
        return self.decoder(hidden_states=x, attention_mask=None, context=deep, packed_seq_params=context)

    def _routed(self, routing: Routing | None, tokens: Ints, counts: Ints) -> RoutedTokens | None:
        if routing is None:
            return None
        tokens, counts = (_local_run(each, self.groups.token_shards) for each in (tokens, counts))
        return RoutedTokens(routing, tokens, to_device(counts.astype(np.float32), self.device))

    def _is_image(self, batch: Microbatch, tokens: Ints) -> Tensor | None:
        """Return 1 at image tokens and 0 elsewhere, for this rank's share of `tokens`: flat indices into [S, B]."""
        if "vision" not in batch.towers or not self.reads_image_tokens:
            return None
        is_image = np.isin(_local_run(tokens, self.groups.token_shards), batch.towers["vision"].places)
        return to_device(is_image[..., None], self.device).to(self.config.params_dtype)

    def _context(self, batch: Microbatch, seed: DropoutSeed, routing: Routing | None) -> Context:
        if not self.layers:
            return Context({}, None, None)
        identities = batch.identities.T
        keys = self._dropout_keys(_local_run(identities, self.groups.cp), seed)
        routed = self._routed(routing, np.arange(identities.size), batch.token_counts)
        prepared = {mixer: mixer.prepare(batch, self.device) for mixer in self.mixers}
        tokens = np.arange(identities.size).reshape(identities.shape)
        selective = self.selective_recompute and torch.is_grad_enabled()
        context = Context(
            prepared, keys, routed, self._is_image(batch, tokens), selective_recompute=selective
        )
        if not self.post_process:
            return context
        padding = 0, -len(batch.sources) % token_multiple(self.config)
        sources = np.pad(batch.sources, padding)
        keys = self._dropout_keys(_local_run(identities.flatten()[sources], self.groups.cp), seed)
        routed = self._routed(routing, sources, np.pad(np.ones_like(batch.sources), padding))
        is_image = self._is_image(batch, sources[:, None])
        of_sources = replace(context, dropout_keys=keys, routed=routed, is_image=is_image)
        return replace(context, sources=to_device(sources, self.device), of_sources=of_sources)

    @property
    def head_weight(self) -> Tensor:
        return self.shared_embedding_or_output_weight() if self.spec.tied else self.output_layer.weight

    def head(self) -> FusedHead:
        """Return the fused head over this rank's rows of the vocabulary, without the padding that TP needs.

        CP ranks split those rows again, and each scores every target, so that no objective needs to know of CP.
        """
        weight = self.head_weight
        group = self.groups.tp_cp
        if self.spec.is_classifier:  # its weight's gradient is summed over CP, and not over TP
            total = getattr(weight, "main_grad", None) if self.groups.cp.rank() == 0 else None
            return RewardHead(weight, total, gives_hidden_gradient=group.rank() == 0)
        ids = self.spec.scored_ids(self.groups.layout, group.rank())
        first_row = ids.start - self.tp.rank() * len(weight)
        rows = slice(first_row, first_row + len(ids))
        gradient = weight.main_grad[rows] if hasattr(weight, "main_grad") else None
        return FusedHead(weight[rows], gradient, ids.start, group, rows=self.head_rows)

    def backward_root(self, hidden: Tensor, gradient: Tensor) -> Tensor:
        # If this stage embeds too, the lookup's backward reports the weight as ready.
        return _GivenGradient.apply(hidden, None if self.head_is_embedding else self.head_weight, gradient)
