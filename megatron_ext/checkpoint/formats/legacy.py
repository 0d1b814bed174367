"""Reads Megatron's legacy checkpoints, `mp_rank_TT[_PPP]/model_optim_rng.pt`: a pickle for each TP and PP rank."""

import re
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch

from megatron_ext.checkpoint.containers.archives import Stored, damaged, read_archive, stored_tensor
from megatron_ext.checkpoint.containers.sharded_tensors import Box, ShardedTensors
from megatron_ext.checkpoint.formats.mcore_arguments import check_arguments
from megatron_ext.checkpoint.formats.mcore_layout import Name, shard_runs
from megatron_ext.models.spec import HEAD, ModelSpec
from megatron_ext.models.weights import Weight
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError

Chunk = dict[str, Stored]  # one rank's share of one pipeline stage
_FILE = "model_optim_rng.pt"
_RANK_FOLDER = re.compile(r"mp_rank_(\d\d)(?:_(\d{3}))?(_\d{3})?")  # TP, PP and EP ranks


def rank_file(tp_rank: int, pp_rank: int, pp: int) -> str:
    return f"mp_rank_{tp_rank:02d}" + (f"_{pp_rank:03d}" if pp > 1 else "") + f"/{_FILE}"


def _read_file(path: Path) -> tuple[list[Chunk], object]:
    """A rank's virtual stages, and its saved arguments."""
    if not path.is_file():
        raise InputError(f"{path} is missing; copy the whole checkpoint, with every rank's folder")
    try:
        saved = read_archive(path)
        virtual = [f"model{n}" for n in range(len(saved)) if f"model{n}" in saved]
        chunks = [
            {name: stored_tensor(v) for name, v in saved[key].items() if not name.endswith("_extra_state")}
            for key in (["model"] if "model" in saved else virtual)
        ]
        arguments = saved.get("args")
    except Exception as error:  # a damaged pickle can fail in any way
        raise damaged(path, "the file", error) from None
    if not chunks:
        raise InputError(f"{path} holds no `model`; give a checkpoint that Megatron saved")
    if odd := [name for chunk in chunks for name, tensor in chunk.items() if tensor is None]:
        if odd[0] == "language_model":
            raise InputError(
                f"{path} holds a model from before megatron-core; export it with the code that trained it"
            )
        raise InputError(f"{path}: {odd[0]} is not a plain tensor; use a checkpoint of unquantized weights")
    progress.tick()
    return [{name: tensor for name, tensor in chunk.items() if tensor} for chunk in chunks], arguments


def _read_stages(folder: Path, spec: ModelSpec) -> list[list[Chunk]]:
    """[stage][TP rank], with stages in the order that a token meets them."""
    found = (_RANK_FOLDER.fullmatch(path.name) for path in sorted(folder.iterdir()))
    ranks = [match for match in found if match]
    if not ranks or any(match[3] for match in ranks):
        raise InputError(
            f"{folder}: only mp_rank_TT and mp_rank_TT_PPP are supported, not expert parallelism"
        )
    # The arguments reveal a lost last folder, which the folders' names cannot.
    _, arguments = _read_file(folder / ranks[0][0] / _FILE)
    check_arguments(arguments, spec, folder)
    sizes = (getattr(arguments, f"{kind}_model_parallel_size", 1) for kind in ("tensor", "pipeline"))
    tp, pp = (size if isinstance(size, int) else 1 for size in sizes)
    tp = max(tp, *(int(match[1]) + 1 for match in ranks))
    pp = max(pp, *(max(2, int(match[2]) + 1) if match[2] else 1 for match in ranks))
    files = [[_read_file(folder / rank_file(t, p, pp))[0] for t in range(tp)] for p in range(pp)]
    if len({len(chunks) for stage in files for chunks in stage}) > 1:
        raise InputError(
            f"{folder}: the ranks differ in their virtual stages, so they are not of one checkpoint"
        )
    return [[chunks[v] for chunks in files[p]] for v, p in product(range(len(files[0][0])), range(pp))]


@dataclass(frozen=True)
class _Shard(Box):
    tensor: Stored

    def find(self, folder: Path) -> Stored:
        return self.tensor


def _shards(folder: Path, name: str, weight: Weight | None, tensors: list[Stored]) -> list[_Shard]:
    """Places each TP rank's tensor within the whole parameter."""
    shape = tensors[0].shape
    box = name, shape, tensors[0].storage.dtype, (0,) * len(shape), shape
    shards = [_Shard(*box, str(t.storage.path.relative_to(folder)), t) for t in tensors]
    if weight is None or weight.axis is None or weight.axis >= len(shape):
        if not all(torch.equal(shards[0].values(folder), copy.values(folder)) for copy in shards[1:]):
            progress.warn(f"the TP ranks' copies of {name} differ in {folder}; rank 0's is used")
        return shards[:1]
    axis = weight.axis
    placed = []
    whole = (*shape[:axis], shape[axis] * len(shards), *shape[axis + 1 :])
    for rank, shard in enumerate(shards):
        for start, at, size in shard_runs(weight, shape[axis], rank, len(shards)):
            tensor = shard.tensor.rows(start, start + size) if axis == 0 else shard.tensor
            offsets = tuple(at if a == axis else 0 for a in range(len(shape)))
            placed.append(replace(shard, whole=whole, offsets=offsets, sizes=tensor.shape, tensor=tensor))
    return placed


def open_legacy(folder: Path, spec: ModelSpec) -> ShardedTensors:
    """Whole parameters under their local names, with layers numbered through the whole model."""
    stages = _read_stages(folder, spec)
    table = {weight.name: weight for weight in spec.weights}
    table.setdefault(HEAD, spec.embedding)  # the last stage's copy of a tied embedding
    blocks: dict[str, list[_Shard]] = {}
    first_layer = 0
    for chunks in stages:
        outlines = [{name: (t.shape, t.storage.dtype) for name, t in chunk.items()} for chunk in chunks]
        if any(outline != outlines[0] for outline in outlines):
            raise InputError(
                f"{folder}: the TP ranks hold different tensors, so they are not of one checkpoint"
            )
        names = {key: Name.parse(key) for key in chunks[0]}
        for key, name in names.items():
            whole = name.spelt(-first_layer)
            if whole in blocks:
                raise InputError(f"{folder} holds {whole} twice, so its files are not of one checkpoint")
            blocks[whole] = _shards(folder, whole, table.get(whole), [chunk[key] for chunk in chunks])
        first_layer += len({name.layer for name in names.values()} - {None})
    files = {tensor.storage.path for chunks in stages for chunk in chunks for tensor in chunk.values()}
    return ShardedTensors(folder, blocks, sorted(files))
