"""Options of `plan`."""

from pydantic import Field, PositiveFloat, PositiveInt

from megatron_ext.options.base import Texts
from megatron_ext.options.job import JobOptions


class PlanOptions(JobOptions):
    """Cluster (--tp, --pp, --cp, --ep, recomputation and offloading are searched, unless they are given)."""

    gpus: PositiveInt | None = None
    """GPUs in the whole job (default: --nproc, or those present)."""
    gpu_memory: PositiveFloat | None = None
    """GB on each GPU (default: that of the GPUs present, or 80)."""
    gpus_per_node: PositiveInt = 8
    """TP stays within a node."""
    data: Texts = Field(default=[])
    """The data to train on. Without it, every sample is taken to fill --max-length."""
