"""The old place of `to_device`."""

from megatron_ext.parallel.hardware import to_device  # noqa: F401
