"""Refuses the data options that the chosen task and inputs would ignore."""

from megatron_ext.data.read.entries import Entry
from megatron_ext.data.records.kinds import KINDS, RecordKind
from megatron_ext.data.shards.storage import is_ours
from megatron_ext.options.data import DataOptions, EncodingOptions, MediaOptions
from megatron_ext.util import progress

TEMPLATE_OPTIONS = ("chat_template", "chat_template_kwargs", "train_header")


def _check_described(options: EncodingOptions, kind: RecordKind, entries: list[Entry]) -> None:
    formats = [entry.row_format for entry in entries if entry.row_format]
    for own in formats:
        advice = (
            ". An entry is for DPO if it has `ranking`, for KTO if its `columns` have kto_tag, and plain text if "
            "they have no response"
        )
        kind.require(KINDS[own.task], own.name, advice)
    if not formats:
        options.refuse("dataset_info", because="when none of the data is given by a name in it")
    elif len(formats) == sum(not entry.is_shards for entry in entries):
        options.refuse("columns", because="on entries of dataset_info.json, which name their own columns")


def refuse_ineffective(options: EncodingOptions, kind: RecordKind, entries: list[Entry]) -> None:
    _check_described(options, kind, entries)
    sources = [source for entry in entries for source in entry.sources]
    only_shards = all(source.is_shards for source in sources)
    for_training = isinstance(options, DataOptions)
    if kind.windowed or options.sep_token is not None or only_shards:
        options.refuse(*MediaOptions.model_fields, because="on shards, plain text or data with --sep-token")
    if kind.windowed:
        for_turns = (*TEMPLATE_OPTIONS, "media_folder", "sep_token", "alpaca_join", "overlong", "system")
        options.refuse(*for_turns, because=f"on plain text (--task {kind.task})")
    chooses_turns = options.given("train_turns") and options.train_turns != "all"
    if chooses_turns and (kind.windowed or only_shards):
        options.refuse("train_turns", because="on shards or plain text")
    if options.max_length is None and not for_training:  # training has a default limit
        options.refuse("overlong", because="without --max-length")
    if kind.windowed and not for_training:
        options.refuse("max_length", because="here: plain text is stored whole, and `train` cuts the windows")
    if only_shards:
        because = "on shards, which are already tokenized"
        options.refuse("chat_template_kwargs", "media_folder", "train_header", "alpaca_join", because=because)
        options.refuse("columns", "skip_invalid", "workers", "system", because=because)
    elif options.sep_token is not None:
        options.refuse(*TEMPLATE_OPTIONS, because="with --sep-token, which uses no template")
    for entry in entries:
        if chooses_turns and entry.is_shards:
            progress.warn(f"--train-turns does not apply to {entry.name}, which is already tokenized")
        if options.system and entry.is_shards:
            progress.warn(f"--system is not added to {entry.name}, which is already tokenized")
    if all(is_ours(source.path) for source in sources if source.is_shards):
        options.refuse("shard_layout", because="without shards from Pai-Megatron-Patch or Megatron-LM")
    elif options.shard_layout not in (None, "sep") and only_shards:
        options.refuse("sep_token", because=f"with --shard-layout {options.shard_layout}")
