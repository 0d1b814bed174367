"""The `train` command."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from megatron_ext import progress
from megatron_ext.errors import InputError
from megatron_ext.parallel.launch import is_first_process, run_ranks
from megatron_ext.training.generation import check_fits, write_samples
from megatron_ext.training.job import Job, prepare_job
from megatron_ext.training.options import JobOptions
from megatron_ext.training.output import Output
from megatron_ext.training.report import write_report

RANK_ENTRY = "megatron_ext.training.loop:train_rank"


def _prepare(options: JobOptions, output: Output) -> tuple[int, tuple[Job, Output, int]]:
    resume = options.resume or int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
    output.check(resume)
    job = prepare_job(options)
    check_fits(job)
    summary, unit = job.data.summary, "pairs" if options.task == "dpo" else "samples"
    progress.say(
        f"{options.task.upper()} of {options.model} ({job.spec.size / 1e6:,.1f}M parameters) in {job.dtype} at "
        f"{job.layout}: {summary['samples']:,} {unit}, {summary['tokens']:,} tokens, {job.schedule.steps:,} steps"
    )
    return job.layout.ranks, (job, output, output.resume_step(job) if resume else 0)


def train(config: str | Path | None = None, **options: Any) -> Path:
    """Fine-tunes a model and returns the output folder. Keywords are the command's flags, over a YAML file.

    Raises `InputError` for bad input and `RunError` for a failed run. Under torchrun, a failure on any rank
    ends the process instead.
    """
    settings = JobOptions.load(config, options)
    if settings.output is None:
        raise InputError("--output is required")
    output = Output(settings.output.expanduser().absolute())
    job, _, _ = run_ranks(RANK_ENTRY, partial(_prepare, settings, output), settings.timeout, settings.tp)
    if settings.sample_prompts and is_first_process():
        write_samples(job, output.folder)
        write_report(output.folder)
    return output.folder
