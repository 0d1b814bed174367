"""Implement the `evaluate` command."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_ext.data.read.entries import find_entries
from megatron_ext.data.read.stored_rows import with_rows_stored
from megatron_ext.generation.preparing import GenerationPlan, plan_generation
from megatron_ext.job.job import Job, prepare_job
from megatron_ext.job.prompt_format import with_runs_prompt_format
from megatron_ext.objectives import objective_for
from megatron_ext.options.commands.evaluate import EvaluateOptions
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.parallel.launch.rendezvous import is_first_process, refuse_unjoined_copies
from megatron_ext.scores.opening import with_recorded_reference, with_second_model
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import check_writable, read_json
from megatron_ext.util.run_files import RUN_RECORD, run_that_wrote

RANK_ENTRY = "megatron_ext.training.evaluator:evaluate_rank"


def _with_default_reference(job: Job) -> Job:
    """Give the job the reference model that the evaluated model was trained against, or else an adapter's base."""
    options = job.options
    run = run_that_wrote(Path(options.adapter or options.model).expanduser())
    recorded = read_json(run / RUN_RECORD).get("reference") if run else None
    if not recorded:
        base = options.model if options.adapter else None
        return with_second_model(replace(job, options=options.changed(reference_model=base)))
    for name in (recorded["model"], options.model):  # an adapter's base may have moved
        with suppress(InputError, OSError):
            found = with_recorded_reference(job, recorded, name)
            if found:
                return found
    progress.warn(
        f"the reference that {run} was trained against, from {recorded['adapter'] or recorded['model']}, is gone "
        "or has changed"
    )
    return with_second_model(job)


def _rows_path(options: EvaluateOptions) -> Path | None:
    """Return the file of `--rows`. Refuse one that cannot be written, or that is or would become data."""
    if options.rows is None:
        return None
    path = options.rows.expanduser().absolute()
    option = f"--rows {options.rows}"
    if path.suffix != ".jsonl" or (path.exists() and not path.is_file()):
        raise InputError(f"{option} is no JSONL file", "name a file that ends in .jsonl")
    names = [*options.data, *(options.eval_data or ())]
    inputs = [source for entry in find_entries(names, options) for source in entry.paths]
    inputs += [Path(name).expanduser() for name in options.sample_prompts or () if isinstance(name, str)]
    if path.exists() and any(os.path.isfile(source) and path.samefile(source) for source in inputs):
        raise InputError(f"{option} would replace data that these options read", "name another file")
    for name in names:
        if os.path.isdir(name) and path.resolve().is_relative_to(Path(name).resolve()):
            raise InputError(f"{option} would become a part of the data in {name}", "name a file outside it")
    if is_first_process():
        check_writable(path.parent, option)
    return path


def _prepare(
    options: EvaluateOptions, folder: Path
) -> tuple[int, tuple[Job, GenerationPlan, Path | None, Path]]:
    rows = _rows_path(options)
    has_prompts = not objective_for(options).record_kind.windowed
    job = prepare_job(with_runs_prompt_format(options) if has_prompts else options)
    if job.objective.needs_reference and not options.reference_model:
        job = _with_default_reference(job)
    else:
        job = with_second_model(job)
    generation = plan_generation(job)
    name = options.model + (f" with {options.adapter}" if options.adapter else "")
    against = f", against {job.options.reference_model}" if job.reference else ""
    progress.say(f"Evaluating {name} in {job.dtype} at {job.layout}{against}")
    if job.objective.needs_reference and not job.options.reference_model:
        progress.say(
            "The loss, rewards and margins are left out, since they need a reference; give the model that "
            "training started from as --reference-model"
        )
    return job.layout.ranks, (job, generation, rows, folder)


def evaluate(config: str | Path | None = None, **options: object) -> dict[str, float]:
    """Score `data` with a model, adapter or checkpoint, and train nothing. The options are those of `train`.

    Return "loss" and the objective's other metrics. With several data entries, each adds "METRIC/NAME" keys.
    `reward` adds the metrics of generated answers, and `rows` names a file for each sample's figures.
    """
    settings = EvaluateOptions.load(config, with_rows_stored(options))
    refuse_unjoined_copies("evaluate")
    with TemporaryDirectory(prefix="megatron-ext-evaluate-") as scratch:
        folder = Path(scratch)
        run_ranks(RANK_ENTRY, partial(_prepare, settings, folder), settings.timeout, settings.tp)
        return read_json(next(folder.glob("*.json")))
