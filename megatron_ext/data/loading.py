"""Turn a run's data options into its training and validation datasets, before any rank starts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from megatron_ext.data.batch.blends import WalkingBlend
from megatron_ext.data.batch.datasets import NO_LIMIT, Blend, Split, chain
from megatron_ext.data.media.modalities import MediaFormat
from megatron_ext.data.opening import EntryLoader, OpenedEntry
from megatron_ext.data.origins import RowOrigins
from megatron_ext.data.read.entries import DataEntry, find_entries
from megatron_ext.data.records.kinds import RecordKind
from megatron_ext.data.report import ROW_COUNTS, count_of
from megatron_ext.data.samples import Dataset
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.data.tokenize.tokenizer import DEFAULT_TEMPLATE, TokenizerUse
from megatron_ext.data.unused_options import refuse_ineffective
from megatron_ext.options.data import DataOptions
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.machine import allow_many_open_files
from megatron_ext.util.stamps import Stamps

MOST_REPEATED = 100_000_000  # samples that an entry may be repeated to; each rank holds tables of them


@dataclass(frozen=True)
class TrainingData:
    """Training data holds a job's datasets, and what checkpoints and exports must know of how they were made."""

    train: Dataset
    held_out: Dataset | None
    stop_token_ids: tuple[int, ...]  # the end-of-turn or end-of-text tokens that the data trains
    tokenizer_use: TokenizerUse
    summary: JsonObject  # for run.json
    stamps: Stamps  # of the files that the datasets map
    # Each entry's name and count of samples, in the order in which the dataset chains them.
    sources: tuple[tuple[str, int], ...] = ()  # of `train`; empty if it is a blend
    held_out_sources: tuple[tuple[str, int], ...] = ()
    blend: WalkingBlend | None = None  # with --data-weights
    media_format: MediaFormat | None = None  # with the limits under which any media were read
    origins: RowOrigins = field(default_factory=RowOrigins)

    def for_every_epoch(self) -> "TrainingData":
        """Return the data with `train` extended by the samples that only a blend's later epochs take."""
        return replace(self, train=self.blend) if self.blend else self

    @property
    def epoch_size(self) -> int:
        return self.blend.epoch_size if self.blend else len(self.train)

    @property
    def has_media(self) -> bool:
        return bool(self.summary.get("media_items"))

    @property
    def chat_template(self) -> str | None:
        return self.tokenizer_use.templates.get(DEFAULT_TEMPLATE)


def _apportion(total: int, weights: list[float]) -> list[int]:
    """Divide `total` into whole shares in proportion to `weights`. The largest remainders round up."""
    relative = np.array(weights) / max(weights)
    exact = relative * total / relative.sum()
    shares = exact.astype(np.int64)
    shares[np.argsort(shares - exact, kind="stable")[: total - shares.sum()]] += 1
    return shares.tolist()


def _resized(dataset: Dataset, size: int, seed: int) -> Dataset:
    return dataset if size == len(dataset) else Blend(dataset, seed, (len(dataset),), (size,))


def _drawn(opened: OpenedEntry, seed: int) -> Dataset:
    """Return a data entry's samples, randomly subsampled if its count asks for fewer, but never repeated."""
    return _resized(opened.dataset, min(opened.size, len(opened.dataset)), seed)


def _split(entries: list[Dataset], names: list[str], asked: float, seed: int) -> list[list[Dataset]]:
    """Return the entries' training parts and their held-out parts.

    Entries are split before any blending or repeating, so a sample is never on both sides.
    """
    sizes = [len(entry) for entry in entries]
    total = int(asked) if asked >= 1 else max(1, round(asked * sum(sizes)))
    held = _apportion(min(total, sum(sizes)), list(sizes))
    for name, size, count in zip(names, sizes, held, strict=True):
        if count >= size:
            raise InputError(f"--eval-split {asked:g} leaves none of the {size} samples in {name}; lower it")
    return [
        [Split(entry, seed, count, is_held_out) for entry, count in zip(entries, held, strict=True)]
        for is_held_out in (False, True)
    ]


def _sizes(names: list[str], entries: list[Dataset]) -> tuple[tuple[str, int], ...]:
    return tuple((name, len(entry)) for name, entry in zip(names, entries, strict=True) if len(entry))


def _check_count(opened: OpenedEntry, *, is_trained: bool) -> None:
    entry = opened.entry
    if is_trained and opened.size > max(len(opened.dataset), MOST_REPEATED):
        asked = "the count after #" if entry.is_counted else "its num_samples in --dataset-info"
        raise InputError(
            f"--data {entry.name} would repeat its {count_of(opened.rows, 'row')} to make {opened.size:,} "
            f"samples, and the limit is {MOST_REPEATED:,}; lower {asked}, and train longer with --epochs or --steps"
        )
    if entry.wanted and entry.wanted > opened.rows:
        result = f"they are repeated to make {entry.wanted:,}" if is_trained else "validation uses each once"
        progress.warn(f"{entry.name} has only {count_of(opened.rows, 'row')}; {result}")
    elif entry.wanted and entry.wanted == entry.limit:
        first = count_of(entry.wanted, "row")
        progress.say(f"{entry.name} gives its first {first}, not a random choice as NAME#random:N does")


def _open_all(loader: EntryLoader, entries: list[DataEntry]) -> list[OpenedEntry]:
    """Open every entry, and refuse a mix of chat templates, since a model is served with only one."""
    opened = []
    users: dict[str, str] = {}  # the first entry with each template
    for entry in entries:
        opened.append(loader.open(entry))
        for template in loader.templates:
            users.setdefault(template, entry.name)
        if len(users) > 1:
            raise InputError(
                f"the data in {' and '.join(dict.fromkeys(users.values()))} was tokenized with different chat "
                "templates, and the model can keep only one; give `preprocess` and `train` the same --chat-template, "
                "and make the shards again"
            )
    return opened


def prepare_data(
    options: DataOptions,
    kind: RecordKind,
    model: TargetModel,
    seed: int,
    timeout: float = 600.0,
    new_loader: Callable[..., EntryLoader] = EntryLoader,
) -> TrainingData:
    """Open, split and blend a run's data. Files are tokenized once, into the cache."""
    given = list(dict.fromkeys(options.data + (options.eval_data or [])))
    found = find_entries(given, options)
    refuse_ineffective(options, kind, found)
    loader = new_loader(options, kind, model, timeout, has_files=not all(entry.is_shards for entry in found))
    allow_many_open_files()
    opened = dict(zip(given, _open_all(loader, found), strict=True))
    for name, entry in opened.items():
        _check_count(entry, is_trained=name in options.data)
    names = [opened[name].entry.name for name in options.data]
    held_out_names = [opened[name].entry.name for name in options.eval_data or options.data]
    entries = [_drawn(opened[name], seed) for name in options.data]
    held_out = [_drawn(opened[name], seed) for name in options.eval_data or []]
    if options.eval_split:
        entries, held_out = _split(entries, names, options.eval_split, seed)
    repeats = [max(0, opened[name].size - len(opened[name].dataset)) for name in options.data]
    entries = [_resized(entry, len(entry) + more, seed) for entry, more in zip(entries, repeats, strict=True)]

    train = chain(entries)
    quotas = [len(entry) for entry in entries]
    blend = None
    if options.data_weights:
        sizes = quotas
        quotas = _apportion(len(train), options.data_weights)
        if 0 in quotas:
            name = names[quotas.index(0)]
            raise InputError(
                f"--data-weights gives {name} none of an epoch's {len(train)} samples; raise its weight"
            )
        blend = WalkingBlend(train, seed, tuple(sizes), tuple(quotas))
        train = Blend(train, seed, tuple(sizes), tuple(quotas))

    def row_counts(names: list[str], prefix: str) -> dict[str, int]:
        return {prefix + key: sum(opened[name].counts[key] for name in set(names)) for key in ROW_COUNTS}

    shares = [{"name": name, "samples": quota} for name, quota in zip(names, quotas, strict=True)]
    summary: JsonObject = {
        "samples": len(train),
        "tokens": int(train.lengths(np.arange(len(train))).sum()),
        "held_out_samples": sum(map(len, held_out)),
        "max_length": None if loader.max_length == NO_LIMIT else loader.max_length,
        **row_counts(options.data, ""),
    }
    if options.eval_data:
        summary |= row_counts(options.eval_data, "held_out_")
    if model.media_format:
        summary["media_items"] = loader.media_items
    if loader.unread_keys:
        summary["unread_keys"] = sorted(loader.unread_keys)
    summary["sources"] = shares
    stop_ids = tuple(dict.fromkeys(loader.stop_ids))
    use = model.tokenizer_use(next(iter(loader.templates), None), next(iter(stop_ids), None))
    evaluated = chain(held_out) if held_out else None
    return TrainingData(
        train,
        evaluated,
        stop_ids,
        use,
        summary,
        loader.stamps,
        sources=() if options.data_weights else _sizes(names, entries),
        held_out_sources=_sizes(held_out_names, held_out) if held_out else (),
        blend=blend,
        media_format=loader.media_format,
        origins=RowOrigins(blend or train, evaluated, loader.sources),
    )
