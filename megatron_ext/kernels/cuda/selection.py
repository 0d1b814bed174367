"""Finds the fastest kernels that launch on this GPU. Whether they are right is for `selfcheck` to say."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch.nn import attention

from megatron_ext.kernels.cuda import flash
from megatron_ext.kernels.cuda.backend import CudaBackend
from megatron_ext.kernels.cuda.expert_backend import can_use_grouped_mm
from megatron_ext.kernels.delta_rule import DeltaInputs
from megatron_ext.kernels.geometry import Segments
from megatron_ext.kernels.runs import Round
from megatron_ext.util import progress

OnEveryRank = Callable[[bool], bool]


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
    from megatron_ext.kernels.cuda.swiglu import SwiGLU

    SwiGLU.apply(torch.zeros(1, 32, device=device), False)


def _try_flash_3(device: torch.device) -> None:
    attention.activate_flash_attention_impl("FA3")
    heads = torch.zeros(8, 2, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    flash.attend(heads, heads, heads, Segments([8], device).varlen, causal=True).sum().backward()


def _select_flash(device: torch.device, on_every_rank: OnEveryRank, only_torch: bool) -> str | None:
    major, _ = torch.cuda.get_device_capability(device)
    if not on_every_rank(major >= 8):
        return None
    if not only_torch and on_every_rank(major == 9 and find_spec("flash_attn_interface") is not None):
        if _launches("FlashAttention 3", lambda: _try_flash_3(device), "torch's own is used", on_every_rank):
            torch.backends.cuda.enable_cudnn_sdp(False)  # torch would prefer it
            return "FlashAttention 3"
        if attention.current_flash_attention_impl():
            attention.restore_flash_attention_impl()
    return "torch's flash attention"


def _try_fla(device: torch.device) -> None:
    """With backward, which it refuses under some releases of Triton."""
    from megatron_ext.kernels.cuda import linear_attention

    heads = torch.zeros(8, 2, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    gates = torch.zeros(8, 2, device=device)
    inputs = DeltaInputs(heads, heads, heads, gates, gates)
    output, _ = linear_attention.delta_rule(inputs, None, Round([8], None, device))
    output.sum().backward()


def best_cuda_backend(
    device: torch.device, on_every_rank: OnEveryRank, only_torch: bool, recurrent: bool
) -> CudaBackend:
    flash_name = _select_flash(device, on_every_rank, only_torch)
    has_grouped_mm = on_every_rank(can_use_grouped_mm(device))
    otherwise = "slower PyTorch operations are used. It needs a C compiler and Python's headers"
    if only_torch or not _launches("Triton", lambda: _try_triton(device), otherwise, on_every_rank):
        return CudaBackend(flash_name, has_grouped_mm)
    from megatron_ext.kernels.cuda.triton_backend import TritonBackend

    otherwise = "Gated DeltaNet runs as slower PyTorch operations. It comes with `pip install fla-core`"
    has_fla = recurrent and _launches(
        "flash-linear-attention", lambda: _try_fla(device), otherwise, on_every_rank
    )
    return TritonBackend(flash_name, has_grouped_mm, has_fla)
