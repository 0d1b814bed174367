"""Turns a run's data options into its training and held-out datasets, before any rank starts."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_ext.data.batch.datasets import NO_LIMIT, Blend, Split, chain
from megatron_ext.data.entries import ROW_COUNTS, EntryLoader
from megatron_ext.data.media.modalities import MediaFormat
from megatron_ext.data.read.json_rows import JsonObject
from megatron_ext.data.read.sources import find_sources
from megatron_ext.data.records.kinds import RecordKind
from megatron_ext.data.samples import Dataset
from megatron_ext.data.tokenize.tokenizer import DEFAULT_TEMPLATE, TokenizerUse
from megatron_ext.data.unused_options import refuse_ineffective
from megatron_ext.options.data import DataOptions
from megatron_ext.util.errors import InputError
from megatron_ext.util.machine import allow_many_open_files
from megatron_ext.util.stamps import Stamps


@dataclass(frozen=True)
class TrainingData:
    """A job's datasets, and what its checkpoints and exports must know of how they were made."""

    train: Dataset
    held_out: Dataset | None
    stop_token_ids: tuple[int, ...]  # the end-of-turn or end-of-text tokens that the data trains
    tokenizer_use: TokenizerUse
    summary: JsonObject  # for run.json
    stamps: Stamps  # of the files that the datasets map
    first_rules: bool

    @property
    def chat_template(self) -> str | None:
        return self.tokenizer_use.templates.get(DEFAULT_TEMPLATE)


def _apportion(total: int, weights: list[float]) -> list[int]:
    """Whole shares in proportion to `weights` that add up to `total`; the largest remainders round up."""
    relative = np.array(weights) / max(weights)
    exact = relative * total / relative.sum()
    shares = exact.astype(np.int64)
    shares[np.argsort(shares - exact, kind="stable")[: total - shares.sum()]] += 1
    return shares.tolist()


def _split(entries: list[Dataset], options: DataOptions, fraction: float, seed: int) -> list[list[Dataset]]:
    """Each entry is split before any blending, so a repeated sample is never on both sides."""
    sizes = [len(entry) for entry in entries]
    held = _apportion(max(1, round(fraction * sum(sizes))), list(sizes))
    for name, size, count in zip(options.data, sizes, held, strict=True):
        if count >= size:
            raise InputError(f"--eval-split {fraction} leaves none of the {size} samples in {name}; lower it")
    return [
        [Split(entry, seed, count, is_held_out) for entry, count in zip(entries, held, strict=True)]
        for is_held_out in (False, True)
    ]


def prepare_data(
    options: DataOptions,
    *,
    kind: RecordKind,
    model: Path,
    media_format: MediaFormat | None,
    embedding_rows: int,
    seed: int,
    timeout: float = 600.0,
    adapter: Path | None = None,
    first_rules: bool = False,
) -> TrainingData:
    """`model` has the tokenizer, and `adapter` may bring a template. Files are tokenized once, into the cache."""
    sources = {name: find_sources([name]) for name in options.data + (options.eval_data or [])}
    refuse_ineffective(options, kind, [source for found in sources.values() for source in found])
    loader = EntryLoader(options, kind, model, media_format, embedding_rows, timeout, adapter, first_rules)
    allow_many_open_files()
    opened = {name: loader.open(name, found) for name, found in sources.items()}
    entries = [opened[name][0] for name in options.data]
    held_out = [opened[name][0] for name in options.eval_data or []]
    if options.eval_split:
        entries, held_out = _split(entries, options, options.eval_split, seed)

    train = chain(entries)
    quotas = [len(entry) for entry in entries]
    if options.data_weights:
        sizes = quotas
        quotas = _apportion(len(train), options.data_weights)
        if 0 in quotas:
            name = options.data[quotas.index(0)]
            raise InputError(
                f"--data-weights gives {name} none of an epoch's {len(train)} samples; raise its weight"
            )
        train = Blend(train, seed, tuple(sizes), tuple(quotas))

    def row_counts(names: list[str], prefix: str) -> dict[str, int]:
        return {prefix + key: sum(opened[name][1][key] for name in set(names)) for key in ROW_COUNTS}

    summary = {
        "samples": len(train),
        "tokens": int(train.lengths(np.arange(len(train))).sum()),
        "held_out_samples": sum(map(len, held_out)),
        "max_length": None if loader.max_length == NO_LIMIT else loader.max_length,
        **row_counts(options.data, ""),
        **(row_counts(options.eval_data, "held_out_") if options.eval_data else {}),
        **({"media_items": loader.media_items} if loader.media_format else {}),
        "sources": [
            {"name": name, "samples": quota} for name, quota in zip(options.data, quotas, strict=True)
        ],
    }
    return TrainingData(
        train,
        chain(held_out) if held_out else None,
        tuple(dict.fromkeys(loader.stop_ids)),
        loader.tokenizer_use(),
        summary,
        loader.stamps,
        first_rules,
    )
