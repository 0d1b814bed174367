"""Writes a live model as a Hugging Face or PEFT folder. Ranks share out its files, and the model is only read."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from math import inf
from pathlib import Path
from typing import get_args

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint.containers import safetensors_files
from megatron_ext.checkpoint.containers.safetensors_files import Entry, file_names, fill_files, write_file
from megatron_ext.checkpoint.formats import peft
from megatron_ext.checkpoint.formats.bases import peft_name
from megatron_ext.checkpoint.formats.description import Description
from megatron_ext.checkpoint.formats.experts import as_stored, stored_parts
from megatron_ext.checkpoint.formats.training_state import BaseRecord
from megatron_ext.checkpoint.tensors import DTYPES, DtypeName, TensorSource, is_finite
from megatron_ext.checkpoint.transfer import Transfer, assemble
from megatron_ext.models.model import Binding, Model
from megatron_ext.models.weights import Part, Weight
from megatron_ext.options.convert import ExpertLayout
from megatron_ext.parallel.together import on_rank_zero, together
from megatron_ext.util import progress
from megatron_ext.util.errors import RunError
from megatron_ext.util.files import publish, remove, sync

Describe = Callable[[Path], None]  # adds the config and tokenizer to a folder


@dataclass(frozen=True)
class _Contents:
    """The tensors of an exported folder."""

    weights: Sequence[Weight]
    value: Callable[[Binding], Tensor]  # this rank's shard of one of them
    names: Callable[[Part], Sequence[str]]  # under each of which a part is stored
    base: TensorSource
    carried: Mapping[str, str]  # names in `base`, and those under which the tensors are stored unchanged
    stem: str
    file_bytes: float
    # What the files hold for a row, and its values from those of the row's parts
    stored_parts: Callable[[Weight], Sequence[Part]]
    as_stored: Callable[[Weight, Iterable[Tensor]], Iterable[Tensor]]


@dataclass(frozen=True)
class _Item:
    """Tensors that stay in one file."""

    source: Weight | str  # a row of the live model, or a name in the base
    entries: list[Entry]


def _items(contents: _Contents, dtype: torch.dtype) -> Iterator[_Item]:
    for weight in contents.weights:
        stored = contents.stored_parts(weight)
        parts = [Part(name, part.shape) for part in stored for name in contents.names(part)]
        yield _Item(weight, [(part, dtype) for part in parts])
    dtypes = {name: contents.base.read(name, 0, 0, 0).dtype for name in contents.carried}
    for name in sorted(dtypes, key=lambda name: -dtypes[name].itemsize):  # so that each stays aligned
        yield _Item(name, [(Part(contents.carried[name], contents.base.shapes[name]), dtypes[name])])


def _writer(number: int, file: list[_Item], transfer: Transfer, able: Collection[int]) -> int:
    """A rank of the stage where the file starts. Files go round the DP and CP ranks, and then the TP ranks."""
    layout = transfer.model.groups.layout
    first = file[0].source
    stage_start = transfer.holders(first, 0)[0] if isinstance(first, Weight) else 0
    turn, replica = divmod(number, layout.dp_cp)
    rank = stage_start + replica * layout.tp + turn % layout.tp
    return rank if rank in able else 0


def _arriving(queues: Mapping[int, list[_Item]], transfer: Transfer) -> Iterator[list[Tensor]]:
    """The shards of each item in this rank's queue. Every rank must iterate to the end, to send its own.

    A round moves one item to each writer before any of them writes, so they all write at once.
    """
    for items in zip_longest(*queues.values()):
        own = None
        for writer, item in zip(queues, items, strict=True):
            if item is not None:
                shards = transfer.collect(item.source, writer) if isinstance(item.source, Weight) else []
                own = shards if writer == dist.get_rank() else own
        if own is not None:
            yield own


def _tensors(file: list[_Item], arriving: Iterator[list[Tensor]], contents: _Contents) -> Iterator[Tensor]:
    for item in file:
        shards = next(arriving)
        if isinstance(item.source, str):
            yield contents.base.read(item.source)
            continue
        wholes = contents.as_stored(item.source, assemble(item.source, shards))
        for part, whole in zip(contents.stored_parts(item.source), wholes, strict=True):
            if not is_finite(whole):
                raise RunError(f"{part.name} is not finite in {str(whole.dtype).removeprefix('torch.')}")
            yield from [whole] * len(contents.names(part))


def _write_folder(
    model: Model, folder: Path, contents: _Contents, describe: Describe, able: Collection[int]
) -> None:
    """All ranks call this, and all get any error. Only those in `able`, which has rank 0, see `folder`."""
    rank = dist.get_rank()
    draft = folder.with_name(f".{folder.name}.partial")
    transfer = Transfer(model, contents.value, model.dtype)
    items = on_rank_zero(lambda: list(_items(contents, model.dtype)))
    files = fill_files(items, lambda item: item.entries, contents.file_bytes)
    names = file_names(contents.stem, len(files))
    entries = [[entry for item in file for entry in item.entries] for file in files]
    writers = [_writer(number, file, transfer, able) for number, file in enumerate(files)]
    queues: dict[int, list[_Item]] = defaultdict(list)
    for writer, file in zip(writers, files, strict=True):
        queues[writer] += file

    def write() -> None:
        arriving = _arriving(queues, transfer)
        try:
            for writer, name, file, own in zip(writers, names, files, entries, strict=True):
                if writer == rank:
                    draft.mkdir(parents=True, exist_ok=True)
                    write_file(draft / name, own, _tensors(file, arriving, contents))
                    sync(draft / name)
        finally:
            deque(arriving, maxlen=0)  # the other writers still wait for this rank's shards

    def complete() -> None:
        safetensors_files.write_file_index(draft, contents.stem, entries)
        describe(draft)
        publish(draft, folder)

    try:
        together(write)
        on_rank_zero(complete)
    finally:
        if rank == 0:
            remove(draft)


def export_model(
    model: Model,
    folder: Path,
    describe: Describe,
    base: TensorSource,
    layout: ExpertLayout,
    able: Collection[int],
) -> None:
    """In the training dtype, with any adapters merged in. Tensors that training never read come from `base`."""

    def merged(binding: Binding) -> Tensor:
        adapter = model.adapters.get(binding.weight.name)
        return binding.values() if adapter is None else binding.values().float() + adapter.update()

    contents = _Contents(
        weights=model.spec.weights,
        value=merged,
        names=lambda part: [part.name],
        base=base,
        carried={name: name for name in base.shapes if model.spec.carries(name)},
        stem="model",
        file_bytes=safetensors_files.FILE_BYTES,
        stored_parts=lambda weight: stored_parts(weight, layout),
        as_stored=lambda weight, parts: as_stored(weight, layout, parts),
    )
    _write_folder(model, folder, contents, describe, able)


def export_adapter(
    model: Model,
    folder: Path,
    description: Description,
    base: TensorSource,
    base_model: BaseRecord,
    pissa_start: Mapping[str, Tensor],
) -> None:
    """An adapter for the original base model, whichever way it was initialised."""
    assert model.lora is not None
    spec = model.spec
    lora = peft.doubled(model.lora) if model.lora.init == "pissa" else model.lora

    def factor(binding: Binding) -> Tensor:
        now = binding.parameter
        start = pissa_start.get(binding.weight.name)
        if start is None:
            return now
        return peft.doubled_factor(binding.weight.parts[0], now, start)

    config = peft.adapter_config(lora, spec, *peft_name(base_model))
    dtype = next(name for name in get_args(DtypeName) if DTYPES[name] == model.dtype)
    origin = peft.AdapterOrigin.of(dtype, base_model.digest, model.lora, model.precision.quantization)
    describe = partial(peft.describe_adapter, description=description, config=config, origin=origin)
    rows = peft.stored_weights(lora, spec)
    contents = _Contents(
        weights=rows,
        value=factor,
        names=lambda part: peft.stored_names(part, spec),
        base=base,
        carried=peft.carried_names(lora, spec, base.shapes),
        stem=peft.STEM,
        file_bytes=inf,  # PEFT reads no index
        stored_parts=lambda row: peft.file_parts(row, rows, spec),
        as_stored=lambda row, parts: peft.file_values(row, parts, spec),
    )
    _write_folder(model, folder, contents, describe, able=[0])
    for note in peft.serving_notes(lora, spec):
        progress.warn(note)
