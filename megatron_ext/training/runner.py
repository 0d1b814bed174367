"""Do each rank's work of `train` around the loop: load, resume, gather the callbacks, and export."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_ext.generation.judging import judging
from megatron_ext.generation.preparing import GenerationPlan
from megatron_ext.job.costs import data_profile, passes
from megatron_ext.job.job import Job
from megatron_ext.job.model_plan import Sizing
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import joined_groups
from megatron_ext.parallel.launch.ranks import Rank
from megatron_ext.parallel.launch.rendezvous import note_takeover
from megatron_ext.parallel.together import on_rank_zero
from megatron_ext.planning.report import memory_advice
from megatron_ext.runs.best_step import ValidationHistory
from megatron_ext.runs.logs import cut_back, recorded_steps, wandb_page
from megatron_ext.runs.output import Output
from megatron_ext.runs.report import report_if_possible
from megatron_ext.runs.run_log import join_log, note_ending
from megatron_ext.runs.samples import retire_samples
from megatron_ext.runs.start_record import Attempt, resolved_options, write_run_record
from megatron_ext.scores.reference import shared_folders
from megatron_ext.training.callbacks.base import TrainerCallback
from megatron_ext.training.callbacks.checkpointing import BestCheckpointer, Checkpointer, SignalStop
from megatron_ext.training.callbacks.evaluation import EarlyStopping, Validator
from megatron_ext.training.callbacks.recording import recording
from megatron_ext.training.callbacks.speed import Profiler, SpeedMonitor, step_flops
from megatron_ext.training.callbacks.user import CallbackFailed, UserCallbacks
from megatron_ext.training.checkpointing.checkpoints import load_checkpoint, load_newest_intact
from megatron_ext.training.checkpointing.exporting import export
from megatron_ext.training.checkpointing.inherited import validation_so_far
from megatron_ext.training.checkpointing.resuming import chosen_checkpoint
from megatron_ext.training.checkpointing.room import check_output_room
from megatron_ext.training.checkpointing.saving import Saver, ranks_that_see
from megatron_ext.training.dry_run import dry_run
from megatron_ext.training.kernel_choice import check_kernels, select_kernels
from megatron_ext.training.run_answers import JudgingFailed, SampleAnswers
from megatron_ext.training.state import TrainState
from megatron_ext.training.trainer import NotFinite, Trainer
from megatron_ext.util import progress

_SHORT_RUN = 10  # steps; such a run meets its largest microbatch soon enough without a dry run


@contextmanager
def _writing_in(output: Output) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise status.AgreedStop(
            f"cannot write in {output.folder}: {error.strerror}. Nothing is lost; fix that and run again"
        ) from None


def _load(trainer: Trainer, output: Output, resumable: list[int]) -> TrainState:
    """Load the checkpoint that the run goes on from, if there is one, and return the state to train from."""
    job = trainer.job
    checkpoint = on_rank_zero(lambda: chosen_checkpoint(job.options))
    if checkpoint:
        record = load_checkpoint(trainer.engine, checkpoint)
        progress.say(f"Resumed after step {record.step}, from {checkpoint}")
    elif resumable:
        record = load_newest_intact(trainer.engine, output, resumable)
        checkpoint = output.checkpoint(record.step)
        if record.step < max(resumable):  # the damaged checkpoints are kept, so pruning will free less
            on_rank_zero(lambda: check_output_room(job, output, [record.step]))
    else:
        return TrainState(validation=ValidationHistory(metric=job.options.best_by))
    validation = on_rank_zero(lambda: validation_so_far(job, output, record))
    position = record.batch_source or {"step": record.step}  # as formats before 6 have it
    trainer.source.load_state_dict(position)
    return TrainState(
        record.step, record.metrics or {}, validation=validation, batch_source=position, checkpoint=checkpoint
    )


def _first_step_to_log(output: Output, state: TrainState, validator: Validator | None) -> int:
    """Return the resumed step if its run ended before logging or validating it, and otherwise the next step.

    A new run begins its logs with step 0, the validation before training.
    """
    if state.step == 0:
        return 0
    logged = [metrics for metrics in recorded_steps(output.metrics) if metrics["step"] == state.step]
    is_unfinished = not logged or (validator and validator.is_pending(logged[-1]))
    return state.step if state.metrics and is_unfinished else state.step + 1


def _take_over(job: Job, output: Output, done: int, first_step_to_log: int) -> None:
    """Bring the output folder back to how it was after step `done`."""
    output.set_aside_later_than(done, "superseded" if job.options.resume_from else "damaged")
    cut_back(output.metrics, first_step_to_log)
    if done < job.schedule.steps:
        retire_samples(output.folder, done)
        output.retire_results(done + 1, will_write_model=job.options.merge_lora)
    note_takeover()


def _callbacks(trainer: Trainer, output: Output, validator: Validator | None) -> list[TrainerCallback]:
    """Return the trainer's callbacks that run before a step is logged, in calling order."""
    job = trainer.job
    options = job.options
    _, context = data_profile(job.data.train)
    flops = partial(step_flops, job.policy.spec, passes(job.policy.spec, job.policy.trained_weights), context)
    start_up = {"reference_seconds": trainer.inputs.seconds} if trainer.inputs.seconds else {}
    callbacks: list[TrainerCallback] = [SpeedMonitor(trainer, flops, start_up)]
    if options.profile and trainer.state.step < job.schedule.steps:
        second_or_only_step = min(trainer.state.step + 2, job.schedule.steps)
        callbacks.append(Profiler(second_or_only_step, output.folder / "profile"))
    # Saving comes before validation, so that neither a fault nor a deadline there can cost the checkpoint.
    callbacks.append(Checkpointer(trainer, options, job.schedule))
    if validator:
        callbacks.append(validator)
    if options.keep_best:
        callbacks.append(BestCheckpointer(trainer))
    if options.early_stop:
        callbacks.append(EarlyStopping(options.early_stop, job.schedule.steps))
    if options.callback:
        callbacks.append(UserCallbacks(options.callback, output.folder, job.schedule.steps))
    return callbacks


def _train(
    trainer: Trainer,
    generation: GenerationPlan,
    output: Output,
    resumable: list[int],
    writer_ranks: list[int],
    run_id: str,
) -> None:
    job = trainer.job
    options = job.options
    total_steps = job.schedule.steps
    if total_steps - max(resumable, default=0) > _SHORT_RUN:
        dry_run(job, trainer.engine, trainer.steps)
    trainer.inputs.score_starting_model(trainer.engine)
    samples = None
    if generation.samples:
        samples = SampleAnswers(job, generation.samples, trainer.engine)
        samples.answer_before()
    state = trainer.state = _load(trainer, output, resumable)
    if not trainer.engine.groups.holds_everywhere(not status.current.stop_requested):
        raise status.AgreedInterruption(f"stopped by a signal before step {state.step + 1}; nothing is lost")

    with ExitStack() as stack:
        validator = None
        if job.data.held_out is not None:
            judge = stack.enter_context(judging(job, generation.held_out, trainer.engine.groups))
            validator = Validator(partial(trainer.evaluate, judge), options, job.schedule)
        first_step_to_log = on_rank_zero(lambda: _first_step_to_log(output, state, validator))
        with _writing_in(output):
            on_rank_zero(lambda: _take_over(job, output, state.step, first_step_to_log))
        saver = Saver(job, output, writer_ranks, state.step)
        callbacks = _callbacks(trainer, output, validator)
        if dist.get_rank() == 0:
            page = None
            if options.wandb:
                page = stack.enter_context(
                    wandb_page(options.wandb, run_id, output.folder, resolved_options(job))
                )
            steps = range(first_step_to_log, total_steps + 1)
            callbacks.append(stack.enter_context(recording(output, state, steps, options.log_every, page)))
        callbacks.append(SignalStop(trainer, options, total_steps))
        try:
            trainer.fit(saver, callbacks, repeat_step_end=0 < state.step == first_step_to_log)
        except (status.AgreedRefusal, NotFinite, CallbackFailed, JudgingFailed) as error:
            trainer.rescue()  # a step that failed was not applied, so the weights are valid
            raise type(error)(f"{error}. {saver.what_is_kept}") from None
    export(trainer)
    if samples:
        samples.answer_after(output.folder)


@contextmanager
def _reporting_failure(folder: Path) -> Iterator[None]:
    """Record how the run ends, and write its last report: under torchrun, a failed rank never returns to `train`."""
    try:
        yield
    except BaseException as error:
        if dist.get_rank() == 0:
            note_ending(folder, error)
            report_if_possible(folder, running=False)
        raise


@contextmanager
def _memory_advice(job: Job, sizing: Sizing | None) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        error.add_note(memory_advice(job, sizing))
        raise


def train_rank(job: Job, generation: GenerationPlan, output: Output, attempt: Attempt, rank: Rank) -> None:
    """Train on one rank. Resumable steps come from rank 0's `attempt`, since only it has read the output folder."""
    options = job.options
    join_log(output.folder)
    with joined_groups(
        rank, job.layout, job.hardware, job.identity() | generation.identity(), options.threads
    ) as groups:
        resumable = on_rank_zero(lambda: attempt.resumable_steps)
        with _writing_in(output):
            run_id = on_rank_zero(lambda: write_run_record(job, output, attempt.warnings))
            writer_ranks = ranks_that_see(output, options.timeout, all_must=bool(options.saves or resumable))
        with _reporting_failure(output.folder):
            with _memory_advice(job, None):
                select_kernels(job, groups)
                check_kernels(job, groups)
                steps = range(min(resumable, default=0) + 1, job.schedule.steps + 1)
                trainer = Trainer(
                    job, groups, steps, [*shared_folders(job.policy), output.folder / "reference"]
                )
            with _memory_advice(job, trainer.engine.sizing):
                _train(trainer, generation, output, resumable, writer_ranks, run_id)
