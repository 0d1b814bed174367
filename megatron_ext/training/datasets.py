"""Opens a job's data as its model reads it."""

from pathlib import Path

from megatron_ext.checkpoint.vocabulary import Additions
from megatron_ext.data.loading import TrainingData, prepare_data
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.families import read_media_format
from megatron_ext.models.spec import ModelSpec
from megatron_ext.objectives.base import Objective
from megatron_ext.options.job import JobOptions


def load_data(
    objective: Objective,
    options: JobOptions,
    spec: ModelSpec,
    folder: Path,
    additions: Additions,
    adapter: Path | None = None,
    *,
    first_rules: bool = False,
) -> TrainingData:
    form = read_media_format(folder, options, first_rules=first_rules)
    rows = spec.decoder.vocab_size
    model = TargetModel(folder, form, rows, options.chat_template, adapter, first_rules, additions.tokens)
    return objective.view(
        prepare_data(
            objective.data_options(options), objective.record_kind, model, options.seed, options.timeout
        )
    )
