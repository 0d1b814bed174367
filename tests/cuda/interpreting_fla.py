"""Prints the error of the delta rule's case with flash-linear-attention's real kernels, in Triton's interpreter."""

import sys

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner

from megatron_ext.kernels import ops
from megatron_ext.kernels.cuda.backend import CudaBackend
from megatron_ext.selfcheck.comparison import operation_error
from megatron_ext.selfcheck.inputs import Sizes


def first_config(tuner, *arguments, **keywords):
    """Timing the others would need a GPU."""
    return tuner.fn.run(*arguments, **keywords, **tuner.configs[0].all_kwargs())


def kernel_range(*bounds):
    """A compiled loop to a computed bound counts in tensors, and the interpreter's does not."""
    is_computed = any(isinstance(bound, tl.tensor) for bound in bounds)
    numbers = range(*(int(own.handle.data.item() if isinstance(own, tl.tensor) else own) for own in bounds))
    return (tl.full([], number, tl.int32) for number in numbers) if is_computed else numbers


def main():
    Autotuner.run = first_config
    import megatron_ext.kernels.cuda.linear_attention  # noqa: F401

    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops"):
            module.range = kernel_range
    ops.backend = CudaBackend(None, has_fla=True)
    sizes = Sizes(tokens=200, key_heads=1, key_dim=64, value_dim=64)
    print(operation_error("delta rule", sizes, torch.device("cpu"), "fp16"))


if __name__ == "__main__":
    main()
