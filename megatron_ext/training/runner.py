"""What each rank of `train` does, from loading to export."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_ext.kernels import ops
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import Groups, joined_groups
from megatron_ext.parallel.launch.ranks import Rank
from megatron_ext.parallel.together import on_rank_zero
from megatron_ext.selfcheck.cases import Sizes, cases_of
from megatron_ext.selfcheck.comparison import refuse_wrong_kernels
from megatron_ext.training.batches import Batch
from megatron_ext.training.checkpoints import load_newest_sound
from megatron_ext.training.costs import data_profile
from megatron_ext.training.job import Job
from megatron_ext.training.logs import Metrics, cut_back, recorded_steps
from megatron_ext.training.metrics import recording
from megatron_ext.training.output import Output
from megatron_ext.training.planning.search import memory_advice
from megatron_ext.training.room import check_output_room
from megatron_ext.training.run_record import write_run_record
from megatron_ext.training.saving import Saver, ranks_that_see
from megatron_ext.training.throughput import peak_flops, step_flops
from megatron_ext.training.trainer import NotFinite, Trainer
from megatron_ext.util import progress
from megatron_ext.util.files import atomic, cache_folder

_SHORT_RUN = 10  # steps; such a run meets its largest microbatch soon enough without a rehearsal


@contextmanager
def _profiled(path: Path) -> Iterator[None]:
    with torch.profiler.profile() as profile:
        yield
    with atomic(path) as draft:
        profile.export_chrome_trace(str(draft))


def _steps(trainer: Trainer, output: Output) -> Iterator[tuple[Batch, Metrics, bool]]:
    """Runs each step, and yields its batch, its figures, and whether any rank has been asked to stop."""
    job = trainer.job
    engine = trainer.engine
    capacity = peak_flops(engine.groups, engine.model.dtype) * job.layout.ranks
    _, context = data_profile(job.data.train)
    trace = output.folder / "profile" / f"rank{dist.get_rank()}.json"
    began = time.perf_counter()
    for step, batch in trainer.batches():
        with _profiled(trace) if job.options.profile and step == trainer.steps[:2][-1] else nullcontext():
            outcome, losses = trainer.differentiate(step, batch)
            trainer.update(step, outcome)
            job.hardware.synchronize()  # the update is only queued, and belongs in this step's time
        seconds = time.perf_counter() - began
        tokens = int(batch.lengths.sum())
        metrics: Metrics = {
            "step": step,
            **losses,
            "grad_norm": outcome.gradient_norm,
            "lr": job.schedule.lr(step),
            "epoch": step / job.schedule.steps_per_epoch,
            "tokens": tokens,
            "trained_tokens": int(batch.answer_lengths.sum()),
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": step_flops(job, batch, context) / seconds / capacity,
            "peak_memory_mb": outcome.peak_bytes / 2**20,
        }
        yield batch, metrics, outcome.stop_requested
        began = time.perf_counter()


def _needs_evaluation(job: Job, metrics: Metrics) -> bool:
    due = metrics["step"] == job.schedule.steps or metrics["step"] % job.schedule.eval_every == 0
    return job.data.held_out is not None and due and "eval_loss" not in metrics


def _end_step(trainer: Trainer, saver: Saver, metrics: Metrics, stop: bool) -> None:
    """Saves before it evaluates, so that neither a fault nor a deadline there can cost the checkpoint."""
    job = trainer.job
    step = metrics["step"]
    every = job.options.save_every
    last = step == job.schedule.steps
    try:
        if last:
            trainer.check_updated()
        if every and (last or stop or step % every == 0):
            saver.save()
        if not stop and _needs_evaluation(job, metrics):
            figures = trainer.evaluate()
            metrics = metrics | figures
            stop = not figures
    finally:
        if saver.recorder:
            saver.recorder.record(metrics)
    if stop and (every or not last):  # with no checkpoints, the export is the only way to save
        saver.save()
        kept = "saved; continue with --resume" if every else "not saved (--save-every 0)"
        raise status.AgreedStop(f"stopped by a signal after step {step}, which is {kept}")


def _unfinished(job: Job, output: Output, saved: Metrics | None) -> Metrics | None:
    """The checkpoint's figures, if its run ended before recording them or before the evaluation that was due."""
    if saved is None:
        return None
    recorded = [metrics for metrics in recorded_steps(output.metrics) if metrics["step"] == saved["step"]]
    return saved if not recorded or _needs_evaluation(job, recorded[-1]) else None


def _tidy(job: Job, output: Output, done: int, first_recorded: int) -> None:
    output.set_aside_later_than(done)
    cut_back(output.metrics, first_recorded)
    if done < job.schedule.steps:
        output.retire_results(done + 1, will_write_model=job.options.merge_lora)


@contextmanager
def _writing_in(output: Output) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise status.AgreedStop(
            f"cannot write in {output.folder}: {error.strerror}. Nothing is lost; mend that and run again"
        ) from None


def _train(trainer: Trainer, output: Output, resumable: list[int], able: list[int], run_id: str) -> None:
    job = trainer.job
    engine = trainer.engine
    if job.schedule.steps - max(resumable, default=0) > _SHORT_RUN:
        trainer.rehearse()
    began = time.perf_counter()
    shared = [] if job.options.fp8 else [cache_folder() / "reference"]  # FP8 scores depend on the batching
    trainer.score_references([*shared, output.folder / "reference"])
    once = {"reference_seconds": time.perf_counter() - began} if job.options.needs_reference else {}

    state = load_newest_sound(engine, output, resumable) if resumable else None
    done = state.step if state else 0
    trainer.steps = range(done + 1, job.schedule.steps + 1)
    if done < max(resumable, default=0):  # the damaged checkpoints are kept, so pruning will free less
        on_rank_zero(lambda: check_output_room(job, output, [step for step in resumable if step <= done]))
    if not engine.groups.holds_everywhere(not status.current.stop_requested):
        raise status.AgreedStop(f"stopped by a signal before step {done + 1}; nothing is lost")
    unfinished = on_rank_zero(lambda: _unfinished(job, output, state.metrics if state else None))
    first_recorded = done if unfinished else done + 1
    with _writing_in(output):
        on_rank_zero(lambda: _tidy(job, output, done, first_recorded))

    speaks = dist.get_rank() == 0
    with recording(job, output, run_id, first_recorded) if speaks else nullcontext() as recorder:
        saver = Saver(engine, output, recorder, able, done)
        try:
            if unfinished:
                _end_step(trainer, saver, unfinished, stop=False)
            for batch, metrics, stop in _steps(trainer, output):
                metrics = metrics | once
                once = {}
                saver.finished(metrics["step"], batch, metrics)
                _end_step(trainer, saver, metrics, stop)
        except (status.AgreedRefusal, NotFinite) as error:
            saver.rescue()  # the step was not applied, so those before it are sound
            raise type(error)(f"{error}. {saver.what_is_kept}") from None
    saver.export()


@contextmanager
def _memory_advice(job: Job, groups: Groups, default_tokens: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        error.add_note(memory_advice(job, groups.device, default_tokens))
        raise


def _check_kernels(job: Job, groups: Groups) -> None:
    """A GPU's kernels are compiled and chosen on the user's machine, so no test of ours has run these very ones."""
    if job.hardware.compiles_kernels:
        status.enter("checking kernels")
        sizes = Sizes.of(job.spec.decoder, job.layout.tp, groups.tp.rank(), job.lora)
        refuse_wrong_kernels(cases_of(job.spec, job.lora), sizes, job.hardware, groups.device, job.dtype)
        progress.say(f"Kernels match their references: {ops.backend.description}")


def train_rank(job: Job, output: Output, resumable: list[int], rank: Rank) -> None:
    """Goes on from the first sound checkpoint among rank 0's `resumable` steps, if it has any."""
    options = job.options
    with joined_groups(rank, job.layout, job.hardware, job.identity(), options.threads) as groups:
        resumable = on_rank_zero(lambda: resumable)
        with _writing_in(output):
            run_id = on_rank_zero(lambda: write_run_record(job, output, resuming=options.resume))
            able = ranks_that_see(output, options.timeout, all_must=bool(options.save_every or resumable))
        with _memory_advice(job, groups, job.hardware.micro_batch_tokens):
            trainer = Trainer(job, groups, range(min(resumable, default=0) + 1, job.schedule.steps + 1))
        with _memory_advice(job, groups, trainer.engine.batch.default_tokens):
            _check_kernels(job, groups)
            _train(trainer, output, resumable, able, run_id)
