"""Chooses a job's kernels on each rank, and checks them before they compute anything that is kept."""

from megatron_ext.kernels import ops
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import Groups
from megatron_ext.selfcheck.cases import cases_of
from megatron_ext.selfcheck.comparison import refuse_wrong_kernels
from megatron_ext.selfcheck.inputs import Sizes
from megatron_ext.selfcheck.recurrent_cases import DELTA_RULE
from megatron_ext.training.job import Job
from megatron_ext.util import progress


def select_kernels(job: Job, groups: Groups) -> None:
    specs = [job.spec, job.reference.spec] if job.reference else [job.spec]
    recurrent = any(DELTA_RULE in cases_of(spec, None) for spec in specs)
    only_torch = job.options.kernels == "torch"
    ops.select(groups.device, groups.holds_everywhere, only_torch=only_torch, recurrent=recurrent)


def check_kernels(job: Job, groups: Groups) -> None:
    """A GPU's kernels are compiled and chosen on the user's machine, so no test of ours has run these very ones."""
    if job.hardware.compiles_kernels:
        status.enter("checking kernels")
        models = [job]
        if job.reference and job.reference.spec.decoder != job.spec.decoder:
            models.append(job.reference)
        for own in models:
            sizes = Sizes.of(own.spec.decoder, job.layout, groups.tp_cp.rank(), own.lora)
            cases = cases_of(own.spec, own.lora, own.quantization)
            refuse_wrong_kernels(cases, sizes, job.hardware, groups.device, job.dtype)
        progress.say(f"Kernels match their references: {ops.backend.description}")
