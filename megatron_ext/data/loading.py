"""Turns a run's data options into datasets, and checks them against the model before any rank starts."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext import progress
from megatron_ext.configs import decoder_setting
from megatron_ext.data.building import build_from_files, build_from_pai, check_rows, media_state
from megatron_ext.data.cache import cached_shards
from megatron_ext.data.datasets import NO_LIMIT, Blend, Conversations, Split, Windows, chain
from megatron_ext.data.encoding import Encoder
from megatron_ext.data.media_template import load_reader
from megatron_ext.data.options import DataOptions, EncodingOptions
from megatron_ext.data.pai import ForeignShards
from megatron_ext.data.placeholders import model_encoder
from megatron_ext.data.relevance import refuse_ineffective
from megatron_ext.data.samples import Dataset, Task
from megatron_ext.data.shards import Shards, is_ours
from megatron_ext.data.sources import Source, find_sources, part
from megatron_ext.data.tokenizer import check_embedded, separator_id
from megatron_ext.digests import digest
from megatron_ext.errors import InputError

DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class TrainingData:
    train: Dataset
    held_out: Dataset | None
    stop_token_ids: tuple[int, ...]  # the end-of-turn or end-of-text tokens that the data trains
    chat_template: str | None
    summary: dict[str, Any]


class _Loader:
    """Opens one `--data` entry at a time, and gathers what the entries have in common."""

    def __init__(self, options: DataOptions, task: Task, model: Path, embedding_rows: int) -> None:
        self.options, self.task, self.embedding_rows = options, task, embedding_rows
        self.tokenizer, self.media_format = load_reader(model, options)
        context = decoder_setting(model, "max_position_embeddings") or NO_LIMIT
        self.max_length = options.max_length or (
            min(DEFAULT_WINDOW, context) if task == "pretrain" else context
        )
        # The cache holds whole samples, so that changing the limit tokenizes nothing again.
        self.uncut = options.model_copy(update={"max_length": None})
        self.media_items = 0
        self.stop_ids: list[int] = []
        self.templates: list[str] = []
        self.counts = Counter(cut=0, dropped=0, skipped=0)

    @cached_property
    def _encoder(self) -> Encoder:
        return model_encoder(self.options, self.task, self.tokenizer, self.media_format)

    def _cache_key(self) -> object:
        names = sorted(EncodingOptions.model_fields.keys() - {"max_length", "overlong", "workers"})
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
        return self.task, [getattr(self.options, name) for name in names], digest(rules)

    def _files(self, paths: list[Path]) -> Dataset:
        def build(prefix: Path) -> None:
            build_from_files(
                paths,
                prefix,
                rows=check_rows(paths, self.task, self.uncut),
                task=self.task,
                options=self.uncut,
                encoder=self._encoder,
                embedding_rows=self.embedding_rows,
            )

        key = self._cache_key()
        # Media paths start from the data's folder, and a skipped row's file may be mended.
        if self.media_format:
            skipped = self.options.skip_invalid and media_state(paths, self.task, self.uncut)
            key = key, self.media_format, [str(path.absolute()) for path in paths], skipped
        return self._ours(cached_shards(paths, key, build), str(paths[0]), built_here=True)

    def _check_task(self, found: Task, name: object, advice: str = "") -> None:
        if found != self.task:
            raise InputError(
                f"{name} holds {found} data, and --task is {self.task}; change one of them{advice}"
            )

    def _check_made_alike(self, shards: Shards) -> None:
        manifest, options = shards.manifest, self.options
        shards.check_tokenizer(self.tokenizer)
        if shards.media:
            shards.media.check_format(self.media_format)
            shards.media.check_files()
        because = f"on {shards.prefix}, which was tokenized another way"
        if manifest.chat_template != self.tokenizer.chat_template:
            options.refuse("chat_template", because=because)
        if options.sep_token and manifest.sep_token_id != separator_id(options.sep_token, self.tokenizer):
            options.refuse("sep_token", because=because)

    def _ours(self, shards: Shards, name: str, *, built_here: bool) -> Dataset:
        manifest = shards.manifest
        self._check_task(manifest.task, name)
        if built_here:
            for line in manifest.warnings:
                progress.warn(line)
        else:
            self._check_made_alike(shards)
        check_embedded(manifest.largest_id, self.embedding_rows, self.tokenizer, name)
        if manifest.media:
            self.media_items += manifest.media.items
        self.stop_ids += manifest.stop_token_ids
        self.templates += filter(None, [manifest.chat_template])
        self.counts.update({key: manifest.counts.get(key, 0) for key in self.counts})
        prefix = shards.prefix.absolute()
        if self.task == "pretrain":
            return Windows(prefix, manifest.content_digest, self.max_length, name)
        dataset = Conversations(prefix, manifest.content_digest, self.max_length, self.options.overlong)
        dataset.report.warn()
        self.counts.update(cut=dataset.report.total("cut"), dropped=dataset.report.total("dropped"))
        return dataset

    def _foreign(self, prefix: Path) -> Dataset:
        shards = ForeignShards(prefix, self.options, self.tokenizer)
        self._check_task(shards.task, f"{prefix} (layout {shards.layout})", ", or set --shard-layout")
        if shards.layout != "sep":
            self.options.refuse("sep_token", because=f"on {prefix}, whose layout is {shards.layout}")
        if shards.task == "pretrain":
            return self._foreign_text(shards)

        def build(output: Path) -> None:
            build_from_pai(
                [shards],
                output,
                options=self.uncut,
                tokenizer=self.tokenizer,
                embedding_rows=self.embedding_rows,
            )

        if self.options.chat_template:  # Pai's shards do not record theirs
            self.templates.append(self.tokenizer.chat_template)
        cached = cached_shards([part(prefix, ".bin"), part(prefix, ".idx")], self._cache_key(), build)
        return self._ours(cached, str(prefix), built_here=True)

    def _foreign_text(self, shards: ForeignShards) -> Dataset:
        content, step = hashlib.sha256(), 1 << 22
        with progress.track(f"Checking {shards.prefix}", len(shards.tokens)) as advance:
            for start in range(0, len(shards.tokens), step):
                block = shards.tokens[start : start + step]
                if block.min() < 0:
                    raise InputError(
                        f"{shards.prefix} holds negative ids, so it is not text; set --shard-layout"
                    )
                check_embedded(int(block.max()), self.embedding_rows, self.tokenizer, shards.prefix)
                content.update(block.data)
                advance(len(block))
        if shards.tokens[-1] == self.tokenizer.eos_token_id:
            self.stop_ids.append(self.tokenizer.eos_token_id)
        return Windows(shards.prefix.absolute(), content.hexdigest(), self.max_length, str(shards.prefix))

    def open(self, name: str, sources: list[Source]) -> Dataset:
        paths = [source.path for source in sources]
        if sources[0].is_shards:
            parts = [
                self._ours(Shards(path), str(path), built_here=False)
                if is_ours(path)
                else self._foreign(path)
                for path in paths
            ]
        else:
            parts = [self._files(paths)]
        if not len(dataset := chain(parts)):
            if self.task == "pretrain":
                raise InputError(
                    f"{name} cannot fill one window of {self.max_length} tokens; lower --max-length"
                )
            raise InputError(
                f"{name} is empty at --max-length {self.max_length}: no sample is left; raise it"
            )
        return dataset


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
    options: DataOptions, *, task: Task, model: Path, embedding_rows: int, seed: int
) -> TrainingData:
    """`model` is a folder with the tokenizer. Data files are tokenized once, into the cache."""
    sources = {name: find_sources([name]) for name in options.data + (options.eval_data or [])}
    refuse_ineffective(options, task, [source for found in sources.values() for source in found])
    loader = _Loader(options, task, model, embedding_rows)
    opened = {name: loader.open(name, found) for name, found in sources.items()}
    entries, held_out = (
        [opened[name] for name in names] for names in (options.data, options.eval_data or [])
    )
    if options.eval_split:
        entries, held_out = _split(entries, options, options.eval_split, seed)

    train, quotas = chain(entries), [len(entry) for entry in entries]
    if options.data_weights:
        sizes, quotas = quotas, _apportion(len(train), options.data_weights)
        if 0 in quotas:
            name = options.data[quotas.index(0)]
            raise InputError(
                f"--data-weights gives {name} none of an epoch's {len(train)} samples; raise its weight"
            )
        train = Blend(train, seed, tuple(sizes), tuple(quotas))
    if len(set(loader.templates)) > 1:
        progress.warn("the data was tokenized with different chat templates; the model keeps the first")
    summary = {
        "samples": len(train),
        "tokens": int(train.lengths(np.arange(len(train))).sum()),
        "held_out_samples": sum(map(len, held_out)),
        "max_length": None if loader.max_length == NO_LIMIT else loader.max_length,
        **loader.counts,
        **({"media_items": loader.media_items} if loader.media_format else {}),
        "sources": [
            {"name": name, "samples": quota} for name, quota in zip(options.data, quotas, strict=True)
        ],
    }
    return TrainingData(
        train,
        chain(held_out) if held_out else None,
        tuple(dict.fromkeys(loader.stop_ids)),
        next(iter(loader.templates), None),
        summary,
    )
