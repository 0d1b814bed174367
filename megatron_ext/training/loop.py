"""What each rank of `train` does, from loading to export."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_ext import progress
from megatron_ext.checkpoint.adapter_export import export_adapter
from megatron_ext.checkpoint.export import Describe, export_model
from megatron_ext.checkpoint.huggingface import write_description
from megatron_ext.checkpoint.tensors import DTYPES
from megatron_ext.errors import RunError
from megatron_ext.files import atomic, cache_folder
from megatron_ext.kernels import ops
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import Groups, joined_groups
from megatron_ext.parallel.launch import Rank
from megatron_ext.selfcheck.cases import Sizes, cases_of
from megatron_ext.selfcheck.comparison import refuse_wrong_kernels
from megatron_ext.training.checkpoints import load_checkpoint, save_checkpoint
from megatron_ext.training.costs import data_profile
from megatron_ext.training.job import Job
from megatron_ext.training.metrics import Metrics, Recorder, recording
from megatron_ext.training.output import Output
from megatron_ext.training.planning.search import memory_advice
from megatron_ext.training.throughput import peak_flops, step_flops
from megatron_ext.training.trainer import Trainer

_SHORT_RUN = 10  # steps; such a run meets its largest microbatch soon enough without a rehearsal


@contextmanager
def _profiled(path: Path) -> Iterator[None]:
    with torch.profiler.profile() as profile:
        yield
    with atomic(path) as draft:
        profile.export_chrome_trace(str(draft))


def _run_steps(
    trainer: Trainer, output: Output, recorder: Recorder | None, describe: Describe, once: Metrics
) -> None:
    """`once` goes into the first step's metrics."""
    job, engine = trainer.job, trainer.engine
    options, schedule = job.options, job.schedule
    capacity = peak_flops(engine.groups, engine.model.dtype) * job.layout.ranks
    _, context = data_profile(job.data.train)
    trace = output.folder / "profile" / f"rank{dist.get_rank()}.json"
    began = time.perf_counter()
    for step, batch in trainer.batches():
        with _profiled(trace) if options.profile and step == trainer.steps[:2][-1] else nullcontext():
            outcome, losses = trainer.differentiate(step, batch)
            trainer.update(step, outcome)
            job.hardware.synchronize()  # the update is only queued, and belongs in this step's time
        seconds, tokens, last = time.perf_counter() - began, int(batch.lengths.sum()), step == schedule.steps
        metrics: Metrics = {
            "step": step,
            **losses,
            "grad_norm": outcome.gradient_norm,
            "lr": schedule.lr(step),
            "epoch": step / schedule.steps_per_epoch,
            "tokens": tokens,
            "trained_tokens": int(batch.answer_lengths.sum()),
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": step_flops(job, batch, context) / seconds / capacity,
            "peak_memory_mb": outcome.peak_bytes / 2**20,
            **(once if step == trainer.steps[0] else {}),
        }
        if job.data.held_out is not None and (
            last or step % (options.eval_every or schedule.steps_per_epoch) == 0
        ):
            metrics |= trainer.evaluate()
        if recorder:
            recorder.record(metrics)
        if options.save_every and (last or outcome.stop_requested or step % options.save_every == 0):
            if recorder:
                recorder.sync()
            save_checkpoint(engine, output, step, describe)
        if outcome.stop_requested and not last:
            kept = "saved; continue with --resume" if options.save_every else "not saved (--save-every 0)"
            raise status.AgreedStop(f"stopped by a signal after step {step}, which is {kept}")
        began = time.perf_counter()


def _export(trainer: Trainer, output: Output, describe: Describe) -> None:
    status.enter("export")
    job, engine = trainer.job, trainer.engine
    try:
        if job.lora:
            base = str(job.folder) if Path(job.options.model).is_dir() else job.options.model
            export_adapter(
                engine.model, output.folder / "adapter", describe, job.weights, base, engine.pissa_start
            )
        if job.options.merge_lora:
            export_model(engine.model, output.folder / "model", describe, job.weights, [0])
    except OSError as error:
        again = "; make room and run again with --resume" if job.options.save_every else ""
        raise RunError(
            f"could not write the finished model in {output.folder}: {error.strerror}{again}"
        ) from None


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


def _start(job: Job, output: Output, done: int, groups: Groups, stack: ExitStack) -> None:
    steps = range(done + 1, job.schedule.steps + 1)
    if dist.get_rank() == 0:
        stack.enter_context(output.claim(job, done))
    job.hardware.barrier()
    if job.options.save_every:
        output.check_shared()

    with _memory_advice(job, groups, job.hardware.micro_batch_tokens):
        trainer = Trainer(job, groups, steps)
    with _memory_advice(job, groups, trainer.engine.batch.default_tokens):
        _check_kernels(job, groups)
        _train(trainer, output, done)


def _train(trainer: Trainer, output: Output, done: int) -> None:
    job = trainer.job
    if len(trainer.steps) > _SHORT_RUN:
        trainer.rehearse()
    began = time.perf_counter()
    shared = [] if job.options.fp8 else [cache_folder() / "reference"]  # FP8 scores depend on the batching
    trainer.score_references([*shared, output.folder / "reference"])
    once = {"reference_seconds": time.perf_counter() - began} if job.options.needs_reference else {}
    if done:
        load_checkpoint(trainer.engine, output.checkpoint(done))
        progress.say(f"Resumed after step {done}")

    def describe(folder: Path) -> None:
        write_description(
            job.folder, folder, DTYPES[job.dtype], job.data.chat_template, job.data.stop_token_ids
        )

    with recording(job, output, done + 1) if dist.get_rank() == 0 else nullcontext() as recorder:
        _run_steps(trainer, output, recorder, describe, once)
    _export(trainer, output, describe)


def train_rank(job: Job, output: Output, done: int, rank: Rank) -> None:
    """Goes on from the checkpoint of step `done`, if that is not 0."""
    identity = job.identity() | {"the newest checkpoint": done}
    with (
        joined_groups(rank, job.layout, job.hardware, identity, job.options.threads) as groups,
        ExitStack() as stack,
    ):
        _start(job, output, done, groups, stack)
