"""Moves weights between whole Hugging Face tensors and the ranks' shards, one parameter at a time."""

from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint.tensors import TensorSource, read_shard
from megatron_ext.models.model import Binding, Model
from megatron_ext.models.weights import Weight


def load(bindings: Iterable[Binding], source: TensorSource) -> None:
    for binding in bindings:
        read_shard(source, binding.slices, binding.parameter)


def assemble(weight: Weight, shards: list[Tensor]) -> Iterator[Tensor]:
    """Each whole part of `weight`, from the shards of all TP ranks in order."""
    held = [(piece, shard) for rank, shard in enumerate(shards) for piece in weight.slices(rank, len(shards))]
    held.sort(key=lambda entry: entry[0].start)
    for part in weight.parts:
        pieces = [piece.read(shard) for piece, shard in held if piece.part == part]
        yield torch.cat(pieces, weight.axis or 0) if len(pieces) > 1 else pieces[0]


def gather(
    model: Model, weights: Iterable[Weight], value: Callable[[Binding], Tensor], dtype: torch.dtype
) -> Iterator[Tensor]:
    """On rank 0, yields every part of `weights` whole. Other ranks yield nothing, but must iterate too.

    `value` is called on every DP replica in the same order, so it may use DP collectives.
    """
    groups, rank = model.groups, dist.get_rank()
    held = {binding.weight.name: binding for binding in model.bindings if binding.primary}
    senders: list[set[str]] = [set()] * groups.layout.ranks
    dist.all_gather_object(senders, set(held) if groups.dp.rank() == 0 else set())
    for weight in weights:
        own = value(held[weight.name]).detach().to(dtype).contiguous() if weight.name in held else None
        if rank == 0:
            shards = []
            for sender in (sender for sender, names in enumerate(senders) if weight.name in names):
                if sender == 0 and own is not None:
                    shards.append(own)
                else:
                    shards.append(
                        torch.empty(weight.local_shape(groups.layout.tp), dtype=dtype, device=groups.device)
                    )
                    dist.recv(shards[-1], sender)
            yield from assemble(weight, shards)
        elif own is not None and weight.name in senders[rank]:
            dist.send(own, 0)
