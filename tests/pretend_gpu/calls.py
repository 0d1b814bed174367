"""Intercept every Python call of torch, to answer questions about devices and mark tensors asked for on the GPU."""

import warnings

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from tests.pretend_gpu import marks
from tests.pretend_gpu.marks import GPU, HOST, on_gpu, tensors_in

_UNTOUCHED = {
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
    torch.device,
    torch._C._nn._parse_to,
    # These are only here for speed. They are frequent, take no device, and make tensors only out of their inputs.
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad", "grad", "data")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "element_size", "is_contiguous")),
    *(getattr(Tensor, name) for name in ("view", "reshape", "flatten", "transpose", "squeeze", "unsqueeze")),
    *(
        getattr(Tensor, name)
        for name in ("t", "detach", "contiguous", "float", "data_ptr", "untyped_storage")
    ),
}
_MOVING = {Tensor.cuda, Tensor.cpu, Tensor.to, Tensor.pin_memory, Tensor.record_stream}
_READING = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.type}


def _place(value):
    """Return GPU or HOST for a tensor or the name of a device, and None for any other value."""
    if isinstance(value, Tensor):
        return GPU if on_gpu(value) else HOST
    if type(value) is int:
        value = f"cuda:{value}"
    if not isinstance(value, str | torch.device):
        return None
    kind, _, index = str(value).partition(":")
    if kind == GPU and index and int(index) != marks.Process.index:
        marks.refuse(f"the rank of cuda:{marks.Process.index} asks for {value}")
    return kind if kind in (GPU, HOST) else None


def _move(tensor, target, dtype=None, non_blocking=False, copy=False):
    if target == _place(tensor):
        return tensor.to(dtype or tensor.dtype, copy=copy)
    marks.refuse_in_capture("a tensor moves between the host and the GPU")
    if not (non_blocking and (target == HOST or marks.is_pinned(tensor))):  # torch pins what it copies into
        marks.wait("blocking copy")
    with marks.placing(target, asked=True):
        return tensor.to(dtype or tensor.dtype, copy=True)


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and on_gpu(tensor):
        return {"device": torch.device(GPU, marks.Process.index), "is_cuda": True, "is_cpu": False}[name]
    return getter(tensor)


def _moved(function, arguments, keywords):
    """Return the result of a call that changes a tensor's device, or None for any other call."""
    if function in (Tensor.cuda, Tensor.cpu):
        target = GPU if function is Tensor.cuda else HOST
        return _move(arguments[0], target, None, keywords.get("non_blocking"))
    if function is Tensor.record_stream:
        return arguments[0]
    if function is Tensor.pin_memory:
        with marks.placing(HOST):
            copy = arguments[0].clone()
        marks.pinned_storages.add(copy.untyped_storage())
        return copy
    given = [*arguments[1:], keywords.get("device"), keywords.get("dtype")]
    target = next(filter(None, map(_place, given)), None)
    if function is Tensor.to and target:
        dtypes = (getattr(x, "dtype", x) for x in given if isinstance(x, torch.dtype | Tensor))
        later = keywords.get("non_blocking") or any(value is True for value in given)
        return _move(arguments[0], target, next(dtypes, None), later, keywords.get("copy", False))
    return None


class _Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords) if keywords else {}
        if function in _UNTOUCHED:
            return function(*arguments, **keywords)
        if getattr(function, "__name__", "") == "__get__":
            return _attribute(function, arguments[0])
        moved = _moved(function, arguments, keywords) if function in _MOVING else None
        if moved is not None:
            return moved
        gpu = any(map(on_gpu, tensors_in(*arguments, *keywords.values())))
        if gpu and function in _READING:
            if function in (Tensor.numpy, Tensor.__array__):
                marks.refuse("numpy is given a GPU tensor")
            if function is Tensor.tolist:
                marks.wait("tolist")
            if function is Tensor.type and len(arguments) == 1 and not keywords:
                return function(*arguments).replace("torch.", "torch.cuda.")
        asked = _place(keywords["device"]) if "device" in keywords else None
        if asked:
            keywords["device"] = HOST
        keywords.pop("pin_memory", None)
        with marks.placing(asked or (GPU if gpu else HOST), asked=bool(asked)):
            result = function(*arguments, **keywords)
        if asked == GPU and function in (torch.tensor, torch.as_tensor) and not gpu:
            marks.wait("blocking copy")
            with marks.unobserved():
                result = result.clone()
            marks.gpu_storages.add(result.untyped_storage())
        return result


def install():
    mode = _Calls()
    # megatron-core's warning, which is attributed to this module.
    warnings.filterwarnings("ignore", "The .grad attribute", module=__name__)

    def run_backward(*arguments, **keywords):  # a function mode is off inside its own handler
        place = None if any(map(on_gpu, tensors_in(arguments[0]))) else HOST  # of the zeros that it makes
        with mode, marks.placing(place):
            return torch.autograd.Variable._execution_engine.run_backward(*arguments, **keywords)

    torch.autograd._engine_run_backward = run_backward
    # Recomputation compares what it saved, and asks for the device inside operators, where this mode is off.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda x: {
        "kind": (x.shape, x.dtype, on_gpu(x))
    }
    # No subclass can be made inside a mode.
    CausalBias.__new__ = marks.unobserved()(lambda cls, *_: Tensor.__new__(cls))
    mode.__enter__()
