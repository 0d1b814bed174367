"""Run the CUDA branch on a CPU, with real numbers.

Tensors stay CPU tensors. Some *storages* are marked as the GPU's, so views, parameters and `.data` follow by
themselves, and autograd needs no driver. Python is told that marked tensors are on a GPU. Triton kernels run in
Triton's interpreter, and gloo stands in for NCCL.

It refuses mixed devices, and counts operators and the host's waits. It cannot see races between streams, NCCL's
deadlocks, a GPU's rounding or speed, or an operator that CUDA lacks.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from megatron_ext.generation.graphs import StepGraphs
from megatron_ext.kernels.cuda import selection
from megatron_ext.kernels.cuda.backend import CudaBackend
from megatron_ext.parallel.hardware import Cuda
from tests.pretend_gpu import calls, driver, fla_kernels, graphs, interpreter, marks, operators, stand_ins

_DETECTING = ("job.job", "commands.plan", "parallel.launch.ranks", "commands.check")


def _must_launch(what, attempt, *_):
    """Let a failure to launch raise, or a test could pass on plain PyTorch without having run one kernel."""
    if what == "flash-linear-attention" and not find_spec("fla"):
        return False
    attempt()
    return True


def _must_replay(_graphs, fault):
    """Let a graph's failure raise, or a test could pass on eager steps."""
    raise marks.DeviceMistake(fault)


def install(card=None):
    """Install the pretend GPU for the rest of this process. Import megatron-core first, as it probes the driver."""
    card = card or PretendCuda()
    driver.install(card)
    graphs.install()
    stand_ins.install()
    stand_ins.page_multiple = CudaBackend.page_size = card.page_size
    if card.has_fla:
        fla_kernels.install()
    interpreter.install(card.tile_elements)
    if not card.may_fall_back:
        selection._launches = _must_launch
        StepGraphs._give_up = _must_replay
    calls.install()
    operators.install()


@dataclass(frozen=True)
class PretendCuda(Cuda):
    """A pretend GPU gives the launcher fixed facts. Each rank installs it, and then runs `Cuda.start`."""

    can_fork = True
    saturating_size = 64
    race_trials = 2

    count: int = 8
    capability: tuple = (9, 0)
    memory: int = 80 << 30
    may_fall_back: bool = False
    has_fla: bool = True  # if it is installed
    tile_elements: int = 1 << 18  # the interpreter's time goes by programs, so each takes a larger tile
    page_size: int = 8  # so that a test's short prompts cross pages

    def gpus(self):
        return self.count

    def default_dtype(self):
        return "bf16" if self.capability >= (8, 0) else "fp16"

    def device_name(self, device):
        return "pretend GPU"

    def total_bytes(self, device):
        return self.memory

    def start(self, device):
        install(self)
        return super().start(device)


def use(monkeypatch, **facts):
    """Make the commands find pretend GPUs."""
    for module in _DETECTING:
        monkeypatch.setattr(f"megatron_ext.{module}.detect", lambda: PretendCuda(**facts))


def _installed(function, arguments, facts):
    install(PretendCuda(**facts))
    return function(torch.device("cuda", 0), *arguments)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def call(function, *arguments, **facts):
    """Return `function(device, *arguments)` from a new process that has a pretend GPU."""
    return in_new_process(_installed, function, arguments, facts)
