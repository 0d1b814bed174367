"""Which tensors are the GPU's, and what has been counted."""

import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

GPU, HOST = "cuda", "cpu"
gpu_storages, pinned_storages = weakref.WeakSet(), weakref.WeakSet()
pinned_ranges = set()  # of addresses
launches, waits = Counter(), Counter()  # by "operator @ line of source"
compiled = set()  # the forms of Triton kernels that were launched; a GPU would compile each apart
before_wait = []  # functions


class DeviceMistake(RuntimeError):
    """A real GPU would refuse this, or give a wrong result."""


class _State(threading.local):
    place = None  # where the running Python call puts new tensors; None inside autograd's own formulas
    asked = False  # whether that call named a device


state = _State()


class Process:
    index = 0  # of its current GPU
    backend = None  # as it was asked for


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() in gpu_storages


def is_pinned(tensor):
    storage = tensor.untyped_storage()
    return storage in pinned_storages or any(storage.data_ptr() in own for own in pinned_ranges)


def tensors_in(*trees):
    found = []
    for tree in trees:
        if isinstance(tree, torch.Tensor):
            found.append(tree)
        elif isinstance(tree, list | tuple | dict):
            found += tensors_in(*(tree.values() if isinstance(tree, dict) else tree))
    return found


def source_line():
    frame = sys._getframe(1)
    while frame:
        name = frame.f_code.co_filename
        if frame.f_code.co_name == "run_backward":
            return f"autograd {getattr(torch._C._current_autograd_node(), 'name', str)()}"
        for root in ("/megatron_ext/", "/megatron/"):
            if root in name:
                return f"{root[1:]}{name.rpartition(root)[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"


def launch(name, count=1):
    launches[f"{name} @ {source_line()}"] += count


def wait(name):
    for hook in before_wait:
        hook()
    waits[f"{name} @ {source_line()}"] += 1


def refuse(mistake):
    raise DeviceMistake(f"{mistake} at {source_line()}")


@contextmanager
def placing(place, asked=False):
    before = state.place, state.asked
    state.place, state.asked = place, asked
    try:
        yield
    finally:
        state.place, state.asked = before


@contextmanager
def unobserved():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
