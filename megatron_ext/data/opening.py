"""Open one data entry at a time as a dataset, tokenizing its files into the cache if need be."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

from megatron_ext.data.batch.datasets import NO_LIMIT, Conversations, Windows, chain
from megatron_ext.data.batch.media_windows import MediaWindows
from megatron_ext.data.media.modalities import MediaFormat
from megatron_ext.data.origins import ROW_NUMBERS, has_row_numbers
from megatron_ext.data.read.entries import DataEntry
from megatron_ext.data.read.sources import shard_file
from megatron_ext.data.records.kinds import RecordKind
from megatron_ext.data.records.reading import rows_digest
from megatron_ext.data.report import ROW_COUNTS
from megatron_ext.data.samples import Dataset
from megatron_ext.data.shards.building import ShardBuilder, check_rows, media_state
from megatron_ext.data.shards.cache import cached_shards
from megatron_ext.data.shards.pai import ForeignShards
from megatron_ext.data.shards.storage import Manifest, Shards, is_ours
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.data.tokenize.tokenizer import separator_id
from megatron_ext.hub.configs import decoder_setting
from megatron_ext.options.data import DataOptions, EncodingOptions
from megatron_ext.util import progress, shared_tasks
from megatron_ext.util.digests import digest, files_digest, read_once
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps

DEFAULT_WINDOW = 2048
_MEDIA_STATE = "media-state"  # a file beside cached shards


@dataclass(frozen=True)
class OpenedEntry:
    entry: DataEntry
    dataset: Dataset
    counts: Counter[str]  # of the rows that were truncated, dropped and skipped
    rows: int

    @property
    def size(self) -> int:
        """Return the data entry's samples per epoch: its dataset's length, scaled by the share of rows requested."""
        return max(1, round(len(self.dataset) * (self.entry.wanted or self.rows) / self.rows))


@dataclass
class EntryLoader:
    """An entry loader opens the `--data` entries for one model, and gathers what they have in common."""

    options: DataOptions
    kind: RecordKind
    model: TargetModel
    timeout: float
    has_files: bool  # whether any entry is tokenized here, and not stored as shards

    def __post_init__(self) -> None:
        context = (
            self.model.context or decoder_setting(self.model.folder, "max_position_embeddings") or NO_LIMIT
        )
        default_length = min(DEFAULT_WINDOW, context) if self.kind.windowed else context
        self.max_length = self.options.max_length or default_length
        # The cache holds whole samples, so that changing the limit tokenizes nothing again.
        self.uncut = self.options.changed(max_length=None)
        self.builder = ShardBuilder(self.uncut, self.kind, self.model)
        self.stamps = Stamps()
        self.media_items = 0
        self.media_format: MediaFormat | None = None  # with the limits of the first entry that has media
        self.stop_ids: list[int] = []
        self.templates: list[str] = []
        self.unread_keys: set[str] = set()
        self.counts = Counter[str]()  # of the entry that is being opened
        self.sources: dict[Path, DataEntry | Path] = {}  # as `RowOrigins` holds them
        self.rows = 0  # that the entry has given so far

    @cached_property
    def _cache_key(self) -> tuple[object, ...]:
        """Return the settings that key cached shards.

        Every option counts, so that a new one cannot be forgotten. A needless change of key only costs time.
        """
        names = EncodingOptions.model_fields.keys() - {"max_length", "overlong", "workers"}
        tokenizer = self.model.tokenizer
        rules = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
        settings = self.options.model_dump_json(include=names)
        # Plain text is refused under the user's own --system, but not under one that comes from a run.
        return self.kind.reader.__name__, settings, self.options.given("system"), digest(rules)

    def _build(self, entry: DataEntry, prefix: Path, inputs: Stamps) -> Manifest:
        rows = check_rows([entry], self.kind, self.uncut, keep=not self.builder.reads_media)
        return self.builder.from_files([entry], rows, prefix, inputs, prefix.with_name(ROW_NUMBERS))

    def _is_complete(self, shards: Shards) -> bool:
        """Return whether cached shards have the files that `_build` writes beside them."""
        return has_row_numbers(shards)

    def _tokenized(self, entry: DataEntry, *more_keys: object) -> Shards:
        """Return the cached shards of an entry's files, which are built if need be."""
        paths = entry.paths
        row_format = asdict(entry.row_format) if entry.row_format else None
        reading = [list(map(str, paths)), entry.limit, row_format]
        state = partial(
            shared_tasks.once, digest(["rows", reading]), partial(media_state, entry, self.kind, self.uncut)
        )

        def build(prefix: Path, inputs: Stamps) -> None:
            if self._build(entry, prefix, inputs).has_overlong_sounds:
                prefix.with_name(_MEDIA_STATE).write_text(state())

        def is_current(shards: Shards) -> bool:
            """Return False if cached shards dropped a row for long audio whose unlisted file may have been trimmed."""
            if not self._is_complete(shards):
                return False
            if not shards.manifest.has_overlong_sounds:
                return True
            if self.options.overlong == "error":  # the rows must be read again, to name one
                return False
            path = shards.prefix.with_name(_MEDIA_STATE)
            return path.is_file() and path.read_text() == state()

        key = [*self._cache_key, reading, *more_keys]
        # Media paths start from a folder, and a skipped row's file may be fixed.
        if self.model.media_format:
            skipped = state() if self.options.skip_invalid else False
            starts = [entry.media_folder, Path()] if entry.media_folder else paths
            key += [self.model.media_format.stored(), [str(path.absolute()) for path in starts], skipped]

        def content(paths: list[Path]) -> str:
            if entry.limit is None:
                return files_digest(paths)
            purpose = digest(["first rows", reading, self.options.columns, self.options.ignore_keys])
            return read_once(purpose, paths, partial(rows_digest, entry, self.kind.reader(self.uncut)))

        return cached_shards(paths, key, build, self.timeout, content, is_current)

    def _files(self, entry: DataEntry) -> Dataset:
        shards = self._tokenized(entry)
        self.sources[shards.prefix.absolute()] = entry
        self.rows += sum(shards.manifest.counts[key] for key in ("dropped", "skipped"))
        return self._ours(shards, entry.name if entry.media_folder else str(entry.paths[0]), built_here=True)

    def _take(self, documents: int, limit: int | None) -> int | None:
        """Count shard documents against a data entry's row limit, and return how many fit, or None if all do."""
        taken = documents if limit is None else min(documents, limit - self.rows)
        self.rows += taken
        return None if taken == documents else taken

    def _check_made_alike(self, shards: Shards) -> None:
        tokenizer = self.model.tokenizer
        shards.verify()
        shards.check_tokenizer(tokenizer)
        if shards.media:
            shards.media.check_format(self.model.media_format)
            shards.check_media_files()
        because = f"on {shards.prefix}, which was tokenized another way"
        # Another tool's template would be dropped by a refusal, and the data files would then get the model's.
        is_needed = self.has_files and self.options.is_lenient("chat_template")
        if not (is_needed or self.model.has_template(shards.manifest.chat_template)):
            self.options.refuse("chat_template", because=because)
        separator = self.options.sep_token
        if separator and shards.manifest.sep_token_id != separator_id(separator, tokenizer):
            self.options.refuse("sep_token", because=because)

    def _gather(self, shards: Shards, name: str) -> None:
        """Add what a manifest says to what is known of all the entries."""
        manifest = shards.manifest
        self.model.check_embedded(manifest.largest_id, name)
        if manifest.media and shards.media:
            self.media_items += manifest.media.items
            self.media_format = self.media_format or shards.media.format
        self.stamps.include(shards.stamps)
        self.stop_ids += manifest.stop_token_ids
        self.unread_keys.update(manifest.unread_keys)
        self.templates += filter(None, [manifest.chat_template])
        self.counts.update({key: manifest.counts.get(key, 0) for key in self.counts})

    def _ours(self, shards: Shards, name: str, limit: int | None = None, *, built_here: bool) -> Dataset:
        """Open our shards as a dataset. Those that were not `built_here` are checked against the model first."""
        manifest = shards.manifest
        self.kind.require(shards.kind, name)
        if built_here:
            for line in manifest.warnings:
                progress.warn(line)
        else:
            self._check_made_alike(shards)
        self._gather(shards, name)
        prefix = shards.prefix.absolute()
        self.sources.setdefault(prefix, Path(name))
        content = manifest.content_digest
        documents = self._take(shards.documents, limit)
        form = self.model.media_format
        dataset: Conversations | MediaWindows
        if not self.kind.windowed:
            dataset = Conversations(prefix, content, self.max_length, self.options.overlong, form, documents)
        elif manifest.media:
            dataset = MediaWindows(prefix, content, self.max_length, name, documents, form)
        else:
            return Windows(
                prefix, content, self.max_length, name, documents, is_weighted=bool(manifest.weighted_tokens)
            )
        dataset.report.warn()
        self.counts.update(cut=dataset.report.total("cut"), dropped=dataset.report.total("dropped"))
        return dataset

    def _stored(self, prefix: Path, limit: int | None) -> Dataset:
        if is_ours(prefix):
            return self._ours(Shards(prefix), str(prefix), limit, built_here=False)
        paths = [shard_file(prefix, ".bin"), shard_file(prefix, ".idx")]
        stamps = Stamps(paths)
        shards = ForeignShards(prefix, self.options, self.model.tokenizer)
        self.kind.require(shards.kind, f"{prefix} (layout {shards.layout})", ", or set --shard-layout")
        if shards.layout != "sep":
            self.options.refuse("sep_token", because=f"on {prefix}, whose layout is {shards.layout}")
        if self.kind.windowed:
            self.stamps.include(stamps)
            return self._foreign_text(shards, paths, limit)
        return self._ours(self._rewritten(shards, paths), str(prefix), limit, built_here=True)

    def _rewritten(self, shards: ForeignShards, paths: list[Path]) -> Shards:
        """Return Pai's SFT shards in our format, from the cache."""
        if self.options.chat_template:  # Pai's shards do not record theirs
            self.templates.append(self.model.tokenizer.get_chat_template())
        build = partial(self.builder.from_pai, [shards])
        return cached_shards(paths, list(self._cache_key), build, self.timeout)

    def _checked_text(self, shards: ForeignShards) -> str:
        """Check that every token of foreign shards is in the vocabulary, and return the tokens' digest."""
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

    def _foreign_text(self, shards: ForeignShards, paths: list[Path], limit: int | None) -> Dataset:
        check = partial(self._checked_text, shards)
        content = read_once(f"ids below {self.model.embedding_rows}", paths, check)
        if shards.tokens[-1] == self.model.tokenizer.eos_token_id:
            self.stop_ids.append(self.model.tokenizer.eos_token_id)
        documents = self._take(shards.documents, limit)
        return Windows(shards.prefix.absolute(), content, self.max_length, str(shards.prefix), documents)

    def _parts(self, entry: DataEntry) -> Iterator[Dataset]:
        if not entry.is_shards:
            yield self._files(entry)
            return
        for prefix in entry.paths:
            if self.rows != entry.limit:
                yield self._stored(prefix, entry.limit)

    def open(self, entry: DataEntry) -> OpenedEntry:
        self.counts = Counter(dict.fromkeys(ROW_COUNTS, 0))
        self.rows = 0
        dataset = chain(list(self._parts(entry)))
        if len(dataset):
            return OpenedEntry(entry, dataset, self.counts, self.rows)
        raise self.nothing_left(entry.name)

    def nothing_left(self, name: str) -> InputError:
        if self.kind.windowed:
            return InputError(
                f"{name} cannot fill one window of {self.max_length} tokens; lower --max-length"
            )
        return InputError(f"{name} is empty at --max-length {self.max_length}: no sample is left; raise it")
