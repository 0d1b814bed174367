"""Record which tensors are on the pretend GPU, and count its launches and waits."""

import sys
import threading
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils._python_dispatch import _disable_current_modes

GPU, HOST = "cuda", "cpu"


class _Marked:
    """A marked set holds storages by an attribute on each, since a `WeakSet` costs more than most operators."""

    def __init__(self, mark):
        self.mark = mark

    def add(self, storage):
        setattr(storage, self.mark, True)

    def __contains__(self, storage):
        return self.mark in storage.__dict__


gpu_storages, pinned_storages = _Marked("pretend_on_gpu"), _Marked("pretend_pinned")
pinned_ranges = set()  # of addresses
launches, waits = Counter(), Counter()  # by "operator @ line of source"
compiled = set()  # the forms of Triton kernels that were launched; a GPU would compile each apart
before_wait = []  # functions
_SCALARS = {int, float, bool, type(None), torch.dtype}


class DeviceMistake(RuntimeError):
    """A device mistake is a call that a real GPU would refuse, or answer with a wrong result."""


class _State(threading.local):
    place = None  # where the running Python call puts new tensors; None inside autograd's own formulas
    asked = False  # whether that call named a device


state = _State()


class Process:
    index = 0  # of its current GPU
    backend = None  # as it was asked for
    capture = None  # the graph that is being captured
    sync_debug_mode = 0


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() in gpu_storages


def is_pinned(tensor):
    storage = tensor.untyped_storage()
    return storage in pinned_storages or any(storage.data_ptr() in span for span in pinned_ranges)


def tensors_in(*trees):
    found = []
    for tree in trees:
        kind = type(tree)
        if kind in _SCALARS:
            continue
        if issubclass(kind, torch.Tensor):
            found.append(tree)
        elif issubclass(kind, (list, tuple)):
            found += tensors_in(*tree)
        elif issubclass(kind, dict):
            found += tensors_in(*tree.values())
    return found


@cache
def _short_name(path):
    """Return the path of a file of ours or of megatron-core from its package on, or None for any other file."""
    for root in ("/megatron_ext/", "/megatron/"):
        if root in path:
            return root[1:] + path.rpartition(root)[2]
    return None


def source_line():
    frame = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_name == "run_backward":
            return f"autograd {getattr(torch._C._current_autograd_node(), 'name', str)()}"
        if name := _short_name(code.co_filename):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"


def launch(name, count=1):
    launches[f"{name} @ {source_line()}"] += count


def refuse_in_capture(action):
    if Process.capture:
        refuse(f"{action} while a graph is captured")


def run(function, arguments, keywords):
    """Run an operator or a kernel on the GPU, and add it to any graph that is being captured."""
    if Process.capture:
        return Process.capture.record(function, arguments, keywords)
    return function(*arguments, **keywords)


def wait(name):
    refuse_in_capture(f"the host waits for the GPU ({name})")
    if Process.sync_debug_mode == "warn" and name != "synchronize":  # torch does not see a wait for an event
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    for hook in before_wait:
        hook()
    waits[f"{name} @ {source_line()}"] += 1


def refuse(mistake):
    raise DeviceMistake(f"{mistake} at {source_line()}")


class placing:
    """A placing says where new tensors go within a `with` block. It is a class, since a generator is slower."""

    def __init__(self, place, asked=False):
        self.within = place, asked

    def __enter__(self):
        self.before = state.place, state.asked
        state.place, state.asked = self.within

    def __exit__(self, *_):
        state.place, state.asked = self.before


@contextmanager
def unobserved():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
