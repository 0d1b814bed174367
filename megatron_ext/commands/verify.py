"""The `verify` command."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_ext.data.read.stored_rows import with_rows_stored
from megatron_ext.families import first_layers
from megatron_ext.models.cuts import stage_layers
from megatron_ext.options.verify import STEPS, VerifyOptions
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.parallel.launch.rendezvous import refuse_unjoined_copies
from megatron_ext.training.job import Job, prepare_job
from megatron_ext.training.reference_model import with_reference
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.machine import memory_bytes
from megatron_ext.verification.inputs import check_comparable
from megatron_ext.verification.oracle import check_installed
from megatron_ext.verification.recording import Comparison, against_transformers

RANK_ENTRY = "megatron_ext.verification.probe:probe_rank"
_BYTES_PER_PARAMETER = 24  # an oracle's weights, gradients and moments, and room to compare them


@dataclass(frozen=True)
class Verdict:
    """The result of `verify`. `str()` gives the table."""

    comparisons: tuple[Comparison, ...]
    scope: str  # what was compared

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)

    def __str__(self) -> str:
        rows = [
            f"{c.quantity:<15} {c.error:>11.1e} {c.limit:>8.1e}  {'ok' if c.passed else 'FAIL':<4}  {c.where}".rstrip()
            for c in self.comparisons
        ]
        outcome = "PASS: matches" if self.passed else "FAIL: does not match"
        return "\n".join([f"{'':<15} worst error    limit", *rows, f"{outcome} Transformers ({self.scope})"])


def _layers_that_fit(job: Job) -> int:
    memory = memory_bytes() // (1 if job.dtype == "fp32" else 2)  # half precision takes a second oracle
    decoder = job.spec.decoder
    in_layers = sum(weight.size for block in decoder.blocks for weight in block.weights(decoder.hidden))
    fitting = (memory // 2 // _BYTES_PER_PARAMETER - (job.spec.size - in_layers)) // (
        in_layers // decoder.layers
    )
    return max(job.layout.stages, 2, fitting)


def _shortened(job: Job, layers: int) -> Job:
    spec = first_layers(job.spec, min(layers, job.spec.decoder.layers))
    stages = job.stage_layers
    if stages[-1].start >= len(spec.units):  # the job's own cuts stay if they can
        stages = stage_layers([1] * len(spec.units), job.layout.stages, units=spec.units)
    return replace(job, spec=spec, stage_layers=(*stages[:-1], range(stages[-1].start, len(spec.units))))


def _prepare(options: VerifyOptions, folder: Path) -> tuple[int, tuple[Job, range, Path]]:
    check_installed(options)
    job = with_reference(prepare_job(options.model_copy(update={"dtype": options.dtype or "fp32"})))
    job.objective.check_trainable(job.data.train, job.options.global_batch_size)
    if job.lora and job.lora.dropout:
        progress.say("LoRA dropout is off here, since PEFT would draw other masks")
        job = replace(job, lora=replace(job.lora, dropout=0.0))
    whole = job.spec.decoder.layers
    layers = options.layers or _layers_that_fit(job)
    if layers + len(job.spec.units) - whole < job.layout.stages:
        raise InputError(f"--layers {layers} cannot fill {job.layout.stages} pipeline stages; raise it")
    if layers < whole:
        reason = "" if options.layers else ", since the whole model would not fit one process here"
        progress.say(f"Comparing only the first {layers} of {whole} layers{reason}")
        job = replace(_shortened(job, layers), reference=job.reference and _shortened(job.reference, layers))
    steps = range(1, (min(STEPS, job.schedule.steps) if options.steps else STEPS) + 1)
    if job.schedule.steps < len(steps):
        job = replace(job, options=job.options.model_copy(update={"steps": len(steps)}))
    check_comparable(job.data.train, (int(index) for step in steps for index in job.schedule.indices(step)))
    progress.say(f"Running {len(steps)} steps at {job.layout}, then the same in Transformers")
    return job.layout.ranks, (job, steps, folder)


def verify(config: str | Path | None = None, **options: object) -> Verdict | None:
    """Compares a job's first steps with plain Transformers. Takes the options of `train`.

    Under torchrun, only rank 0 gets the verdict.
    """
    settings = VerifyOptions.load(config, with_rows_stored(options))
    refuse_unjoined_copies("verify")
    with TemporaryDirectory(prefix="megatron-ext-verify-") as scratch:
        folder = Path(scratch)
        prepare = partial(_prepare, settings, folder)
        job, steps, _ = run_ranks(RANK_ENTRY, prepare, settings.timeout, settings.tp)
        if not (folder / "figures.json").exists():
            return None
        scope = f"{settings.task}, {job.layout}, {job.dtype}, {job.spec.decoder.layers} layers"
        return Verdict(against_transformers(job, steps, folder), f"{scope}, {len(steps)} steps")
