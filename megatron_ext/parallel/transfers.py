"""Move tensors between the host and a GPU while it computes. On a CPU they stay in ordinary memory."""

import mmap
import weakref
from math import prod

import numpy as np
import torch

from megatron_ext.util.errors import RunError


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device without making the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def lazy_zeros(sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return zeros on the device. In the host's memory, only the pages that are written take any room."""
    if device.type == "cuda":
        return torch.zeros(sizes, dtype=dtype, device=device)
    memory = mmap.mmap(-1, prod(sizes) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(sizes)


class HostCopy:
    """A host copy is a tensor on its way to the host. Waiting for it does not wait for later work on the GPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.copy = tensor.to("cpu", non_blocking=True)
        self.arrival = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> torch.Tensor:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.copy


def pinned_zeros(size: int, device: torch.device) -> torch.Tensor:
    """Return pinned fp32 zeros of exactly this size. torch's pinned allocator would round up to a power of two."""
    tensor = torch.zeros(size)
    if device.type == "cuda" and size:
        runtime = torch.cuda.cudart()
        error = int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
        if error:
            raise RunError(
                f"cannot pin {tensor.nbytes / 1e9:.1f} GB of host memory (CUDA error {error}); free some, raise "
                "`ulimit -l`, or use more GPUs in place of --offload-optimizer"
            )
        weakref.finalize(tensor, runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
    return tensor
