"""Implement the `generate` command."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from megatron_ext.data.loading import TrainingData
from megatron_ext.data.prompts.answers import AnswerParser
from megatron_ext.data.prompts.loading import PromptData, prepare_prompts
from megatron_ext.data.read.entries import find_entries
from megatron_ext.data.read.stored_rows import with_rows_stored
from megatron_ext.data.report import count_of
from megatron_ext.generation.answering.output import AnswersOutput, Start
from megatron_ext.generation.answering.record import Record
from megatron_ext.generation.answering.work import Work
from megatron_ext.generation.rewards.plan import open_rewards
from megatron_ext.job.datasets import target_model
from megatron_ext.job.job import prepare_job
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.job.prompt_format import with_runs_prompt_format
from megatron_ext.objectives.base import Objective
from megatron_ext.options.commands.generate import GenerateOptions
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.parallel.launch.rendezvous import (
    is_first_process,
    note_refusal,
    note_takeover,
    refuse_unjoined_copies,
    restarts_own_run,
)
from megatron_ext.planning.cache import check_cache_tokens, context_length
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject

RANK_ENTRY = "megatron_ext.training.answerer:generate_rank"


def _refuse_writing_data(options: JobOptions, output: Path) -> None:
    """Refuse an output that is one of the data's files, or that a resumed run would read as one."""
    for entry in options.data:
        path = Path(os.path.realpath(os.path.expanduser(entry)))
        if output.is_relative_to(path) or output.match(str(path)):
            raise InputError(f"--output {output} is part of --data {entry}", "choose another --output")
    for found in find_entries(options.data, options):
        if output in map(Path.resolve, found.paths):
            raise InputError(f"--output {output} is part of --data {found.name}", "choose another --output")


def _read_prompts(output: Path, options: JobOptions, _: Objective, policy: ModelPlan) -> TrainingData:
    _refuse_writing_data(options, output)
    model = target_model(options, policy)
    return prepare_prompts(options, model, options.seed, options.timeout, context_length(policy))


def _check_work(settings: GenerateOptions, options: JobOptions, output: AnswersOutput) -> Work:
    job = prepare_job(with_runs_prompt_format(options), read_data=partial(_read_prompts, output.path))
    assert isinstance(job.data, PromptData)
    if settings.keep != "all" and not job.data.has_only_turns:
        raise InputError(
            f"--keep {settings.keep} writes conversations, and some prompts are plain text or shards",
            "give the rows as conversations, or use --keep all",
        )
    prompts = job.data.train
    lengths = prompts.lengths(np.arange(len(prompts)))
    check_cache_tokens(settings.sampling, lengths, context_length(job.policy), job.hardware.page_size)
    rewards = open_rewards(settings, job, prompts, settings.max_new_tokens)
    return Work(
        job=job,
        prompts=prompts,
        parser=AnswerParser(
            job.options, target_model(job.options, job.policy), job.stop_ids, job.data.chat_template
        ),
        sampling=settings.sampling,
        rewards=rewards,
        keep=settings.keep,
        min_reward=settings.min_reward,
        output=output,
        record=Record.of(settings, job, rewards),
    )


def _prepare(
    settings: GenerateOptions, options: JobOptions, output: AnswersOutput, held: ExitStack
) -> tuple[int, tuple[Work, Start]]:
    """Check the whole run. Only the first process looks at the output, whose lock it puts in `held`."""
    if is_first_process():
        note_refusal()  # until the output is taken over, it holds answers that a restart must not continue
        held.enter_context(output.locked())
        output.check(resume=settings.resume, overwrite=settings.overwrite)
    work = _check_work(settings, options, output)
    job = work.job
    start = Start()
    if is_first_process():
        start = output.begin(work.record, work.prompts, resume=settings.resume)
        note_takeover()
    if start.is_finished:
        progress.say(f"{output.path} is finished already")
    else:
        each = f", {settings.answers} times each," if settings.answers > 1 else ""
        earlier = f"; {start.drawn:,} are answered already" if start.drawn else ""
        progress.say(
            f"Answering {count_of(len(work.prompts), 'prompt')}{each} with {settings.model_title} in {job.dtype} "
            f"at {job.layout}{earlier}"
        )
    return job.layout.ranks, (work, start)


def generate(config: str | Path | None = None, **options: object) -> JsonObject:
    """Answer the prompts in `data` with a model, adapter or checkpoint, and write the answers to `output`.

    Return the counts that the command prints, and the mean of each reward. Under torchrun, only rank 0 gets them.
    """
    settings = GenerateOptions.load(config, with_rows_stored(options))
    job_options = settings.for_job(overlong=settings.overlong)
    refuse_unjoined_copies("generate")
    if restarts_own_run():
        settings = settings.changed(resume=True, overwrite=False)
    output = AnswersOutput(Path(os.path.realpath(settings.output.expanduser())))
    with ExitStack() as held:
        run_ranks(
            RANK_ENTRY,
            partial(_prepare, settings, job_options, output, held),
            job_options.timeout,
            job_options.tp,
        )
        summary = Record.read(output.record_path).summary if is_first_process() else None
    return {**summary, "output": str(output.path)} if summary else {}
