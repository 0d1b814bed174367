"""Stand in for `torch.cuda`, and give gloo for NCCL."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.attention.varlen

from megatron_ext.parallel import mcore
from tests.pretend_gpu import marks


class Stream:
    def __init__(self, *_, **__): ...

    def record_event(self):
        event = Event()
        event.record()
        return event

    def synchronize(self):
        marks.wait("synchronize")

    def __getattr__(self, name):
        return lambda *_, **__: None


class Event(Stream):
    stuck = False  # set this, and the GPU never gets past the work that has been queued so far

    def record(self, *_):
        marks.refuse_in_capture("an event is recorded for the host")
        self.done = not Event.stuck

    def query(self):
        return self.done


def _register(address, size, _flags):
    marks.pinned_ranges.add(range(address, address + size))
    return 0


def _unregister(address):
    marks.pinned_ranges -= {span for span in marks.pinned_ranges if span.start == address}


def _install_process_groups():
    start, barrier = dist.init_process_group, dist.barrier

    def start_gloo(backend, **settings):
        marks.Process.backend = backend
        start("gloo", **settings)
        if backend == "nccl":  # pickled objects then travel through the GPU
            dist.distributed_c10d._get_object_coll_device = lambda group=None: "cuda"

    def named_barrier(device_ids=None):
        if marks.Process.backend == "nccl" and device_ids != [marks.Process.index]:
            marks.refuse("NCCL's barrier must guess its GPU")
        marks.wait("barrier")
        with marks.unobserved():
            if torch.version.cuda:
                dist.all_reduce(torch.zeros(1))
            else:
                barrier()

    dist.init_process_group, dist.barrier = start_gloo, named_barrier
    wait = dist.Work.wait
    dist.Work.wait = marks.unobserved()(lambda *arguments: wait(*arguments))  # gloo copies its results there


def _install_grouping():
    """Make optimizers group their tensors by the pretend device, and not by the one that C++ reports."""
    group = torch.optim.Optimizer._group_tensors_by_device_and_dtype

    def grouped(lists, *rest):
        return {(found[0][0][0].device, dtype): found for (_, dtype), found in group(lists, *rest).items()}

    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(grouped)


def install(card):
    major, minor = card.capability
    properties = SimpleNamespace(
        name="pretend GPU", major=major, minor=minor, total_memory=card.memory, multi_processor_count=132
    )
    constants = {
        "is_available": True,
        "device_count": card.count,
        "get_device_capability": card.capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "mem_get_info": (card.memory, card.memory),
        "max_memory_allocated": 0,
        "get_rng_state": torch.Generator().get_state(),
        "current_stream": Stream(),
        "default_stream": Stream(),
        "cudart": SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "empty_cache"]),
    }
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.set_rng_state = lambda *_, **__: marks.refuse_in_capture("the generator gets another seed")
    torch.cuda.current_device = lambda: marks.Process.index
    torch.cuda.set_device = lambda device: setattr(marks.Process, "index", device.index)
    torch.cuda.synchronize = lambda *_: marks.wait("synchronize")
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.stream = Stream, Event, nullcontext
    torch.accelerator.current_stream = Stream
    torch.backends.cudnn.version = lambda: 92400  # which takes short sequences too
    torch.nn.attention.varlen._cudnn_decode_disabled = lambda index: False
    random = mcore.tensor_parallel.random
    random._get_cuda_rng_state = torch.cuda.get_rng_state
    random._set_cuda_rng_state = torch.cuda.set_rng_state
    _install_process_groups()
    _install_grouping()
