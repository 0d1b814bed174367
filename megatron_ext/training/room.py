"""Whether the output's disk can hold what a run will write."""

from math import prod

from megatron_ext.checkpoint.tensors import DTYPES
from megatron_ext.training.job import Job
from megatron_ext.training.output import Output
from megatron_ext.util.files import check_room

_CHECKPOINT_BYTES = 12  # for each trained parameter: its fp32 weight and two moments
_BLOCK_BYTES = 1600  # that torch's archive adds to each tensor, and the index to that


def _export_bytes(job: Job) -> int:
    width = DTYPES[job.dtype].itemsize
    shapes = job.weights.shapes
    carried = [name for name in shapes if job.spec.carries(name)]  # each in its own dtype
    model = width * job.spec.size
    model += sum(prod(shapes[name]) * job.weights.read(name, 0, 0, 0).itemsize for name in carried)
    adapter = 0
    if job.lora:
        copies = (1 + (job.lora.init == "pissa")) * (1 + bool(job.spec.served_spelling))
        adapter = width * sum(weight.size for weight in job.trained_weights)
        adapter += width * (copies - 1) * sum(weight.size for weight in job.lora.weights(job.spec))
    return model * job.options.merge_lora + adapter


def needed_bytes(job: Job, done: int, existing: int) -> int:
    """The most that the folder will grow by. `existing` checkpoints are there, and are pruned in their turn."""
    options = job.options
    steps = job.schedule.steps
    described = job.description.size
    saves = 0
    if options.save_every and done < steps:
        saves = -(-steps // options.save_every) - done // options.save_every
    blocks = 3 * sum(len(weight.parts) for weight in job.trained_weights)
    each = _CHECKPOINT_BYTES * sum(weight.size for weight in job.trained_weights)
    each += blocks * _BLOCK_BYTES + described
    # An old checkpoint goes only once a new one is whole.
    while_saving = max(min(saves, options.keep_checkpoints + 1 - existing), min(saves, 1))
    at_the_end = min(saves, options.keep_checkpoints - existing) if saves else 0
    return max(while_saving * each, at_the_end * each + _export_bytes(job) + described)


def check_output_room(job: Job, output: Output, resumable: list[int]) -> None:
    needed = needed_bytes(job, max(resumable, default=0), len(resumable))
    keeps_several = job.options.save_every and job.options.keep_checkpoints > 1
    fewer = ", lower --keep-checkpoints" if keeps_several else ""
    check_room(output.folder, needed, f"make room{fewer}, or choose another --output")
