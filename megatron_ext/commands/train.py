"""Implement the `train` command."""

import os
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

from megatron_ext.data.read.stored_rows import with_rows_stored
from megatron_ext.data.report import count_of, describe_unread
from megatron_ext.generation.preparing import GenerationPlan, plan_generation
from megatron_ext.hub.models import iteration_folders
from megatron_ext.job.job import Job, prepare_job
from megatron_ext.job.trainable import describe_trainable
from megatron_ext.options.job import JobOptions
from megatron_ext.options.loss import TASKS
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.parallel.launch.rendezvous import (
    is_first_process,
    note_refusal,
    refuse_unjoined_copies,
    restarts_own_run,
)
from megatron_ext.runs.logs import check_wandb_login
from megatron_ext.runs.output import Output
from megatron_ext.runs.report import report_if_possible
from megatron_ext.runs.run_log import collecting, logging_to
from megatron_ext.runs.start_record import Attempt
from megatron_ext.scores.opening import with_second_model
from megatron_ext.training.best_metric import check_best_by
from megatron_ext.training.callbacks.user import check_callback
from megatron_ext.training.checkpointing import resuming
from megatron_ext.training.checkpointing.inherited import with_options_as_begun
from megatron_ext.training.checkpointing.room import check_output_room
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError

RANK_ENTRY = "megatron_ext.training.runner:train_rank"


def _check_output(options: JobOptions, output: Output) -> None:
    chosen = resuming.chosen_checkpoint(options)
    if chosen is None:
        output.check(
            options.resume or options.overwrite, "add --resume to continue it or --overwrite to replace it"
        )
        return
    resuming.check_is_checkpoint(chosen)
    is_in_output = chosen.parent == output.checkpoints.resolve()
    if is_in_output and chosen not in iteration_folders(chosen.parent).values():
        raise InputError(f"{chosen} was set aside from this run; to go on from it, choose another --output")
    output.check(is_in_output or options.resume, "use --resume in place of --resume-from to continue it")


def _refuse_deleting_inputs(job: Job, output: Output) -> None:
    options = job.options
    inputs = [path for model in job.models for path in (model.folder, *model.weights.files)]
    if job.policy.adapter:
        inputs += job.policy.adapter.files
    inputs += map(Path, [*options.data, *(options.eval_data or ()), *options.reward_models])
    inputs += [
        Path(name) for name in options.sample_prompts or () if isinstance(name, str) and os.path.isfile(name)
    ]
    for deleted, path in product(output.overwritten(), inputs):
        if path.resolve().is_relative_to(deleted.resolve()):
            raise InputError(
                f"--overwrite would delete {path}, which this run reads; choose another --output"
            )


def _starting_steps(job: Job, output: Output) -> list[int]:
    """Clean up the output folder, and return the steps of the checkpoints to resume from, the newest first."""
    if output.holds_a_run():
        output.clear_leftovers()
        if job.options.overwrite:
            _refuse_deleting_inputs(job, output)
            output.delete_run()
    if chosen := resuming.chosen_checkpoint(job.options):
        return [resuming.chosen_step(job, chosen)]
    return resuming.resumable_steps(job, output) if job.options.resume else []


def _prepare(
    options: JobOptions, output: Output, held: ExitStack
) -> tuple[int, tuple[Job, GenerationPlan, Output, Attempt]]:
    """Check the whole run, and return its number of ranks and the arguments of `train_rank`.

    Only the first process looks at the output folder, whose lock it puts in `held`.
    """
    if is_first_process():
        if not options.resume and (options.overwrite or options.resume_from):
            note_refusal()  # until the folder is taken over, it holds checkpoints that a restart must not resume
        try:
            held.enter_context(output.locked(options.timeout))
            _check_output(options, output)
        except InputError:
            note_refusal()
            raise
        if options.wandb:
            check_wandb_login(options.timeout)
    for code in options.callback or ():
        check_callback(code)
    options = with_options_as_begun(options, output)
    job = with_second_model(prepare_job(options))
    job.objective.check_trainable(job.data.train, job.options.global_batch_size)
    check_best_by(job)
    generation = plan_generation(job)
    summary = job.data.summary
    samples = count_of(summary["samples"], job.objective.record_kind.unit.removesuffix("s"))
    progress.say(
        f"{TASKS[options.task].title} of {options.model} ({job.policy.spec.size / 1e6:,.1f}M parameters) "
        f"in {job.dtype} at {job.layout}: {samples}, {summary['tokens']:,} tokens, "
        f"{count_of(job.schedule.steps, 'step')}"
    )
    for line in describe_unread(summary.get("unread_keys", ())):
        progress.say(line)
    if job.options.global_batch_tokens:
        progress.say(job.schedule.describe_token_batches())
    progress.say(describe_trainable(job.policy, options.seed if options.from_scratch else None))
    attempt = Attempt()
    if is_first_process():
        resumable = _starting_steps(job, output)
        check_output_room(job, output, resumable)
        held.callback(report_if_possible, output.folder, running=False)
        warnings = held.enter_context(logging_to(output.folder, anew=options.overwrite))
        attempt = Attempt(resumable, warnings)
    return job.layout.ranks, (job, generation, output, attempt)


@collecting()
def train(config: str | Path | None = None, **options: object) -> Path:
    """Fine-tune a model and return the output folder. Keywords are the command's flags, over a YAML file.

    Raises `InputError` for bad input and `RunError` for a failed run. Under torchrun, a failure on any rank
    ends the process instead.
    """
    settings = JobOptions.load(config, with_rows_stored(options))
    if settings.output is None:
        raise InputError("--output is required")
    refuse_unjoined_copies("train")
    output = Output(settings.output.expanduser().absolute())
    if restarts_own_run():
        chosen = None if output.saved_steps() else settings.resume_from
        settings = settings.changed(resume=True, overwrite=False, resume_from=chosen)
    with ExitStack() as held:
        prepare = partial(_prepare, settings, output, held)
        run_ranks(RANK_ENTRY, prepare, settings.timeout, settings.tp)
    return output.folder
