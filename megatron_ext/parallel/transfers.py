"""Host memory that a GPU can read and write while it computes. On a CPU it is ordinary memory."""

import weakref

import numpy as np
import torch

from megatron_ext.util.errors import RunError


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copies without making the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class HostCopy:
    """A tensor on its way to the host. Waiting for it does not wait for work that was queued after it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.copy = tensor.to("cpu", non_blocking=True)
        self.arrival = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> torch.Tensor:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.copy


def pinned_zeros(size: int, device: torch.device) -> torch.Tensor:
    """In fp32. torch's own pinned allocator rounds up to a power of two, which could double many gigabytes."""
    tensor = torch.zeros(size)
    if device.type == "cuda" and size:
        runtime = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
            raise RunError(
                f"cannot pin {tensor.nbytes / 1e9:.1f} GB of host memory (CUDA error {error}); free some, raise "
                "`ulimit -l`, or use more GPUs in place of --offload-optimizer"
            )
        weakref.finalize(tensor, runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
    return tensor
