"""Opens the files or shards of one `--data` entry as a dataset, and checks them against the model."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from megatron_ext.data.batch.datasets import NO_LIMIT, Conversations, Windows, chain
from megatron_ext.data.media.modalities import MediaFormat
from megatron_ext.data.read.sources import Source, part
from megatron_ext.data.records.kinds import RecordKind
from megatron_ext.data.samples import Dataset
from megatron_ext.data.shards.building import ShardBuilder, check_rows, media_state
from megatron_ext.data.shards.cache import cached_shards
from megatron_ext.data.shards.pai import ForeignShards
from megatron_ext.data.shards.storage import Shards, is_ours
from megatron_ext.data.tokenize.media_template import NO_BOS, load_fitted_tokenizer, processor_bos_ids
from megatron_ext.data.tokenize.tokenizer import (
    DEFAULT_TEMPLATE,
    TokenizerUse,
    check_embedded,
    named_templates,
    separator_id,
    tokenizer_corrections,
)
from megatron_ext.options.data import DataOptions, EncodingOptions
from megatron_ext.util import chores, progress
from megatron_ext.util.configs import decoder_setting
from megatron_ext.util.digests import digest, read_once
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps

DEFAULT_WINDOW = 2048
ROW_COUNTS = ("cut", "dropped", "skipped")


@dataclass
class EntryLoader:
    """Opens one `--data` entry at a time for one model, and gathers what the entries have in common."""

    options: DataOptions
    kind: RecordKind
    model: Path
    media_format: MediaFormat | None
    embedding_rows: int
    timeout: float
    adapter: Path | None
    first_rules: bool

    def __post_init__(self) -> None:
        options = self.options
        self.tokenizer = load_fitted_tokenizer(
            self.model, self.media_format, options, self.adapter, self.first_rules
        )
        context = decoder_setting(self.model, "max_position_embeddings") or NO_LIMIT
        default_length = min(DEFAULT_WINDOW, context) if self.kind.windowed else context
        self.max_length = options.max_length or default_length
        # The cache holds whole samples, so that changing the limit tokenizes nothing again.
        self.uncut = options.model_copy(update={"max_length": None})
        self.builder = ShardBuilder(
            self.uncut, self.kind, self.tokenizer, self.media_format, self.embedding_rows, self.first_rules
        )
        self.stamps = Stamps()
        self.media_items = 0
        self.stop_ids: list[int] = []
        self.templates: list[str] = []
        self.counts = Counter[str]()  # of the entry that is being opened

    def _cache_key(self) -> list[object]:
        """Every option counts, so that a new one cannot be forgotten. A changed key only costs time."""
        names = EncodingOptions.model_fields.keys() - {"max_length", "overlong", "workers"}
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
        return [self.kind.task, self.options.model_dump_json(include=names), digest(rules), self.first_rules]

    def _files(self, paths: list[Path]) -> Dataset:
        def build(prefix: Path, inputs: Stamps) -> None:
            rows = check_rows(paths, self.kind, self.uncut)
            self.builder.from_files(paths, rows, prefix, inputs)

        key = self._cache_key()
        # Media paths start from the data's folder, and a skipped row's file may be mended.
        if self.media_format:
            state = partial(media_state, paths, self.kind, self.uncut)
            skipped = self.options.skip_invalid and chores.once(digest(["rows", *map(str, paths)]), state)
            key += [self.media_format.stored(), [str(path.absolute()) for path in paths], skipped]
        return self._ours(cached_shards(paths, key, build, self.timeout), str(paths[0]), built_here=True)

    def _check_kind(self, found: RecordKind, name: object, advice: str = "") -> None:
        if found != self.kind:
            raise InputError(
                f"{name} holds {found.task} data, and --task is {self.kind.task}; change one of them{advice}"
            )

    def _is_own(self, template: str | None) -> bool:
        own = named_templates(self.tokenizer).get(DEFAULT_TEMPLATE, "")
        return template in (own, own.removeprefix(NO_BOS))

    def tokenizer_use(self) -> TokenizerUse:
        if len(set(self.templates)) > 1:
            progress.warn("the data was tokenized with different chat templates; the model keeps the first")
        templates = {DEFAULT_TEMPLATE: self.templates[0]} if self.templates else {}
        if self._is_own(templates.get(DEFAULT_TEMPLATE)) or (self.adapter and not templates):
            templates = named_templates(self.tokenizer)
        stop_id = next(iter(self.stop_ids), None)
        return TokenizerUse(
            templates=templates,
            corrections={} if self.first_rules else tokenizer_corrections(self.model),
            stop_token=None if stop_id is None else self.tokenizer.backend_tokenizer.id_to_token(stop_id),
            bos_ids=processor_bos_ids(self.tokenizer, self.media_format, self.first_rules),
        )

    def _check_made_alike(self, shards: Shards) -> None:
        manifest = shards.manifest
        options = self.options
        shards.verify()
        shards.check_tokenizer(self.tokenizer)
        if shards.media:
            shards.media.check_format(self.media_format)
            shards.check_media_files()
        because = f"on {shards.prefix}, which was tokenized another way"
        if not self._is_own(manifest.chat_template):
            options.refuse("chat_template", because=because)
        if options.sep_token and manifest.sep_token_id != separator_id(options.sep_token, self.tokenizer):
            options.refuse("sep_token", because=because)

    def _ours(self, shards: Shards, name: str, *, built_here: bool) -> Dataset:
        manifest = shards.manifest
        self._check_kind(shards.kind, name)
        if built_here:
            for line in manifest.warnings:
                progress.warn(line)
        else:
            self._check_made_alike(shards)
        check_embedded(manifest.largest_id, self.embedding_rows, self.tokenizer, name)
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
            prefix, manifest.content_digest, self.max_length, self.options.overlong, self.media_format
        )
        dataset.report.warn()
        self.counts.update(cut=dataset.report.total("cut"), dropped=dataset.report.total("dropped"))
        return dataset

    def _stored(self, prefix: Path) -> Dataset:
        if is_ours(prefix):
            return self._ours(Shards(prefix), str(prefix), built_here=False)
        paths = [part(prefix, ".bin"), part(prefix, ".idx")]
        stamps = Stamps(paths)
        shards = ForeignShards(prefix, self.options, self.tokenizer)
        self._check_kind(shards.kind, f"{prefix} (layout {shards.layout})", ", or set --shard-layout")
        if shards.layout != "sep":
            self.options.refuse("sep_token", because=f"on {prefix}, whose layout is {shards.layout}")
        if self.kind.windowed:
            self.stamps.include(stamps)
            return self._foreign_text(shards, paths)
        if self.options.chat_template:  # Pai's shards do not record theirs
            self.templates.append(self.tokenizer.get_chat_template())
        cached = cached_shards(
            paths, self._cache_key(), partial(self.builder.from_pai, [shards]), self.timeout
        )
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
                check_embedded(int(block.max()), self.embedding_rows, self.tokenizer, shards.prefix)
                content.update(block.data)
                advance(len(block))
        return content.hexdigest()

    def _foreign_text(self, shards: ForeignShards, paths: list[Path]) -> Dataset:
        content = read_once(f"ids below {self.embedding_rows}", paths, partial(self._checked_text, shards))
        if shards.tokens[-1] == self.tokenizer.eos_token_id:
            self.stop_ids.append(self.tokenizer.eos_token_id)
        return Windows(shards.prefix.absolute(), content, self.max_length, str(shards.prefix))

    def open(self, name: str, sources: list[Source]) -> tuple[Dataset, Counter[str]]:
        """Also counts the rows that were cut, dropped and skipped."""
        self.counts = Counter(dict.fromkeys(ROW_COUNTS, 0))
        paths = [source.path for source in sources]
        parts = list(map(self._stored, paths)) if sources[0].is_shards else [self._files(paths)]
        if not len(dataset := chain(parts)):
            if self.kind.windowed:
                raise InputError(
                    f"{name} cannot fill one window of {self.max_length} tokens; lower --max-length"
                )
            raise InputError(
                f"{name} is empty at --max-length {self.max_length}: no sample is left; raise it"
            )
        return dataset, self.counts
