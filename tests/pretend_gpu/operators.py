"""Intercept every operator, to refuse mixed devices, mark results, and count launches and waits."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu import marks
from tests.pretend_gpu.marks import GPU, HOST, on_gpu, state, tensors_in

_UNWRITTEN = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_NO_KERNEL = _UNWRITTEN | {"_unsafe_view", "lift_fresh"}
_HALVES = ({torch.bfloat16}, {torch.float16})
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "_linalg_eigh", "bincount"}
_MATMULS = {"mm", "addmm", "addmm_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def _check_collective(name, gpu, host):
    if not all(tensor.is_contiguous() for tensor in gpu + host):
        marks.refuse(f"{name} is given a strided tensor")
    if marks.Process.backend == "nccl" and host and name != "barrier":
        marks.refuse(f"NCCL's {name} is given a CPU tensor")
    if marks.Process.backend == "gloo" and gpu and (name in ("send", "recv_") or "coalesced" in name):
        marks.refuse(f"gloo's {name} is given a CUDA tensor")
    if marks.Process.backend == "gloo":
        marks.refuse_in_capture(f"gloo's {name} passes through the host")


def _check_devices(operator, name, arguments, keywords, gpu, host):
    if name == "copy_" and on_gpu(arguments[0]) != on_gpu(arguments[1]):
        marks.refuse_in_capture("a tensor is copied between the host and the GPU")
        if not (arguments[2:] == (True,) and any(map(marks.is_pinned, arguments[:2]))):
            marks.wait("blocking copy")
    elif name in _INDEXING and on_gpu(arguments[0]) and not any(t is h for t in arguments[2:3] for h in host):
        if host or any(index is not None and index.dtype == torch.bool for index in arguments[1]):
            marks.wait("index from the host, or a mask")
    elif gpu:
        written = tensors_in(arguments[0]) if operator._schema.is_mutable else []
        if host or not all(map(on_gpu, written)):
            marks.refuse(f"{operator} mixes cuda and cpu")
    # torch's grouped matmul loops over the groups unless it is in bf16, and the other must learn its result's size.
    loops = name == "_grouped_mm" and arguments[0].dtype != torch.bfloat16
    if gpu and (loops or (name == "repeat_interleave" and keywords.get("output_size") is None)):
        marks.wait(name)
    if gpu and (name in _WAITS or (name == "segment_reduce" and not keywords.get("unsafe"))):
        marks.wait(name)


def _kernels(name, arguments, inputs):
    """Return an operator's launches. A foreach is one only for dense tensors, of one dtype unless it copies."""
    if not name.startswith("_foreach_"):
        return 1
    alike = name == "_foreach_copy_" or len({tensor.dtype for tensor in inputs}) == 1
    return 1 if alike and all(tensor.is_contiguous() for tensor in inputs) else len(arguments[0])


def _multiply(operator, /, *arguments, **keywords):
    """Sum a half-precision matmul in fp32 and round once, as a GPU does. Most CPUs are far slower otherwise."""
    if operator._overloadname != "default" or {tensor.dtype for tensor in arguments} not in _HALVES:
        return operator(*arguments, **keywords)
    result = operator(*(tensor.float() for tensor in arguments), **keywords)
    return arguments[0].copy_(result) if operator._schema.is_mutable else result.to(arguments[0].dtype)


def _mark_new(outputs, inputs):
    """Mark the outputs' storages as the GPU's, except for storages that the inputs already had."""
    old = [tensor.untyped_storage() for tensor in inputs]
    for tensor in outputs:
        storage = tensor.untyped_storage()
        if storage not in old:
            marks.gpu_storages.add(storage)


def _run(operator, arguments, keywords):
    name = operator.overloadpacket.__name__
    if operator.is_view and name != "lift_fresh":  # it shares its input's storage, and so its mark
        return operator._op(*arguments, **keywords)
    inputs = tensors_in(*arguments, *keywords.values())
    gpu = []
    host = []
    for tensor in inputs:
        if tensor.untyped_storage() in marks.gpu_storages:
            gpu.append(tensor)
        elif tensor.ndim and tensor.numel():
            host.append(tensor)
    if operator.namespace == "c10d":
        _check_collective(name, gpu, host)
        marks.launch(f"collective {name}")
        return marks.run(operator, arguments, keywords)
    _check_devices(operator, name, arguments, keywords, gpu, host)
    if name == "lift_fresh":
        lands_on_gpu = state.place == GPU
    elif state.asked or not inputs:
        lands_on_gpu = state.place != HOST
    else:
        lands_on_gpu = bool(gpu)
    function = partial(_multiply, operator) if gpu and name in _MATMULS else operator._op
    if name == "lift_fresh" and marks.Process.capture:
        marks.Process.capture.constants.append(arguments[0])
    if lands_on_gpu and name != "lift_fresh":
        result = marks.run(function, arguments, keywords)
    else:
        result = function(*arguments, **keywords)

    outputs = tensors_in(result)
    if lands_on_gpu:
        _mark_new(outputs, inputs)
        if name in _UNWRITTEN and result.is_floating_point():
            result.fill_(torch.nan)  # so that reading memory that nothing wrote shows
    if name not in _NO_KERNEL and name not in _WAITS and (gpu or any(map(on_gpu, outputs))):
        marks.launch(name, _kernels(name, arguments, inputs))
    return result


class _Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Turn off the guard against compilation, which would wrap every operator. Nothing is compiled here."""
        return False

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunction():
            return _run(operator, arguments, keywords or {})


def install():
    torch.compiler.set_stance("force_eager")
    _Operators().__enter__()
