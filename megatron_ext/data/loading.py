"""Turns a run's data options into its training and held-out datasets, before any rank starts."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from megatron_ext.data.batch.datasets import NO_LIMIT, Blend, Conversations, Split, Windows, chain
from megatron_ext.data.read.sources import Source, find_sources, part
from megatron_ext.data.records.kinds import RecordKind
from megatron_ext.data.report import ROW_COUNTS
from megatron_ext.data.samples import Dataset
from megatron_ext.data.shards.building import ShardBuilder, check_rows, media_state
from megatron_ext.data.shards.cache import cached_shards
from megatron_ext.data.shards.pai import ForeignShards
from megatron_ext.data.shards.storage import Shards, is_ours
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.data.tokenize.tokenizer import DEFAULT_TEMPLATE, TokenizerUse, separator_id
from megatron_ext.data.unused_options import refuse_ineffective
from megatron_ext.options.data import DataOptions, EncodingOptions
from megatron_ext.util import chores, progress
from megatron_ext.util.configs import decoder_setting
from megatron_ext.util.digests import digest, read_once
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.machine import allow_many_open_files
from megatron_ext.util.stamps import Stamps

DEFAULT_WINDOW = 2048


@dataclass
class EntryLoader:
    """Opens one `--data` entry at a time for one model, and gathers what the entries have in common."""

    options: DataOptions
    kind: RecordKind
    model: TargetModel
    timeout: float

    def __post_init__(self) -> None:
        context = decoder_setting(self.model.folder, "max_position_embeddings") or NO_LIMIT
        default_length = min(DEFAULT_WINDOW, context) if self.kind.windowed else context
        self.max_length = self.options.max_length or default_length
        # The cache holds whole samples, so that changing the limit tokenizes nothing again.
        self.uncut = self.options.model_copy(update={"max_length": None})
        self.builder = ShardBuilder(self.uncut, self.kind, self.model)
        self.stamps = Stamps()
        self.media_items = 0
        self.stop_ids: list[int] = []
        self.templates: list[str] = []
        self.counts = Counter[str]()  # of the entry that is being opened

    @cached_property
    def _cache_key(self) -> tuple[object, ...]:
        """Every option counts, so that a new one cannot be forgotten. A changed key only costs time."""
        names = EncodingOptions.model_fields.keys() - {"max_length", "overlong", "workers"}
        tokenizer = self.model.tokenizer
        rules = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
        settings = self.options.model_dump_json(include=names)
        return self.kind.task, settings, digest(rules), self.model.first_rules

    def _files(self, paths: list[Path]) -> Dataset:
        def build(prefix: Path, inputs: Stamps) -> None:
            self.builder.from_files(paths, check_rows(paths, self.kind, self.uncut), prefix, inputs)

        key = list(self._cache_key)
        # Media paths start from the data's folder, and a skipped row's file may be mended.
        if self.model.media_format:
            state = partial(media_state, paths, self.kind, self.uncut)
            skipped = self.options.skip_invalid and chores.once(digest(["rows", *map(str, paths)]), state)
            key += [self.model.media_format.stored(), [str(path.absolute()) for path in paths], skipped]
        return self._ours(cached_shards(paths, key, build, self.timeout), str(paths[0]), built_here=True)

    def _check_made_alike(self, shards: Shards) -> None:
        tokenizer = self.model.tokenizer
        shards.verify()
        shards.check_tokenizer(tokenizer)
        if shards.media:
            shards.media.check_format(self.model.media_format)
            shards.check_media_files()
        because = f"on {shards.prefix}, which was tokenized another way"
        if not self.model.has_template(shards.manifest.chat_template):
            self.options.refuse("chat_template", because=because)
        separator = self.options.sep_token
        if separator and shards.manifest.sep_token_id != separator_id(separator, tokenizer):
            self.options.refuse("sep_token", because=because)

    def _ours(self, shards: Shards, name: str, *, built_here: bool) -> Dataset:
        manifest = shards.manifest
        self.kind.require(shards.kind, name)
        if built_here:
            for line in manifest.warnings:
                progress.warn(line)
        else:
            self._check_made_alike(shards)
        self.model.check_embedded(manifest.largest_id, name)
        if manifest.media:
            self.media_items += manifest.media.items
        self.stamps.include(shards.stamps)
        self.stop_ids += manifest.stop_token_ids
        self.templates += filter(None, [manifest.chat_template])
        self.counts.update({key: manifest.counts.get(key, 0) for key in self.counts})
        prefix = shards.prefix.absolute()
        if self.kind.windowed:
            return Windows(prefix, manifest.content_digest, self.max_length, name)
        dataset = Conversations(
            prefix, manifest.content_digest, self.max_length, self.options.overlong, self.model.media_format
        )
        dataset.report.warn()
        self.counts.update(cut=dataset.report.total("cut"), dropped=dataset.report.total("dropped"))
        return dataset

    def _stored(self, prefix: Path) -> Dataset:
        if is_ours(prefix):
            return self._ours(Shards(prefix), str(prefix), built_here=False)
        paths = [part(prefix, ".bin"), part(prefix, ".idx")]
        stamps = Stamps(paths)
        shards = ForeignShards(prefix, self.options, self.model.tokenizer)
        self.kind.require(shards.kind, f"{prefix} (layout {shards.layout})", ", or set --shard-layout")
        if shards.layout != "sep":
            self.options.refuse("sep_token", because=f"on {prefix}, whose layout is {shards.layout}")
        if self.kind.windowed:
            self.stamps.include(stamps)
            return self._foreign_text(shards, paths)
        if self.options.chat_template:  # Pai's shards do not record theirs
            self.templates.append(self.model.tokenizer.get_chat_template())
        build = partial(self.builder.from_pai, [shards])
        cached = cached_shards(paths, list(self._cache_key), build, self.timeout)
        return self._ours(cached, str(prefix), built_here=True)

    def _checked_text(self, shards: ForeignShards) -> str:
        """The digest of its tokens, once each is seen to be in the vocabulary."""
        content = hashlib.sha256()
        step = 1 << 22
        with progress.track(f"Checking {shards.prefix}", len(shards.tokens)) as advance:
            for start in range(0, len(shards.tokens), step):
                block = shards.tokens[start : start + step]
                if block.min() < 0:
                    raise InputError(
                        f"{shards.prefix} holds negative ids, so it is not text; set --shard-layout"
                    )
                self.model.check_embedded(int(block.max()), shards.prefix)
                content.update(block.data)
                advance(len(block))
        return content.hexdigest()

    def _foreign_text(self, shards: ForeignShards, paths: list[Path]) -> Dataset:
        check = partial(self._checked_text, shards)
        content = read_once(f"ids below {self.model.embedding_rows}", paths, check)
        if shards.tokens[-1] == (end_of_text := self.model.tokenizer.eos_token_id):
            self.stop_ids.append(end_of_text)
        return Windows(shards.prefix.absolute(), content, self.max_length, str(shards.prefix))

    def open(self, name: str, sources: list[Source]) -> tuple[Dataset, Counter[str]]:
        """Also counts the rows that were cut, dropped and skipped."""
        self.counts = Counter(dict.fromkeys(ROW_COUNTS, 0))
        paths = [source.path for source in sources]
        parts = list(map(self._stored, paths)) if sources[0].is_shards else [self._files(paths)]
        if len(dataset := chain(parts)):
            return dataset, self.counts
        if self.kind.windowed:
            raise InputError(f"{name} cannot fill one window of {self.max_length} tokens; lower --max-length")
        raise InputError(f"{name} is empty at --max-length {self.max_length}: no sample is left; raise it")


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
    # Each entry's name and count of samples, in the order in which the dataset chains them.
    sources: tuple[tuple[str, int], ...] = ()  # of `train`; empty if it is a blend
    held_out_sources: tuple[tuple[str, int], ...] = ()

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


def _sizes(names: list[str], entries: list[Dataset]) -> tuple[tuple[str, int], ...]:
    return tuple((name, len(entry)) for name, entry in zip(names, entries, strict=True) if len(entry))


def prepare_data(
    options: DataOptions, kind: RecordKind, model: TargetModel, seed: int, timeout: float = 600.0
) -> TrainingData:
    """Files are tokenized once, into the cache."""
    sources = {name: find_sources([name]) for name in options.data + (options.eval_data or [])}
    refuse_ineffective(options, kind, [source for found in sources.values() for source in found])
    loader = EntryLoader(options, kind, model, timeout)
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

    shares = [{"name": name, "samples": quota} for name, quota in zip(options.data, quotas, strict=True)]
    summary = {
        "samples": len(train),
        "tokens": int(train.lengths(np.arange(len(train))).sum()),
        "held_out_samples": sum(map(len, held_out)),
        "max_length": None if loader.max_length == NO_LIMIT else loader.max_length,
        **row_counts(options.data, ""),
        **(row_counts(options.eval_data, "held_out_") if options.eval_data else {}),
        **({"media_items": loader.media_items} if model.media_format else {}),
        "sources": shares,
    }
    if len(set(loader.templates)) > 1:
        progress.warn("the data was tokenized with different chat templates; the model keeps the first")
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
        model.first_rules,
        sources=() if options.data_weights else _sizes(options.data, entries),
        held_out_sources=_sizes(options.eval_data or options.data, held_out) if held_out else (),
    )
