"""Stand in for CUDA graphs. A capture records operators and kernels with their memory, and a replay runs them again.

As on a GPU, a capture changes no tensor, a replay runs none of the captured Python, and numbers from the host keep the
values that they had. A replay also overwrites the results of its pool's other graphs. What a GPU would turn into a
failed capture or a silently wrong replay is refused: a wait, a copy from or to the host, an event, and freed memory.
"""

import threading
import weakref
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.pretend_gpu import marks


class _Memory:
    """This is where a tensor was at capture. Like a kernel's pointer, it keeps no storage alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.storage = weakref.ref(storage)
        self.address = storage.data_ptr()
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = self.storage()
        if storage is None or storage.data_ptr() != self.address:
            marks.refuse("a graph is replayed on memory that was freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


def _captured(tensor):
    return _Memory(tensor) if marks.on_gpu(tensor) else tensor.clone()  # a host scalar is passed by value


class CUDAGraph:
    def __init__(self):
        self.reset()

    def reset(self):
        self.nodes = None
        self.owned = {}  # storages made during the capture, by id. The graph's pool keeps them
        self.earlier = {}  # each other storage that the capture touched, with its bytes at the start
        self.constants = []
        self.pool = ()

    def record(self, function, arguments, keywords):
        """Run an operator or a kernel, for the shapes of its results, and add it to the graph."""
        with marks.unobserved():
            inputs = [tensor.untyped_storage() for tensor in marks.tensors_in(arguments, keywords)]
            for storage in inputs:
                if id(storage) not in self.owned and id(storage) not in self.earlier:
                    self.earlier[id(storage)] = storage, storage.clone()
            given = tree_map_only(torch.Tensor, _captured, (arguments, keywords))
        result = function(*arguments, **keywords)
        with marks.unobserved():
            made = {}
            for place, tensor in enumerate(marks.tensors_in(result)):
                storage = tensor.untyped_storage()
                if not any(storage is old for old in inputs):
                    self.owned[id(storage)] = storage
                    made[place] = _Memory(tensor)
        self.nodes.append((function, given, made))
        return result

    def scramble(self):
        for storage in self.owned.values():
            storage.fill_(255)  # NaN in every float type

    def end_capture(self):
        with marks.unobserved():
            for storage, before in self.earlier.values():
                storage.copy_(before)
            self.scramble()
        self.earlier = {}

    def replay(self):
        if self.nodes is None:
            marks.refuse("a graph is replayed that is not captured")
        marks.launch("graph")
        with marks.unobserved(), torch.no_grad():
            for other in self.pool:
                other.scramble()
            for function, given, made in self.nodes:
                arguments, keywords = tree_map_only(_Memory, _Memory.tensor, given)
                result = function(*arguments, **keywords)
                for work in tree_leaves(result):
                    if isinstance(work, torch.ScriptObject):
                        dist.Work.unbox(work).wait()
                results = marks.tensors_in(result)
                for place, memory in made.items():
                    memory.tensor().copy_(results[place])


@contextmanager
def graph(captured, pool=None, stream=None, capture_error_mode="global"):
    if capture_error_mode == "global" and threading.active_count() > 1:
        marks.refuse("the watchdog's thread polls events, which would end a capture in the global mode")
    marks.wait("synchronize")
    captured.nodes = []
    if pool is not None:
        pool.add(captured)
        captured.pool = pool
    marks.Process.capture = captured
    try:
        yield
    except BaseException:
        captured.nodes = None
        raise
    finally:
        marks.Process.capture = None
        captured.end_capture()


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph = CUDAGraph, graph
    torch.cuda.graph_pool_handle = weakref.WeakSet
    torch.cuda.is_current_stream_capturing = lambda: marks.Process.capture is not None
    torch.cuda.get_sync_debug_mode = lambda: marks.Process.sync_debug_mode
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(marks.Process, "sync_debug_mode", mode)
