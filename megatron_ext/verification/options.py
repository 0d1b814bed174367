"""Options of `verify`."""

from pydantic import PositiveInt

from megatron_ext.training.options import JobOptions

STEPS = 3


class VerifyOptions(JobOptions):
    """Verification (it runs a job's first three steps in fp32, unless --dtype is given, and writes nothing)."""

    layers: PositiveInt | None = None
    """Compare only the model's first layers (default: as many as fit this machine's memory)."""
