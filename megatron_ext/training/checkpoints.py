"""Checkpoints that resume at any layout: whole tensors under Hugging Face names, in `torch_dist` form."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint.containers.torch_dist import Block, Shape, write_blocks, write_index
from megatron_ext.checkpoint.formats.experts import write_layout_note
from megatron_ext.checkpoint.formats.training_state import (
    PISSA_START,
    PREFIXES,
    TrainingState,
    open_checkpoint,
    write_state,
)
from megatron_ext.checkpoint.tensors import is_finite, read_shard
from megatron_ext.checkpoint.transfer import by_replicas
from megatron_ext.models.model import Binding
from megatron_ext.parallel import status
from megatron_ext.parallel.together import on_rank_zero, together
from megatron_ext.training.engine import Engine
from megatron_ext.training.logs import Metrics
from megatron_ext.training.output import Output
from megatron_ext.training.resuming import none_is_sound, pass_over, resume_signature
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import publish, remove


def _own_tensors(engine: Engine) -> list[tuple[str, Binding, Tensor]]:
    """What this rank writes, each after its prefix. Replicas take turns, so that all of them share the writing."""
    own = []
    kinds = ["weight"] if engine.job.options.save_weights_only else list(PREFIXES)
    # Turns are counted within each group. Experts' copies span TP ranks, which differ in their other primary weights.
    groups = by_replicas(binding for binding in engine.model.trained if binding.primary).values()
    for number, binding in (turn for copied in groups for turn in enumerate(copied)):
        is_own = number % binding.replicas.size() == binding.replicas.rank()
        for kind in kinds:
            whole = engine.optimizer.whole(binding, kind)
            if is_own:
                is_copy = engine.optimizer.sharded and binding.replicas.size() > 1
                own.append((PREFIXES[kind], binding, whole.cpu() if is_copy else whole))
        if is_own and binding.weight.name in engine.pissa_start:
            own.append((PISSA_START, binding, engine.pissa_start[binding.weight.name].float()))
    return own


def _boxes(tensors: list[tuple[str, Binding, Tensor]]) -> Iterator[tuple[str, Shape, Shape, Tensor]]:
    for prefix, binding, local in tensors:
        for piece in binding.slices:
            offsets = tuple(piece.start if axis == piece.axis else 0 for axis in range(len(piece.shape)))
            yield prefix + piece.part.name, piece.part.shape, offsets, piece.read(local)


def save_checkpoint(
    engine: Engine,
    output: Output,
    step: int,
    metrics: Metrics,
    validation: Sequence[tuple[int, float | None]] | None = None,
) -> None:
    """If a disk fails any rank, all get the `OSError`, and the draft is removed."""
    status.enter("saving")
    final = output.checkpoint(step)
    rank = dist.get_rank()
    draft = final.with_name(f".{final.name}.partial")
    tensors = _own_tensors(engine)

    def write() -> list[Block]:
        draft.mkdir(parents=True, exist_ok=True)
        return write_blocks(draft, rank, _boxes(tensors))

    def complete(blocks: list[Block]) -> None:
        write_index(draft, blocks, {"iteration": step})
        fields = {
            "step": step,
            "course": resume_signature(engine.job),
            "metrics": metrics,
            "weights_only": engine.job.options.save_weights_only,
            "validation": validation or [],
            "base": engine.job.base,
            "starting_adapter": engine.job.options.adapter,
        }
        write_state(draft, fields | engine.optimizer.counters())
        engine.job.description.write(draft)
        write_layout_note(draft, engine.job.expert_layout)
        publish(draft, final)

    try:
        blocks = [block for written in together(write) for block in written]
        on_rank_zero(partial(complete, blocks))
    except OSError:
        if rank == 0:
            remove(draft)
        raise


def _load(engine: Engine, folder: Path, kinds: Sequence[str]) -> TrainingState:
    """Replicas take turns to read, and pass on what they read, so the job reads each byte once."""
    status.enter("loading")
    opened = []
    together(lambda: opened.append(open_checkpoint(folder)))
    state, source = opened[0]
    if state.weights_only and len(kinds) > 1:
        raise status.AgreedRefusal(f"{folder} was saved with --save-weights-only, so it cannot be resumed")
    problems: list[InputError] = []

    def read(binding: Binding, kind: str) -> Tensor:
        values = torch.empty(binding.parameter.shape)
        try:
            if not problems:
                read_shard(source, binding.slices, values, PREFIXES[kind])
                if not is_finite(values.to(engine.model.dtype) if kind == "weight" else values):
                    raise InputError(f"{folder}: {PREFIXES[kind]}{binding.slices[0].part.name} is not finite")
        except InputError as problem:
            problems.append(problem)  # the other replicas still wait for this one's turn
        except KeyError as name:
            problems.append(InputError(f"{folder} lacks {name}"))
        return values

    for replicas, copied in by_replicas(engine.model.trained).items():
        wanted = list(product(copied, kinds))
        for first in range(0, len(wanted), replicas.size()):
            turns = wanted[first : first + replicas.size()]
            own = {n: read(*turn) for n, turn in enumerate(turns) if n == replicas.rank()}
            for replica, (binding, kind) in enumerate(turns):
                values = torch.empty(binding.parameter.shape, device=engine.groups.device)
                if replica in own:
                    values.copy_(own[replica])
                dist.broadcast(values, group=replicas, group_src=replica)
                engine.optimizer.restore(binding, kind, values)

    def report() -> None:
        if problems:
            raise problems[0]

    together(report)
    return state


def load_weights(engine: Engine, folder: Path) -> None:
    """Only the trained weights; the optimizer's moments and counters stay. All ranks call it, and get any refusal."""
    _load(engine, folder, ["weight"])


def load_checkpoint(engine: Engine, folder: Path) -> TrainingState:
    """The trained weights and the optimizer. All ranks call it, and get any refusal."""
    state = _load(engine, folder, list(PREFIXES))
    engine.optimizer.restore_counters(state.model_dump())
    return state


def load_newest_sound(engine: Engine, output: Output, steps: list[int]) -> TrainingState:
    """Each attempt overwrites all that the one before it loaded."""
    for step in steps:
        try:
            state = load_checkpoint(engine, output.checkpoint(step))
        except status.AgreedRefusal as error:
            damage = pass_over(error)
        else:
            progress.say(f"Resumed after step {step}")
            return state
    raise status.AgreedRefusal(none_is_sound(output, damage))
