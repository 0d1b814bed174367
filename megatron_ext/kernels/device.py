"""A machine's GPUs, and moving arrays from the host to a rank's device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ext.errors import InputError


def gpu_count() -> int:
    """The driver's management library also counts GPUs that torch's CUDA cannot open."""
    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        raise InputError(
            f"this machine shows {count} GPU(s), but torch's CUDA {torch.version.cuda} cannot open them. Update the "
            "NVIDIA driver, install a torch built for it, or set CUDA_VISIBLE_DEVICES= to use the CPU"
        )
    return count


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copies without making the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
