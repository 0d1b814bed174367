"""Test the pretend GPU itself: each planted mistake must be refused, and each wait and launch counted."""

import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist

from megatron_ext.kernels.cuda.swiglu import SwiGLU
from megatron_ext.parallel.transfers import to_device
from tests import pretend_gpu
from tests.pretend_gpu import marks

pytestmark = [pytest.mark.releases, pytest.mark.usefixtures("pretend")]


class HostInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 1)
    backward = staticmethod(lambda ctx, dy: dy * torch.ones(4))


MISTAKES = {
    "mixed add": lambda x: x + torch.ones(4),
    "writing to the host": lambda x: torch.zeros(()).add_(x.sum()),
    "CPU tensor to NCCL": lambda x: dist.all_reduce(torch.ones(4)),
    "strided tensor to NCCL": lambda x: dist.all_reduce(x.t()),
    "barrier without a GPU": lambda x: dist.barrier(),
    "numpy": lambda x: x[0].numpy(),
    "host tensor in backward": lambda x: HostInBackward.apply(x.clone().requires_grad_()).sum().backward(),
    "module left on the host": lambda x: torch.nn.Linear(4, 4)(x),
    "another rank's GPU": lambda x: torch.ones(4, device="cuda:1"),
    "CPU tensor to Triton": lambda x: SwiGLU.apply(torch.ones(4, 4), False),
}
WAITS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x[0, 0]),
    "mask": lambda x: x[x > 0],
    "tolist": lambda x: x.tolist(),
    "unpinned copy": lambda x: torch.ones(4).to("cuda", non_blocking=True),
    "copy to the host": lambda x: x.cpu(),
    "tensor from a list": lambda x: torch.tensor([1.0], device="cuda"),
    "synchronize": lambda x: torch.cuda.synchronize(),
}
LAUNCHES = {
    "a view": (0, lambda x: x.t()[1:].unsqueeze(0)),
    "a pinned copy": (1, lambda x: to_device(torch.ones(4).numpy(), x.device)),
    "two operators": (2, lambda x: (x @ x).relu_()),
    "Triton": (1, lambda x: SwiGLU.apply(x, False)),
    "a dense foreach": (1, lambda x: torch._foreach_mul_(list(x), 2)),
    "a strided foreach": (4, lambda x: torch._foreach_mul_(list(x.t()), 2)),
}
TABLES = {
    "MISTAKES": MISTAKES,
    "WAITS": WAITS,
    "LAUNCHES": {n: action for n, (_, action) in LAUNCHES.items()},
}


def observe(device, table):
    """Run each action of a table, and return its numbers of waits and launches, or "refused"."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    x, seen = torch.ones(4, 4, device=device), {}
    for name, action in TABLES[table].items():
        marks.waits.clear()
        marks.launches.clear()
        try:
            action(x)
            seen[name] = marks.waits.total(), marks.launches.total()
        except marks.DeviceMistake:
            seen[name] = "refused"
    return seen


def test_mistakes_are_refused():
    assert pretend_gpu.call(observe, "MISTAKES") == dict.fromkeys(MISTAKES, "refused")


def test_waits_are_counted():
    seen = pretend_gpu.call(observe, "WAITS")
    assert {name: waits for name, (waits, _) in seen.items()} == dict.fromkeys(WAITS, 1)


def test_launches_are_counted_and_do_not_wait():
    assert pretend_gpu.call(observe, "LAUNCHES") == {
        name: (0, count) for name, (count, _) in LAUNCHES.items()
    }


def _capture(action):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = action()
    return graph, result


NOT_IN_A_CAPTURE = WAITS | {
    "a pinned copy": LAUNCHES["a pinned copy"][1],
    "an event": lambda x: torch.cuda.Event().record(),
    "another seed": lambda x: torch.cuda.set_rng_state(torch.cuda.get_rng_state()),
}


def captures(device):
    x = torch.ones(4, 4, device=device)
    for action in NOT_IN_A_CAPTURE.values():
        with pytest.raises(marks.DeviceMistake, match="while a graph is captured"):
            _capture(partial(action, x))

    total, held = torch.zeros(4, 2, device=device), {"scale": 2, "x": x}
    graph, doubled = _capture(lambda: total.add_(SwiGLU.apply(held["x"], False)) * held["scale"])
    assert not total.any() and doubled.isnan().all()  # a capture runs nothing
    x.fill_(100)
    held |= {"scale": 3, "x": torch.zeros_like(x)}  # the graph sees neither
    graph.replay()
    graph.replay()
    assert (total == 2e4).all() and (doubled == 4e4).all()
    del x
    gc.collect()  # the errors above held it
    with pytest.raises(marks.DeviceMistake, match="freed"):
        graph.replay()


def test_a_graph_replays_on_the_memory_and_the_numbers_that_it_captured():
    pretend_gpu.call(captures)


def unwritten(device):
    return torch.empty(3, device=device).isnan().all().item()


def test_memory_that_nothing_wrote_shows():
    assert pretend_gpu.call(unwritten)
