"""Writes a model as a megatron-core checkpoint, one shard of one parameter at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise, product
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.checkpoint.containers.archives import Pending, Shape, write_archive
from megatron_ext.checkpoint.containers.torch_dist import write_blocks, write_index
from megatron_ext.checkpoint.formats.legacy import rank_file
from megatron_ext.checkpoint.formats.mcore_arguments import saved_arguments
from megatron_ext.checkpoint.formats.mcore_layout import FINAL_NORM, LAYERS, Name, shard_runs
from megatron_ext.checkpoint.tensors import TensorSource, read_shard
from megatron_ext.models.blocks.base import NORMS
from megatron_ext.models.spec import HEAD, ModelSpec
from megatron_ext.models.weights import Weight
from megatron_ext.util.allocator import release_freed_memory
from megatron_ext.util.hub import TRACKER

_RELEASE = "release"  # Megatron starts from such a checkpoint at iteration 0, with a new optimizer


def _weights_stored_with(spec: ModelSpec, layers: range) -> Iterator[Weight]:
    """The head and its norm are on the last stage, and all else that is not a decoder layer on the first."""
    for weight in spec.weights:
        layer = Name.parse(weight.name).layer
        outer = spec.decoder.layers - 1 if weight.name in (HEAD, FINAL_NORM) else 0
        if (outer if layer is None else layer) in layers:
            yield weight


def _extra_state(name: str) -> str:
    return name.removesuffix("weight") + "_extra_state"


@dataclass(frozen=True)
class McoreWriter:
    """Writes `source` in either format, cut for `tp` x `pp` ranks."""

    spec: ModelSpec
    source: TensorSource
    dtypes: Mapping[str, torch.dtype]  # by Hugging Face name
    tp: int
    pp: int
    advance: Callable[[int], None]  # by elements written

    @property
    def _stages(self) -> list[range]:
        """Megatron-LM can be told the size of the first and the last stage only, so those take what is left over."""
        layers = self.spec.decoder.layers
        share, extra = divmod(layers, self.pp)
        cuts = [stage * share + -(-extra // 2) for stage in range(1, self.pp)]
        return [range(*bounds) for bounds in pairwise([0, *cuts, layers])]

    def _dtype(self, weight: Weight) -> torch.dtype:
        return reduce(torch.promote_types, (self.dtypes[part.name] for part in weight.parts))

    def _shard(self, weight: Weight, rank: int, dtype: torch.dtype) -> Tensor:
        release_freed_memory()
        local = torch.empty(weight.local_shape(self.tp), dtype=dtype)
        read_shard(self.source, weight.slices(rank, self.tp), local)
        if rank == 0 or weight.axis is not None:
            self.advance(local.numel())
        return local

    def _common(self, engine: bool) -> dict[str, object]:
        arguments = saved_arguments(self.spec, self.tp, self._stages, engine=engine)
        return {"args": arguments, "checkpoint_version": 3.0, "iteration": 0}

    def _release(self, root: Path) -> Path:
        (root / TRACKER).write_text(_RELEASE)
        (root / _RELEASE).mkdir()
        return root / _RELEASE

    def legacy(self, root: Path, *, engine: bool) -> None:
        folder = self._release(root)
        for (stage, layers), rank in product(enumerate(self._stages), range(self.tp)):
            weights = list(_weights_stored_with(self.spec, layers))
            last = stage == self.pp - 1
            if self.spec.decoder.tied and last and stage > 0:
                weights.append(replace(self.spec.embedding, name=HEAD))
            model: dict[str, Pending | None] = {_extra_state(HEAD): None} if last else {}
            for weight in weights:
                local = Name.parse(weight.name)
                name = (local.in_engine(self.spec) if engine else local).spelt(layers.start)
                dtype = self._dtype(weight)
                shard = partial(self._shard, weight, rank, dtype)
                model[name] = Pending(weight.local_shape(self.tp), dtype, shard)
                if weight.role == "linear":
                    model[_extra_state(name)] = None
            path = folder / rank_file(rank, stage, self.pp)
            path.parent.mkdir()
            write_archive(path, {"model": model, **self._common(engine)})

    def _boxes(
        self, layers: range, rank: int, dtypes: Mapping[str, torch.dtype]
    ) -> Iterator[tuple[str, Shape, Shape, Tensor]]:
        for weight in _weights_stored_with(self.spec, layers):
            if weight.axis is None and rank > 0:
                continue
            name = Name.parse(weight.name)
            axis = weight.axis or 0
            tp = 1 if weight.axis is None else self.tp
            shard = self._shard(weight, rank, dtypes[name.stacked(self.spec)])
            whole = tuple(size * tp if a == axis else size for a, size in enumerate(shard.shape))
            for start, at, size in shard_runs(weight, shard.shape[axis], rank, tp):
                offsets = tuple(at if a == axis else 0 for a in range(len(whole)))
                values = shard.narrow(axis, start, size)
                if name.layer is None:
                    yield name.stacked(self.spec), whole, offsets, values
                else:
                    stack = self.spec.decoder.layers, *whole
                    yield name.stacked(self.spec), stack, (name.layer, *offsets), values[None]

    def _extra_states(self) -> Iterator[str]:
        """What a `GPTModel` asks for beside its weights. Transformer Engine's norms and attention ask too."""
        blocks = self.spec.decoder.blocks
        for weight in self.spec.weights:
            name = Name.parse(weight.name)
            if name.layer is not None and name.rest.endswith(".weight") and name.rest not in NORMS.values():
                yield f"{_extra_state(LAYERS + name.rest)}/shard_{name.layer}_{len(blocks)}"
        for layer, block in enumerate(blocks):
            for module, sublayer in block.sublayers.items():
                for inner in sublayer.weightless_modules:
                    yield f"{LAYERS}{module}.{inner}._extra_state/shard_{layer}_{len(blocks)}"
        yield f"{_extra_state(FINAL_NORM)}/shard_0_1"

    def torch_dist(self, root: Path) -> None:
        folder = self._release(root)
        dtypes: dict[str, torch.dtype] = {}  # all layers of a parameter are one tensor
        for weight in self.spec.weights:
            key = Name.parse(weight.name).stacked(self.spec)
            dtype = self._dtype(weight)
            dtypes[key] = torch.promote_types(dtypes.get(key, dtype), dtype)
        blocks = []
        for number, (layers, rank) in enumerate(product(self._stages, range(self.tp))):
            blocks += write_blocks(folder, number, self._boxes(layers, rank, dtypes))
        write_index(folder, blocks, self._common(engine=True), self._extra_states())
