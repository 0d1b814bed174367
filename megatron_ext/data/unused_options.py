"""Refuses the data options that the chosen task and inputs would ignore."""

from megatron_ext.data.read.sources import Source
from megatron_ext.data.samples import Task
from megatron_ext.data.shards.storage import is_ours
from megatron_ext.options.data import DataOptions, EncodingOptions, MediaOptions


def refuse_ineffective(options: EncodingOptions, task: Task | None, sources: list[Source]) -> None:
    if task == "pretrain" or options.sep_token is not None or all(source.is_shards for source in sources):
        options.refuse(*MediaOptions.model_fields, because="on shards, plain text or data with --sep-token")
    if task == "pretrain":
        chat_only = (
            "chat_template",
            "chat_template_kwargs",
            "media_folder",
            "sep_token",
            "train_header",
            "alpaca_join",
            "overlong",
        )
        options.refuse(*chat_only, because="on plain text (--task pretrain)")
    if options.max_length is None and not isinstance(options, DataOptions):  # training has a default limit
        options.refuse("overlong", because="without --max-length")
    if task == "pretrain" and not isinstance(options, DataOptions):
        options.refuse("max_length", because="here: plain text is stored whole, and `train` cuts the windows")
    if all(source.is_shards for source in sources):
        files_only = (
            "chat_template_kwargs",
            "media_folder",
            "train_header",
            "alpaca_join",
            "columns",
            "skip_invalid",
            "workers",
        )
        options.refuse(*files_only, because="on shards, which are already tokenized")
    elif options.sep_token is not None:
        options.refuse(
            "chat_template",
            "chat_template_kwargs",
            "train_header",
            because="with --sep-token, which uses no template",
        )
    if all(is_ours(source.path) for source in sources if source.is_shards):
        options.refuse("shard_layout", because="without shards from Pai-Megatron-Patch or Megatron-LM")
    elif options.shard_layout not in (None, "sep") and all(source.is_shards for source in sources):
        options.refuse("sep_token", because=f"with --shard-layout {options.shard_layout}")
