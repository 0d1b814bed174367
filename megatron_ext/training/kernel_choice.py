"""Choose a job's kernels on each rank, and check them before they compute anything that is kept."""

import torch.distributed as dist

from megatron_ext.job.job import Job
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.kernel_checks.cases import cases_of, cases_of_tower, generation_cases_of
from megatron_ext.kernel_checks.comparison import refuse_wrong_kernels
from megatron_ext.kernel_checks.inputs import Sizes
from megatron_ext.kernel_checks.recurrent_cases import DELTA_RULE, delta_heads
from megatron_ext.kernels import ops
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import Groups
from megatron_ext.scores.run_inputs import in_rank_zeros_layout
from megatron_ext.util import progress
from megatron_ext.weights.tensors import DTYPES


def _models(job: Job) -> list[ModelPlan]:
    """Return the policy, and any reference or teacher whose decoder or layout differs. All ranks call this together."""
    if not job.second_model:
        return [job.policy]
    second = in_rank_zeros_layout(job.second_model)
    if (second.spec.decoder, second.layout) == (job.policy.spec.decoder, job.layout):
        return [job.policy]
    return [job.policy, second]


def _local_sizes(model: ModelPlan) -> Sizes:
    layout = model.layout
    return Sizes.of(model.spec.decoder, layout, dist.get_rank() % (layout.tp * layout.cp), model.lora)


def select_kernels(job: Job, groups: Groups) -> None:
    """Select the fastest backend that works on every rank, for the job's device and models."""
    heads = [
        delta_heads(_local_sizes(model)) for model in _models(job) if DELTA_RULE in cases_of(model.spec, None)
    ]
    ops.select(
        groups.device,
        groups.holds_everywhere,
        only_torch=job.options.kernels == "torch",
        recurrent=bool(heads),
        heads=heads,
        dtype=DTYPES[job.dtype],
    )


def check_kernels(job: Job, groups: Groups, generates: bool = False) -> None:
    """Compare the GPU kernels with the plain ones, since they are compiled on the user's machine.

    Those of generation are among them if the job's options ask for answers, or if the command `generates` anyway.
    """
    if job.hardware.compiles_kernels:
        status.enter("checking kernels")
        for model in _models(job):
            cases = cases_of(model.spec, model.lora, model.quantization)
            if model is job.policy and (generates or job.options.generates):
                cases += generation_cases_of(model.spec)
            refuse_wrong_kernels(cases, _local_sizes(model), job.hardware, groups.device, job.dtype)
            for tower in model.spec.towers:
                sizes = Sizes.of_tower(tower, model.layout)
                refuse_wrong_kernels(cases_of_tower(tower), sizes, job.hardware, groups.device, job.dtype)
        progress.say(f"Kernels match the plain ones: {ops.backend.description}")
