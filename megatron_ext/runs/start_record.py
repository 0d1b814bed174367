"""Write `run.json` as a run starts: what it was asked to do, with every default resolved (docs/formats.md)."""

import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from megatron_ext import __version__
from megatron_ext.hub.adapter_view import read_view
from megatron_ext.job.job import Job
from megatron_ext.job.trainable import parameter_counts
from megatron_ext.options.tuning import Tuning
from megatron_ext.runs.output import Output
from megatron_ext.runs.record import RUN_RECORD_FORMAT, read_record
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject, read_json, write_json
from megatron_ext.util.run_files import RUN_RECORD


@dataclass(frozen=True)
class Attempt:
    """An attempt is one start of a run. It holds what the first process has learnt before the ranks began."""

    resumable_steps: list[int] = field(default_factory=list)  # the newest first
    warnings: Counter[str] = field(default_factory=Counter)  # so far, with those of earlier attempts


def resolved_options(job: Job) -> dict[str, object]:
    """Return the options with their defaults resolved. One stays None if it has no effect, or each rank decides it."""
    options = job.options
    policy = job.policy
    lora = policy.lora
    resolved: dict[str, object] = {
        "dtype": job.dtype,
        "sequence_parallel": job.layout.sequence_parallel,
        "lr": job.learning_rates.peak,
        "overlong": job.objective.data_options(options).overlong,
        **job.objective.resolved_options(),
        "max_length": job.data.summary["max_length"],
        "epochs": None if options.steps else options.epochs or 1.0,
        "global_batch_size": None if options.global_batch_tokens else options.global_batch_size,
        "eval_every": None if job.data.held_out is None else job.eval_every,
        "lora_dropout": lora.dropout if lora else None,
    }
    if lora:
        resolved |= {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "lora_targets": list(lora.targets)}
    if policy.adapter and job.data.chat_template and not options.chat_template:
        stored = policy.adapter.files[0].with_name("chat_template.jinja")
        resolved["chat_template"] = str(stored) if stored.is_file() else None
    if options.global_batch_tokens and job.data.held_out is not None:  # epochs differ in their steps
        resolved["eval_every"] = options.eval_every or "epoch"
    if options.generates and not options.loss_reads_temperature:
        resolved |= options.sampling.model_dump()
    if policy.spec.towers and not policy.adapter:
        resolved |= {name: tuning for tuning in get_args(Tuning) for name in options.components(tuning)}
    given = options.model_dump()
    return {key: str(value) if isinstance(value, Path) else value for key, value in given.items()} | resolved


def _reference(job: Job) -> dict[str, object] | None:
    """Return where the run's reference model is, and what it holds, so that `evaluate` can measure against it too."""
    if not job.objective.needs_reference:
        return None
    model = job.reference or job.policy
    view = read_view(model.folder)
    return {
        "model": str((view.adapter if view else model.folder).absolute()),
        "adapter": str(model.adapter.files[0].parent.absolute()) if model.adapter else None,
        "added_tokens": list(model.additions.tokens),
        "quantization": model.quantization,
        "digest": model.digest,
        "rope_scaling": model.rope_scaling.model_dump() if model.rope_scaling else None,
    }


def _run_id(job: Job, output: Output, earlier: JsonObject) -> str:
    """Return the name of the run's page in Weights & Biases, which a resumed run keeps and a new one must not."""
    if job.options.resumes:
        if earlier.get("format") == 1:
            return digest([str(output.folder), job.policy.digest])[:16]
        kept = earlier.get("id")
        if isinstance(kept, str) and kept.isalnum():
            return kept
    return secrets.token_hex(8)


def write_run_record(job: Job, output: Output, warnings: Counter[str]) -> str:
    """Replace the run's record with that of a new attempt, and return the run's id."""
    earlier: JsonObject = {}
    with suppress(InputError):
        earlier = read_json(output.folder / RUN_RECORD)
        if earlier.get("format") == RUN_RECORD_FORMAT:  # it has any warnings since the ranks started
            warnings = warnings | read_record(output.folder).warnings
    run_id = _run_id(job, output, earlier)
    trained, total = parameter_counts(job.policy)
    record = {
        "format": RUN_RECORD_FORMAT,
        "version": __version__,
        "id": run_id,
        "model_commit": job.base.commit,
        "reference": _reference(job),
        "layout": str(job.layout),
        "parallel_sizes": {name: getattr(job.layout, name) for name in ("tp", "pp", "cp", "dp", "ep")},
        "steps": job.schedule.steps,
        "parameters": total,
        "trained_parameters": trained,
        "options": resolved_options(job),
        "data": job.data.summary,
        "warnings": warnings,
        "error": None,
        "interrupted": False,
    }
    write_json(output.folder / RUN_RECORD, record)
    output.metrics.touch()
    return run_id
