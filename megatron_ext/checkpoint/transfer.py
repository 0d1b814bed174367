"""Moves weights between whole Hugging Face tensors and the ranks' shards, one parameter at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint.quantized import Quantized
from megatron_ext.checkpoint.tensors import TensorSource, is_finite, read_shard
from megatron_ext.models.model import Binding, Model
from megatron_ext.models.weights import Weight
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError


def by_replicas(bindings: Iterable[Binding]) -> dict[dist.ProcessGroup, list[Binding]]:
    """Under the group that holds their copies. The largest come first, so that turns within it are even."""
    found = defaultdict(list)
    for binding in sorted(bindings, key=lambda binding: -binding.parameter.numel()):
        found[binding.replicas].append(binding)
    return found


def _read(binding: Binding, source: TensorSource) -> None:
    if binding.packed:
        assert isinstance(source, Quantized)
        source.read_shard(binding.slices, binding.packed)
    else:
        read_shard(source, binding.slices, binding.parameter)
    values = binding.values()
    if not is_finite(values):
        faulty = next(piece for piece in binding.slices if not is_finite(piece.within(values)))
        dtype = str(values.dtype).removeprefix("torch.")
        raise InputError(
            f"the starting model's {faulty.part.name} is not finite in {dtype}; check its weights in "
            f"{source.files[0].parent}, or use a wider --dtype"
        )


@torch.no_grad()
def load(bindings: Iterable[Binding], source: TensorSource) -> None:
    """Replicas take turns to read, and pass on what they read, so the job reads each byte once."""
    for replicas, copied in by_replicas(bindings).items():
        for binding in copied[replicas.rank() :: replicas.size()]:
            _read(binding, source)
        for number, binding in enumerate(copied if replicas.size() > 1 else ()):
            for tensor in binding.packed.tensors if binding.packed else [binding.parameter.data]:
                dist.broadcast(tensor, group=replicas, group_src=number % replicas.size())
            progress.tick()


def assemble(weight: Weight, shards: list[Tensor]) -> Iterator[Tensor]:
    """Each whole part of `weight`, from all its shards in order."""
    held = [(piece, shard) for rank, shard in enumerate(shards) for piece in weight.slices(rank, len(shards))]
    by_part = defaultdict(list)
    for piece, shard in sorted(held, key=lambda entry: entry[0].start):
        by_part[piece.part.name].append((piece, shard))
    for part in weight.parts:
        pieces = [piece.read(shard) for piece, shard in by_part[part.name]]
        yield torch.cat(pieces, weight.axis or 0) if len(pieces) > 1 else pieces[0]


class Transfer:
    """Brings a weight's shards to one rank. All ranks make one, and ask for the same weights in the same order."""

    def __init__(self, model: Model, value: Callable[[Binding], Tensor], dtype: torch.dtype) -> None:
        self.model = model
        self.value = value
        self.dtype = dtype
        self.held = {binding.weight.name: binding for binding in model.bindings if binding.primary}
        names = [name for name, binding in self.held.items() if binding.replicas.rank() == 0]
        groups = dict.fromkeys(weight.placement.replicas for weight in model.table)
        peers = {group: dist.get_process_group_ranks(getattr(model.groups, group)) for group in groups}
        everyone = [(names, peers)] * model.groups.layout.ranks
        dist.all_gather_object(everyone, (names, peers))
        self._peers = [peers for _, peers in everyone]  # [rank][group]: the ranks that hold its copies
        self._first_holders: dict[str, list[int]] = defaultdict(list)
        for rank, (names, _) in enumerate(everyone):
            for name in names:
                self._first_holders[name].append(rank)

    def holders(self, weight: Weight, receiver: int) -> list[int]:
        """The ranks that have its shards, in order, within the receiver's own replica."""
        group = weight.placement.replicas
        replica = self._peers[receiver][group].index(receiver)
        return [self._peers[rank][group][replica] for rank in self._first_holders[weight.name]]

    def collect(self, weight: Weight, receiver: int) -> list[Tensor]:
        """Empty on every rank but the receiver."""
        rank = dist.get_rank()
        holders = self.holders(weight, receiver)
        shards = []
        for holder in holders:
            if rank == holder:
                shard = self.value(self.held[weight.name]).detach()
                shard = shard.to(self.model.groups.device, self.dtype).contiguous()
                if rank != receiver:
                    dist.send(shard, receiver)
            elif rank == receiver:
                shape = weight.local_shape(len(holders))
                shard = torch.empty(shape, dtype=self.dtype, device=self.model.groups.device)
                dist.recv(shard, holder)
            if rank == receiver:
                shards.append(shard)
        return shards


def gather(
    model: Model, weights: Iterable[Weight], value: Callable[[Binding], Tensor], dtype: torch.dtype
) -> Iterator[Tensor]:
    """On rank 0, yields every part of `weights` whole. Other ranks yield nothing, but must iterate too.

    `value` is called on every replica in the same order, so it may use collectives among them.
    """
    transfer = Transfer(model, value, dtype)
    for weight in weights:
        if (binding := transfer.held.get(weight.name)) and binding.replicas.rank() > 0:
            value(binding)
        elif shards := transfer.collect(weight, 0):
            yield from assemble(weight, shards)
