"""Open a command's data as prompts, before any rank starts."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.batch.datasets import NO_LIMIT, Recipe
from megatron_ext.data.loading import TrainingData, prepare_data
from megatron_ext.data.opening import EntryLoader, OpenedEntry
from megatron_ext.data.origins import RowOrigin, innermost
from megatron_ext.data.prompts.building import build_from_files
from megatron_ext.data.prompts.encoding import PromptEncoder
from megatron_ext.data.prompts.from_tokens import TokenPrompts
from megatron_ext.data.prompts.records import PROMPT
from megatron_ext.data.prompts.rows import PromptRow, Prompts
from megatron_ext.data.prompts.storage import Room, StoredPrompts, has_intact_rows, read_summary, row_stamps
from megatron_ext.data.read.entries import DataEntry
from megatron_ext.data.read.sources import MANIFEST_SUFFIX, shard_file
from megatron_ext.data.samples import Dataset, Sample
from megatron_ext.data.shards.cache import cached_shards
from megatron_ext.data.shards.pai import ForeignShards
from megatron_ext.data.shards.storage import Manifest, Shards, is_ours
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.hub.configs import decoder_setting, stop_ids
from megatron_ext.options.data import DataOptions, EncodingOptions
from megatron_ext.util import progress
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps

# The options that only choose or weigh the trained tokens, which prompts do not have.
TRAINING_OPTIONS = ("train_header", "mask_empty_think", "train_turns", "train_on_prompt", "loss_scale")


@dataclass(frozen=True)
class PromptView(Recipe):
    """A prompt view adds `row` to any chain or selection of stored prompts."""

    dataset: Dataset

    def _stored(self, index: int) -> tuple[StoredPrompts, int]:
        part, index = innermost(self.dataset, index)
        assert isinstance(part, StoredPrompts)
        return part, index

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        part, index = self._stored(index)
        return part[index]

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.dataset.lengths(indices)

    def locate(self, index: int) -> str:
        return self.dataset.locate(index)

    def row(self, index: int) -> PromptRow:
        part, index = self._stored(index)
        return part.row(index)


@dataclass(frozen=True)
class PromptData(TrainingData):
    """Prompt data is training data whose datasets are prompts. Its stop tokens include the model's own."""

    train: Prompts
    held_out: Prompts | None
    has_only_turns: bool = True  # False if any prompt is a string, from which no conversation can be written
    kept: NDArray[np.int64] | None = None  # from `held_out_prompts`: the index of each prompt's sample


def room_for(options: EncodingOptions, model: TargetModel, longest: int | None) -> Room:
    """Return the room for prompts. `longest` is the most tokens that the model's attention is implemented for."""
    context = model.context or decoder_setting(model.folder, "max_position_embeddings") or NO_LIMIT
    context = min(context, longest or context)
    if options.max_length and options.max_length < context:
        return Room(options.max_length, is_option=True)
    return Room(context, is_option=False)


def with_models_stops(stops: Sequence[int], model: TargetModel) -> tuple[int, ...]:
    """Return the data's stop tokens, and then those of the model's and any adapter's configuration."""
    folders = filter(None, (model.folder, model.adapter))
    return tuple(dict.fromkeys([*stops, *(token for folder in folders for token in stop_ids(folder))]))


class PromptLoader(EntryLoader):
    """A prompt loader opens data entries as stored prompts, and numbers their rows through all the entries."""

    def __init__(self, options: DataOptions, model: TargetModel, timeout: float, longest: int | None) -> None:
        super().__init__(options.without(*TRAINING_OPTIONS), PROMPT, model, timeout, has_files=True)
        self._room = room_for(options, model, longest)
        self.max_length = self._room.tokens
        self._wanted: Collection[RowOrigin] | None = None  # of the entry that is being tokenized
        self._rows_before = 0
        self.has_text = False

    def _build(self, entry: DataEntry, prefix: Path, inputs: Stamps) -> Manifest:
        return build_from_files(entry, PromptEncoder(self.uncut, self.model), prefix, inputs, self._wanted)

    def _is_complete(self, shards: Shards) -> bool:
        return has_intact_rows(shards)

    def _opened(self, shards: Shards, name: str, rows_before: int | None) -> StoredPrompts:
        summary = read_summary(shards.prefix)
        for line in shards.manifest.warnings:
            progress.warn(line)
        self._gather(shards, name)
        self.stamps.include(row_stamps(shards.prefix))
        self.has_text |= summary.has_text
        self.rows += summary.rows
        content = shards.manifest.content_digest
        form = self.model.media_format
        prompts = StoredPrompts(
            shards.prefix.absolute(), content, summary.digest, self._room, form, rows_before
        )
        if self.options.overlong == "error":
            prompts.refuse_overlong()
        prompts.report.warn()
        self.counts.update(dropped=prompts.report.total("dropped"))
        return prompts

    def _cut(self, shards: Shards | ForeignShards, name: str, documents: Sequence[int]) -> Shards:
        """Return the cached prompts of some documents of shards."""
        suffixes = [MANIFEST_SUFFIX] if isinstance(shards, Shards) else [".bin", ".idx"]  # it has checksums
        paths = [shard_file(shards.prefix, suffix) for suffix in suffixes]
        chosen = str(documents) if isinstance(documents, range) else digest(documents)
        build = partial(TokenPrompts(shards, name, self.options, self.model).build, documents)
        key = [*self._cache_key, "prompts of shards", name, chosen]
        return cached_shards(paths, key, build, self.timeout, is_current=has_intact_rows)

    def _shards_at(self, prefix: Path) -> Shards | ForeignShards:
        if is_ours(prefix):
            shards = Shards(prefix, self.model.media_format)
            self._check_made_alike(shards)
            return shards
        foreign = ForeignShards(prefix, self.options, self.model.tokenizer)
        if foreign.kind.windowed:
            return foreign
        return self._rewritten(foreign, [shard_file(prefix, ".bin"), shard_file(prefix, ".idx")])

    def _parts(self, entry: DataEntry) -> Iterator[Dataset]:
        if not entry.is_shards:
            yield self._opened(self._tokenized(entry), entry.name, self._rows_before)
            return
        for prefix in entry.paths:
            if self.rows == entry.limit:
                return
            shards = self._shards_at(prefix)
            count = min(shards.documents, entry.limit - self.rows if entry.limit else shards.documents)
            cut = self._cut(shards, str(prefix), range(count))
            yield self._opened(cut, str(prefix), self._rows_before + self.rows)

    def nothing_left(self, name: str) -> InputError:
        return InputError(f"no prompt of {name} is left: {self._room.cause}")

    def open(self, entry: DataEntry) -> OpenedEntry:
        opened = super().open(entry)
        self._rows_before += opened.rows
        return opened

    def some_rows(self, entry: DataEntry, wanted: Sequence[RowOrigin]) -> StoredPrompts:
        """Open the prompts of some of an entry's rows, which are listed in the entry's order."""
        self._wanted = frozenset(wanted)
        return self._opened(self._tokenized(entry, digest(wanted)), entry.name, None)

    def some_documents(self, prefix: Path, name: str, documents: Sequence[int]) -> StoredPrompts:
        """Open the prompts of some documents, in ascending order, of shards that the job has checked."""
        return self._opened(self._cut(Shards(prefix, self.model.media_format), name, documents), name, None)


def prepare_prompts(
    options: DataOptions, model: TargetModel, seed: int, timeout: float = 600.0, longest: int | None = None
) -> PromptData:
    """Open, split and blend data as `prepare_data` does, but as prompts. `longest` is as in `room_for`."""
    loader = PromptLoader(options, model, timeout, longest)

    def new_loader(*_: object, has_files: bool) -> PromptLoader:
        loader.has_files = has_files
        return loader

    data = prepare_data(loader.options, PROMPT, model, seed, timeout, new_loader)
    values = {field.name: getattr(data, field.name) for field in fields(data)}
    values["train"] = PromptView(data.train)
    values["held_out"] = PromptView(data.held_out) if data.held_out else None
    values["stop_token_ids"] = with_models_stops(data.stop_token_ids, model)
    return PromptData(**values, has_only_turns=not loader.has_text)
