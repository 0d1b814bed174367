"""Checkpoints that resume at any layout: whole tensors under Hugging Face names, in `torch_dist` form."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint.tensors import read_shard
from megatron_ext.checkpoint.torch_dist import Shape, TorchDist, write_blocks, write_index
from megatron_ext.files import publish, read_json, remove, write_json
from megatron_ext.hub import TRAINING_STATE
from megatron_ext.models.model import Binding
from megatron_ext.parallel import status
from megatron_ext.training.engine import Engine
from megatron_ext.training.optimizer import MOMENTS
from megatron_ext.training.output import FORMAT, Output, course


def _prefix(kind: str) -> str:
    return "" if kind == "weight" else f"optimizer.{kind}."


def _own_tensors(engine: Engine) -> list[tuple[str, Binding, Tensor]]:
    """What this rank writes. DP replicas take turns, so that all of them share the writing."""
    dp, own = engine.groups.dp, []
    for number, binding in enumerate(binding for binding in engine.model.trained if binding.primary):
        for kind in ("weight", *MOMENTS):
            whole = engine.optimizer.whole(binding, kind)
            if number % dp.size() == dp.rank():
                own.append((kind, binding, whole.cpu() if engine.optimizer.sharded else whole))
    return own


def _boxes(tensors: list[tuple[str, Binding, Tensor]]) -> Iterator[tuple[str, Shape, Shape, Tensor]]:
    for kind, binding, local in tensors:
        for piece in binding.slices:
            offsets = tuple(piece.start if axis == piece.axis else 0 for axis in range(len(piece.shape)))
            yield _prefix(kind) + piece.part.name, piece.part.shape, offsets, piece.read(local)


def _together(action: Callable[[], Any], draft: Path) -> list[Any]:
    """Runs `action` on every rank. If a disk fails any of them, all stop and the draft is removed."""
    try:
        result = action()
    except OSError as error:
        result = error
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, result)
    if failure := next((result for result in results if isinstance(result, OSError)), None):
        if dist.get_rank() == 0:
            remove(draft)
        raise status.AgreedStop(
            f"could not write a checkpoint in {draft.parent}: {failure.strerror}. Earlier checkpoints are "
            "intact; make room and run again with --resume"
        )
    return results


def save_checkpoint(engine: Engine, output: Output, step: int, describe: Callable[[Path], None]) -> None:
    status.enter("saving")
    final, rank = output.checkpoint(step), dist.get_rank()
    draft = final.with_name(f".{final.name}.partial")
    tensors = _own_tensors(engine)

    def write() -> object:
        draft.mkdir(parents=True, exist_ok=True)
        return write_blocks(draft, rank, _boxes(tensors))

    blocks = [block for written in _together(write, draft) for block in written]

    def complete() -> None:
        write_index(draft, blocks, {"iteration": step})
        state = {"format": FORMAT, "step": step, "course": course(engine.job), **engine.optimizer.counters()}
        write_json(draft / TRAINING_STATE, state)
        describe(draft)
        publish(draft, final)
        output.prune(engine.job.options.keep_checkpoints)

    _together(complete if rank == 0 else lambda: None, draft)


def load_checkpoint(engine: Engine, folder: Path) -> None:
    status.enter("loading")
    source = TorchDist(folder)

    def read(binding: Binding, kind: str) -> Tensor:
        return read_shard(source, binding.slices, torch.empty(binding.parameter.shape), _prefix(kind))

    for binding in engine.model.trained:
        engine.optimizer.restore(binding, partial(read, binding))
    engine.optimizer.restore_counters(read_json(folder / TRAINING_STATE))
