"""Moves weights between whole Hugging Face tensors and the ranks' shards, one parameter at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint.tensors import TensorSource, is_finite, read_shard
from megatron_ext.models.model import Binding, Model
from megatron_ext.models.weights import Weight
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError


@torch.no_grad()
def load(bindings: Iterable[Binding], source: TensorSource, dp: dist.ProcessGroup) -> None:
    """DP replicas take turns to read, and pass on what they read, so the job reads each byte once."""
    largest_first = sorted(bindings, key=lambda binding: -binding.parameter.numel())
    for binding in largest_first[dp.rank() :: dp.size()]:
        read_shard(source, binding.slices, binding.parameter)
        if not is_finite(binding.parameter):
            names = " or ".join(part.name for part in binding.weight.parts)
            dtype = str(binding.parameter.dtype).removeprefix("torch.")
            raise InputError(
                f"the starting model's {names} is not finite in {dtype}; check its weights in "
                f"{source.files[0].parent}, or use a wider --dtype"
            )
    if dp.size() > 1:
        for number, binding in enumerate(largest_first):
            dist.broadcast(binding.parameter.data, group=dp, group_src=number % dp.size())
            progress.tick()


def assemble(weight: Weight, shards: list[Tensor]) -> Iterator[Tensor]:
    """Each whole part of `weight`, from the shards of all TP ranks in order."""
    held = [(piece, shard) for rank, shard in enumerate(shards) for piece in weight.slices(rank, len(shards))]
    held.sort(key=lambda entry: entry[0].start)
    for part in weight.parts:
        pieces = [piece.read(shard) for piece, shard in held if piece.part == part]
        yield torch.cat(pieces, weight.axis or 0) if len(pieces) > 1 else pieces[0]


class Transfer:
    """Brings a weight's shards to one rank. All ranks make one, and ask for the same weights in the same order."""

    def __init__(self, model: Model, value: Callable[[Binding], Tensor], dtype: torch.dtype) -> None:
        self.model = model
        self.value = value
        self.dtype = dtype
        self.held = {binding.weight.name: binding for binding in model.bindings if binding.primary}
        everyone: list[list[str]] = [[]] * model.groups.layout.ranks
        dist.all_gather_object(everyone, list(self.held) if model.groups.dp.rank() == 0 else [])
        self._first_holders: dict[str, list[int]] = defaultdict(list)
        for rank, names in enumerate(everyone):
            for name in names:
                self._first_holders[name].append(rank)

    def holders(self, weight: Weight, replica: int) -> list[int]:
        """The ranks of one DP replica that have its shards, in TP order."""
        return [rank + replica * self.model.groups.layout.tp for rank in self._first_holders[weight.name]]

    def collect(self, weight: Weight, receiver: int) -> list[Tensor]:
        """From the receiver's own replica. Empty on every other rank."""
        groups = self.model.groups
        rank = dist.get_rank()
        layout = groups.layout
        shards = []
        for holder in self.holders(weight, receiver // layout.tp % layout.dp):
            if rank == holder:
                shard = self.value(self.held[weight.name]).detach().to(self.dtype).contiguous()
                if rank != receiver:
                    dist.send(shard, receiver)
            elif rank == receiver:
                shard = torch.empty(weight.local_shape(layout.tp), dtype=self.dtype, device=groups.device)
                dist.recv(shard, holder)
            if rank == receiver:
                shards.append(shard)
        return shards


def gather(
    model: Model, weights: Iterable[Weight], value: Callable[[Binding], Tensor], dtype: torch.dtype
) -> Iterator[Tensor]:
    """On rank 0, yields every part of `weights` whole. Other ranks yield nothing, but must iterate too.

    `value` is called on every DP replica in the same order, so it may use DP collectives.
    """
    transfer = Transfer(model, value, dtype)
    for weight in weights:
        if model.groups.dp.rank() > 0 and weight.name in transfer.held:
            value(transfer.held[weight.name])
        elif shards := transfer.collect(weight, 0):
            yield from assemble(weight, shards)
