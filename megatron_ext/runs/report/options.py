"""Choose the options and counts that a report lists: those that apply to a run, or those in which runs differ."""

from collections.abc import Sequence

from megatron_ext.options.base import flag
from megatron_ext.options.data import MediaOptions
from megatron_ext.options.grounding import GroundingOptions
from megatron_ext.options.job import JobOptions
from megatron_ext.runs.record import RunRecord
from megatron_ext.util.files import JsonObject

_RESOLVED_BY_ADAPTER = {"lora_rank", "lora_alpha", "lora_targets"}  # the record holds the adapter's values
_OFF_AT = {"cp": 1, "ep": 1, "label_smoothing": 0, "sft_weight": 0, "balance_loss": 0}
_DATA_WORDS = {"held_out": "validation", "cut": "truncated", "_": " "}
_NOT_RECORDED = "not recorded"  # by a release that did not have the option yet
_LISTED_FIRST = (
    "task",
    "model",
    "adapter",
    "data",
    "lr",
    "global_batch_size",
    "epochs",
    "steps",
    "lora_rank",
)

Differences = dict[str, list[object]]  # each run's value by name, or None where it does not apply


def _without_effect(record: RunRecord) -> set[str]:
    """Return the options that had no effect on a run: by the options' own rules, or given its data and layout."""
    fields = JobOptions.model_fields
    stored = {name: record.options.get(name) for name in fields if fields[name].is_required()}
    stored |= {name: value for name, value in record.options.items() if name in fields}
    options = JobOptions.model_construct(**stored)  # unchecked: another release may have had other rules
    names = {name for unused in options.unused() for name in unused.names}
    if options.adapter:
        names -= _RESOLVED_BY_ADAPTER
    if not record.data.get("media_items"):
        names.update(MediaOptions.model_fields, GroundingOptions.model_fields)
    if record.parallel_sizes.get("dp") == record.parallel_sizes.get("cp") == 1:
        names.update(("distributed_optimizer", "overlap_grad_reduce"))
    return names


def applying_options(record: RunRecord) -> JsonObject:
    """Return a run's options, without those that are unset, switched off or without effect."""
    fields = JobOptions.model_fields
    left_out = _without_effect(record)
    left_out |= {name for name, field in fields.items() if field.default is False is record.options.get(name)}
    left_out |= {name for name, value in _OFF_AT.items() if record.options.get(name) == value}
    return {
        name: value for name, value in record.options.items() if value is not None and name not in left_out
    }


def option_tables(record: RunRecord) -> dict[str, JsonObject]:
    """Return the options that apply to a run, by section and flag."""
    shown = applying_options(record)
    sections = JobOptions.sections() | {
        "Other": [name for name in shown if name not in JobOptions.model_fields]
    }
    tables = {
        title: {flag(name): shown[name] for name in names if name in shown}
        for title, names in sections.items()
    }
    return {title: table for title, table in tables.items() if table}


def data_counts(record: RunRecord) -> JsonObject:
    """Return the non-zero counts of a run's data summary, with their keys reworded for the report."""
    counts = {}
    for name, value in record.data.items():
        for stored, word in _DATA_WORDS.items():
            name = name.replace(stored, word)
        if value:
            counts[name] = value
    return counts


def _differences(tables: Sequence[JsonObject]) -> Differences:
    rows = {name: [table.get(name) for table in tables] for first in tables for name in first}
    return {name: values for name, values in rows.items() if any(value != values[0] for value in values)}


def differing_options(records: Sequence[RunRecord]) -> Differences:
    """Return by flag the options in which runs differ. One that an older record lacks counts as its default."""
    defaults = {
        name: field.default for name, field in JobOptions.model_fields.items() if not field.is_required()
    }
    completed = [record.model_copy(update={"options": defaults | record.options}) for record in records]
    differences = _differences([applying_options(record) for record in completed])
    differences.pop("output", None)
    in_sections = [name for names in JobOptions.sections().values() for name in names]
    order = dict.fromkeys([*_LISTED_FIRST, *in_sections, *differences])
    rows: Differences = {}
    for name in filter(differences.__contains__, order):
        rows[flag(name)] = [
            value if value is None or name in record.options else _NOT_RECORDED
            for record, value in zip(records, differences[name], strict=True)
        ]
    return rows


def differing_facts(records: Sequence[RunRecord]) -> Differences:
    """Return what else differs between runs. Equal options may have met another release, machine or data file."""
    tables = []
    for record in records:
        counts = {name: value for name, value in data_counts(record).items() if isinstance(value, int)}
        counts.pop("max length", None)  # it is an option too
        tables.append({"layout": record.layout, "megatron-ext": record.version} | counts)
    return _differences(tables)
