"""Opens a job's data as its model reads it."""

from pathlib import Path

from megatron_ext.data.loading import TrainingData, prepare_data
from megatron_ext.data.records.kinds import RecordKind
from megatron_ext.families import read_media_format
from megatron_ext.models.spec import ModelSpec
from megatron_ext.options.job import JobOptions


def load_data(
    options: JobOptions,
    kind: RecordKind,
    spec: ModelSpec,
    folder: Path,
    adapter: Path | None = None,
    *,
    first_rules: bool = False,
) -> TrainingData:
    return prepare_data(
        options,
        kind=kind,
        model=folder,
        media_format=read_media_format(folder, options, first_rules=first_rules),
        embedding_rows=spec.decoder.vocab_size,
        seed=options.seed,
        timeout=options.timeout,
        adapter=adapter,
        first_rules=first_rules,
    )
