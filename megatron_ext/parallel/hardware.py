"""Describe what ranks run on. `detect` is the one place that asks whether there is a GPU.

The launcher detects the hardware and puts it in the job. Only this file, `transfers.py` and the backends in
`kernels/` test the device. All other code asks a `Hardware` for facts.
"""

import gc
import os
import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from math import inf
from typing import ClassVar

import torch
import torch.distributed as dist

from megatron_ext.options.optimization import PrecisionOptions
from megatron_ext.parallel import status
from megatron_ext.util import progress
from megatron_ext.util.allocator import bound_onednn_caches, keep_freed_memory
from megatron_ext.util.errors import InputError

SHARING = "MEGATRON_EXT_SHARE_GPUS"
GRAPHS = "MEGATRON_EXT_CUDA_GRAPHS"


class Hardware(ABC):
    """A kind of hardware says what its devices can do, how much memory they have, and how a rank starts on one.

    The methods describe the host, and an accelerator overrides them. An instance holds no resources, so it can be
    sent to the ranks.
    """

    name: ClassVar[str]
    can_fork: ClassVar[bool]  # whether ranks may be forked from a process that has imported the libraries
    has_own_memory: ClassVar[bool]  # apart from the host's
    compiles_kernels: ClassVar[bool]  # on the user's machine, when a run starts
    micro_batch_tokens: ClassVar[int]  # the budget where none is given or measured
    head_tile_elements: ClassVar[int]  # logits in one tile of the fused head
    page_size: ClassVar[int]  # tokens in a page of generation's cache, as the device's backend has it
    saturating_size: ClassVar[int]  # of a square matmul that reaches the device's full speed
    race_trials: ClassVar[int]  # how often `check` repeats a matmul kernel, to see that no bit changes
    timed_model: ClassVar[str]  # at whose widths `check --benchmark` times the operations

    @abstractmethod
    def start(self, device: torch.device) -> str:
        """Set up this process as a rank, and return the name of its torch.distributed backend."""

    def gpus(self) -> int:
        return 0

    def hosting(self, ranks: int, may_share: bool = True) -> "Hardware":
        """Return this hardware as `ranks` ranks on one machine will use it, or refuse that many."""
        return self

    def allowing_sharing(self) -> "Hardware":
        """Return a copy of this hardware on which ranks may outnumber the devices."""
        return self

    def check_options(self, options: PrecisionOptions, dtype: str) -> None:
        """Refuse an option that needs another device, or a package that is not installed."""
        if options.transformer_engine:
            fix = "pip install 'transformer-engine[pytorch]'"
            self.require_package("--transformer-engine", "Transformer Engine", "transformer_engine", fix)
        if options.fp8 and not (dtype == "bf16" and self._has_fp8()):
            raise InputError("--fp8 needs --dtype bf16 and an Ada, Hopper or newer GPU")

    def require_package(self, option: str, package: str, module: str, fix: str) -> None:
        """Refuse `option` unless there is a GPU and `module`, a part of `package`, can be imported."""
        raise InputError(f"{option}: {package} needs a CUDA GPU, or drop the option")

    def _has_fp8(self) -> bool:
        return False

    def default_dtype(self) -> str:
        return "fp32"

    def overlaps_reduction(self, option: str) -> bool:
        """Return whether gradients are reduced during backward, given the value of `--overlap-grad-reduce`."""
        return option == "on"

    def captures_graphs(self, with_collectives: bool) -> bool:
        """Return whether generation may replay a step as a CUDA graph."""
        return False

    def device(self, local_rank: int) -> torch.device:
        return torch.device("cpu")

    def device_name(self, device: torch.device) -> str:
        return f"CPU ({torch.backends.cpu.get_cpu_capability()})"

    def describe(self, device: torch.device) -> str:
        """Describe the device in enough detail for a bug report."""
        return self.device_name(device)

    def total_bytes(self, device: torch.device) -> float:
        """Return the size of the device's memory. The host's counts as infinite."""
        return inf

    def free_bytes(self, device: torch.device) -> float:
        """Return how much device memory this rank can still allocate."""
        return inf

    def peak_bytes(self, device: torch.device) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def release_cached_memory(self) -> None:  # noqa: B027
        """Hand back device memory that the allocator holds for later."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work that has been queued on this rank's device."""

    def barrier(self) -> None:
        dist.barrier()


@dataclass(frozen=True)
class Cpu(Hardware):
    """The CPU serves tests, the demo and checks of a job. Its ranks talk over gloo."""

    name = "cpu"
    can_fork = True
    has_own_memory = False
    compiles_kernels = False
    micro_batch_tokens = 1024
    head_tile_elements = 1 << 25
    page_size = 16
    saturating_size = 512
    race_trials = 0
    timed_model = "Qwen2.5-0.5B"

    def start(self, device: torch.device) -> str:
        from megatron_ext.parallel.mcore import on_cpu

        on_cpu.adapt_megatron_core()
        keep_freed_memory()
        bound_onednn_caches()
        return "gloo"


@dataclass(frozen=True)
class Cuda(Hardware):
    """CUDA gives each rank a GPU. With `sharing` ("gloo" or "nccl"), ranks may share one for a slow check."""

    name = "cuda"
    can_fork = False
    has_own_memory = True
    compiles_kernels = True
    micro_batch_tokens = 4096
    head_tile_elements = 1 << 28
    page_size = 256
    saturating_size = 4096
    race_trials = 100
    timed_model = "Qwen2.5-7B"

    sharing: str | None = None
    ranks_per_gpu: int = 1
    allows_graphs: bool = True

    @property
    def _over_gloo(self) -> bool:
        return self.ranks_per_gpu > 1 and self.sharing == "gloo"

    def gpus(self) -> int:
        return torch.cuda.device_count()

    def allowing_sharing(self) -> Hardware:
        return replace(self, sharing=self.sharing or "gloo")

    def hosting(self, ranks: int, may_share: bool = True) -> Hardware:
        gpus = self.gpus()
        if ranks > gpus and not (self.sharing and may_share):
            raise InputError(f"{ranks} ranks need a GPU each, but this machine shows {gpus}; start fewer")
        return replace(self, ranks_per_gpu=-(-ranks // gpus))

    def require_package(self, option: str, package: str, module: str, fix: str) -> None:
        if not find_spec(module):
            raise InputError(f"{option}: {package} is not installed; {fix}, or drop the option")

    def _has_fp8(self) -> bool:
        return torch.cuda.get_device_capability() >= (8, 9)

    def default_dtype(self) -> str:
        return "bf16" if torch.cuda.get_device_capability() >= (8, 0) else "fp16"

    def overlaps_reduction(self, option: str) -> bool:
        return option != "off" and not self._over_gloo

    def captures_graphs(self, with_collectives: bool) -> bool:
        return self.allows_graphs and not (with_collectives and self._over_gloo)

    def device(self, local_rank: int) -> torch.device:
        return torch.device("cuda", local_rank % self.gpus())

    def device_name(self, device: torch.device) -> str:
        return torch.cuda.get_device_name(device)

    def describe(self, device: torch.device) -> str:
        major, minor = torch.cuda.get_device_capability(device)
        return f"{self.device_name(device)}, sm_{major}{minor}, {self.total_bytes(device) / 1e9:.0f} GB"

    def total_bytes(self, device: torch.device) -> float:
        return torch.cuda.get_device_properties(device).total_memory

    def free_bytes(self, device: torch.device) -> float:
        self.release_cached_memory()
        return torch.cuda.mem_get_info(device)[0] // self.ranks_per_gpu

    def peak_bytes(self, device: torch.device) -> int:
        return torch.cuda.max_memory_allocated(device)

    def release_cached_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def start(self, device: torch.device) -> str:
        torch.cuda.set_device(device)
        use_full_precision()
        # NCCL would abort a rank on a fault or a stall, before the watchdog has named the one at fault.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
        status.current.queue = status.GpuQueue(device, status.current.position)
        if self._over_gloo:
            from megatron_ext.parallel.mcore import shared_gpu

            shared_gpu.adapt_to_gloo()
            return "gloo"
        if self.ranks_per_gpu > 1:  # NCCL refuses two ranks on one GPU, unless they seem to be on two hosts
            os.environ["NCCL_HOSTID"] = f"rank-{os.getpid()}"
        return "nccl"

    def synchronize(self) -> None:
        status.mark()
        torch.cuda.synchronize()

    def barrier(self) -> None:
        # The device is named here and not to `init_process_group`. That would connect each of megatron-core's
        # many groups at once, and put the unbatched sends of virtual stages in one queue.
        dist.barrier(device_ids=None if self._over_gloo else [torch.cuda.current_device()])


def use_full_precision() -> None:
    """Turn off TF32, which some images switch on, and make split matmuls sum in fp32."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


def detect() -> Hardware:
    """Return this machine's hardware. GPUs that torch cannot open are an error, and no reason to use the CPU."""
    if torch.cuda.is_available():
        sharing = os.environ.get(SHARING) or None
        if sharing not in (None, "gloo", "nccl"):
            raise InputError(f"{SHARING} is {sharing!r}; set it to gloo or nccl, or unset it")
        graphs = os.environ.get(GRAPHS) or "on"
        if graphs not in ("on", "off"):
            raise InputError(f"{GRAPHS} is {graphs!r}; set it to on or off, or unset it")
        return Cuda(sharing, allows_graphs=graphs == "on")
    count = torch.cuda.device_count()  # the driver's management library sees them all the same
    if count:
        raise InputError(
            f"this machine shows {count} GPU(s), but torch's CUDA {torch.version.cuda} cannot open them. Update the "
            "NVIDIA driver, install a torch built for it, or set CUDA_VISIBLE_DEVICES= to use the CPU"
        )
    return Cpu()


@contextmanager
def cpu_unless_gpus_for(ranks: int) -> Iterator[None]:
    """Hide this machine's GPUs inside the block if they are fewer than `ranks`. CUDA must not have started yet."""
    before = dict(os.environ)
    if 0 < torch.cuda.device_count() < ranks:
        progress.say(f"This layout needs {ranks} GPUs, so it runs on the CPU")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
