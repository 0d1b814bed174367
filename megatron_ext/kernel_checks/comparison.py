"""Run the kernel checks on the selected backend, for errors against plain fp64, for races and for times."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron_ext.kernel_checks.cases import CASES
from megatron_ext.kernel_checks.inputs import Draw, Sizes
from megatron_ext.kernels import ops
from megatron_ext.kernels.plain import PlainBackend
from megatron_ext.parallel.hardware import Hardware
from megatron_ext.util import progress
from megatron_ext.util.errors import RunError
from megatron_ext.weights.tensors import DTYPES

# Relative errors: a few roundings of each dtype. TF32 in place of fp32 is ten times over the limit.
LIMITS = {"fp32": 5e-5, "bf16": 2e-2, "fp16": 3e-3}
_TIMED_RUNS = 7
# Between them, these cases launch every kernel that calls `tl.dot`.
_MATMUL_CASES = ("LoRA dropout", "LoRA around SwiGLU", "expert matmuls", "LoRA on experts", "paged attention")


def _prepared(name: str, sizes: Sizes, draw: Draw, backend: PlainBackend) -> Callable[[], list[Tensor]]:
    """Return a function that runs one kernel check on a backend, and returns its outputs and then input gradients."""
    run = CASES[name](sizes, draw)
    upstream = [draw.normal(*output.shape) for output in run(backend) if output.requires_grad]

    def results() -> list[Tensor]:
        outputs = run(backend)
        roots = [output for output in outputs if output.requires_grad]
        gradients = torch.autograd.grad(roots, draw.leaves, upstream) if roots else ()
        return [*(output.detach() for output in outputs), *gradients]

    return results


def _error(found: Tensor, exact: Tensor) -> float:
    """Return the worse relative error, by norm or by largest element. A fault at an edge barely moves the norm."""
    difference = found.cpu().double() - exact
    error = torch.maximum(difference.norm() / exact.norm(), difference.abs().max() / exact.abs().max()).item()
    return math.inf if math.isnan(error) else error


def operation_error(name: str, sizes: Sizes, device: torch.device, dtype: str) -> float:
    """Return the worst relative error of a case's outputs and gradients, against the plain backend in fp64."""
    found = _prepared(name, sizes, Draw(device, DTYPES[dtype]), ops.backend)()
    exact = _prepared(name, sizes, Draw(torch.device("cpu"), DTYPES[dtype], exact=True), PlainBackend())()
    progress.tick()
    return max(_error(*pair) for pair in zip(found, exact, strict=True))


def _bytes(tensors: list[Tensor]) -> Tensor:
    """Return the tensors' bytes, which compare equal for two NaNs, as the values do not."""
    return torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors])


def _differing_trials(name: str, sizes: Sizes, device: torch.device, dtype: str, trials: int) -> int:
    """Repeat an operation on the same inputs, and count the trials whose bits differ from its first result."""
    run = _prepared(name, sizes, Draw(device, DTYPES[dtype]), ops.backend)
    first = _bytes(run())
    differing = 0
    for _ in range(trials):
        differing += not torch.equal(_bytes(run()), first)
        progress.tick()
    return differing


def _race_result(name: str, hardware: Hardware, device: torch.device, dtype: str) -> dict[str, str]:
    trials = hardware.race_trials
    # A race needs a busy device and long loops, so these sizes are larger than those of the comparison.
    tokens = hardware.saturating_size
    width = tokens // 4
    sizes = Sizes(tokens, hidden=width, intermediate_size=width, matmul_width=width, expert_size=width)
    try:
        differing = _differing_trials(name, sizes, device, dtype, trials)
    except Exception as problem:  # one operation that cannot run must not hide the others
        share = math.inf
        failure = f"{type(problem).__name__}: {problem}"
    else:
        share = differing / trials
        failure = ""
        if differing:
            failure = (
                f"gave other bits for the same inputs in {differing} of {trials} trials, so a kernel has a race "
                "or the GPU is faulty; try a newer Triton, or train with --kernels torch"
            )
    return {"name": name, "dtype": dtype, "error": repr(share), "failure": failure}


def repeat_matmuls(hardware: Hardware, device: torch.device, dtypes: Sequence[str]) -> list[dict[str, str]]:
    """Repeat our matmul kernels in each dtype, and report as "error", in text, the share of trials whose bits differ.

    Their sums have a fixed order, so equal inputs must give equal bits. A race in a compiled loop breaks that now and
    then, often by too little for one comparison with fp64 to show. Triton before 3.8 has such races on Blackwell.
    """
    if not hardware.race_trials:
        return []
    return [_race_result(name, hardware, device, dtype) for name in _MATMUL_CASES for dtype in dtypes]


def operation_seconds(
    name: str, sizes: Sizes, hardware: Hardware, device: torch.device, dtype: str, backend: PlainBackend
) -> float:
    """Return the median time of a case's forward and backward."""
    run = _prepared(name, sizes, Draw(device, DTYPES[dtype]), backend)
    times = []
    for _ in range(_TIMED_RUNS):
        hardware.synchronize()
        began = time.perf_counter()
        run()
        hardware.synchronize()
        times.append(time.perf_counter() - began)
        progress.tick()
    return statistics.median(times)


def refuse_wrong_kernels(
    names: list[str], sizes: Sizes, hardware: Hardware, device: torch.device, dtype: str
) -> None:
    for name in names:
        error = operation_error(name, sizes, device, dtype)
        if error > LIMITS[dtype]:
            raise RunError(
                f'"{name}" is wrong on {hardware.device_name(device)} in {dtype}: it is {error:.1e} off the '
                f"plain result, and the limit is {LIMITS[dtype]:.0e}. No step was run. Report this with the output "
                "of `megatron-ext check`; meanwhile, try --kernels torch"
            )
