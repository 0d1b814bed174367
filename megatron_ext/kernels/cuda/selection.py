"""Find the fastest kernels that launch on this GPU. `kernel_checks` then tests whether they are correct."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch.nn import attention

from megatron_ext.kernels.cuda import flash
from megatron_ext.kernels.cuda.backend import CudaBackend
from megatron_ext.kernels.cuda.decoding import paged_flash
from megatron_ext.kernels.cuda.experts.backend import can_use_grouped_mm
from megatron_ext.kernels.delta_rule import DeltaHeads, DeltaInputs
from megatron_ext.kernels.geometry import Segments
from megatron_ext.kernels.runs import Runs
from megatron_ext.util import progress

OnEveryRank = Callable[[bool], bool]
_SMALL_HEADS = DeltaHeads(2, 32, 2, 48)  # the sizes at which `check` runs its cases


def _launches(what: str, attempt: Callable[[], None], otherwise: str, on_every_rank: OnEveryRank) -> bool:
    cause = None
    try:
        attempt()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing compiler, header, library or package: each has its own type
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if on_every_rank(cause is None):
        return True
    progress.warn(f"{what} cannot launch ({cause or 'on another rank'}), so {otherwise}")
    return False


def _try_triton(device: torch.device) -> None:
    import triton

    from megatron_ext.kernels.cuda.swiglu import SwiGLU

    # A cold cache means minutes of compiling, of our kernels and of libraries'. That is no stall.
    triton.knobs.compilation.listener = lambda **_: progress.tick()
    SwiGLU.apply(torch.zeros(1, 32, device=device), False)


def _try_flash_3(device: torch.device) -> None:
    attention.activate_flash_attention_impl("FA3")
    heads = torch.zeros(8, 2, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    flash.attend(heads, heads, heads, Segments([8], device).varlen, causal=True).sum().backward()


def _select_flash(
    device: torch.device, on_every_rank: OnEveryRank, only_torch: bool, dtype: torch.dtype | None
) -> str | None:
    major, _ = torch.cuda.get_device_capability(device)
    if not on_every_rank(major >= 8):
        return None
    if only_torch or not on_every_rank(major == 9):
        return "torch's flash attention"
    if on_every_rank(find_spec("flash_attn_interface") is not None):
        if _launches("FlashAttention 3", lambda: _try_flash_3(device), "torch's own is used", on_every_rank):
            torch.backends.cuda.enable_cudnn_sdp(False)  # torch would prefer it
            return "FlashAttention 3"
        if attention.current_flash_attention_impl():
            attention.restore_flash_attention_impl()
    elif dtype != torch.float32:
        progress.say(
            "Attention on Hopper GPUs is faster with FlashAttention 3, which is not installed on every rank. "
            "It comes from the `hopper` folder of Dao-AILab/flash-attention"
        )
    return "torch's flash attention"


def _try_fla(device: torch.device, heads: Sequence[DeltaHeads], dtype: torch.dtype) -> None:
    """Run flash-linear-attention forward and backward on a trunk and a branch. Some Triton releases fail this."""
    from megatron_ext.kernels.cuda.recurrence import linear_attention

    progress.say(
        "Starting flash-linear-attention. The first time on a machine, it compiles and times many kernels "
        "for the model's heads, which takes minutes"
    )
    segments = np.array([[0, 8, 0, 0], [8, 8, 0, 8]])
    for size in heads:
        keys = torch.zeros(8, size.key_heads, size.key_dim, dtype=dtype, device=device, requires_grad=True)
        values = keys.new_zeros(8, size.value_heads, size.value_dim)
        gates = torch.zeros(8, size.value_heads, device=device)
        inputs = DeltaInputs(keys, keys, values, gates, gates)
        trunk, branch = Runs(segments, (1, 16), 1, size.key_dim, device).rounds
        _, state = linear_attention.delta_rule(inputs, None, trunk)
        output, _ = linear_attention.delta_rule(inputs, state, branch)
        output.sum().backward()


def best_cuda_backend(
    device: torch.device,
    on_every_rank: OnEveryRank,
    only_torch: bool,
    recurrent: bool,
    heads: Sequence[DeltaHeads],
    dtype: torch.dtype | None,
) -> CudaBackend:
    """Return the fastest CUDA backend that launches on every rank. `ops.select` describes the arguments."""
    flash_name = _select_flash(device, on_every_rank, only_torch, dtype)
    has_grouped_mm = on_every_rank(can_use_grouped_mm(device))
    has_paged_flash = flash_name is not None and on_every_rank(paged_flash.is_available(device))
    otherwise = "slower PyTorch operations are used. It needs a C compiler and Python's headers"
    if only_torch or not _launches("Triton", lambda: _try_triton(device), otherwise, on_every_rank):
        return CudaBackend(flash_name, has_grouped_mm, has_paged_flash=has_paged_flash)
    from megatron_ext.kernels.cuda.triton_backend import TritonBackend

    has_fla = False
    if recurrent and dtype != torch.float32:  # fp32 never runs on it
        half = dtype or (torch.bfloat16 if flash_name else torch.float16)
        trial = partial(_try_fla, device, heads or [_SMALL_HEADS], half)
        otherwise = "Gated DeltaNet runs as slower PyTorch operations. It comes with `pip install fla-core`"
        has_fla = _launches("flash-linear-attention", trial, otherwise, on_every_rank)
    return TritonBackend(flash_name, has_grouped_mm, has_fla, has_paged_flash)
