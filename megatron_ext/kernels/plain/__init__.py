"""Define every fast operation in plain PyTorch, for any device and dtype.

These definitions are each operation's contract. A faster backend overrides some of them, and `kernel_checks` compares
its results with these.
"""

from megatron_ext.kernels.plain.decoding import PlainDecoding
from megatron_ext.kernels.plain.drawing import PlainDrawing
from megatron_ext.kernels.plain.experts import PlainExperts
from megatron_ext.kernels.plain.recurrence import PlainRecurrence


class PlainBackend(PlainDrawing, PlainExperts, PlainRecurrence, PlainDecoding):
    """The plain backend runs every operation in PyTorch, and is the base of the others. It holds no tensors."""
