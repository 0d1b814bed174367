"""Measures a rank by its tensors. Resident memory would also count libraries and the allocator's spare room."""

import gc
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

import torch

import megatron_ext

Event = tuple[int, int, int]  # time, address and size; the size is negative for a free


def allocations(profile: Any) -> Iterator[Event]:
    events = list(profile.profiler.kineto_results.experimental_event_tree())
    while events:
        event = events.pop()
        events += event.children
        if event.tag == torch._C._profiler._EventType.Allocation:
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size


def peak_of(events: Iterable[Event]) -> int:
    """The profiler misses a free in another thread, such as gloo's. Reuse of the address then shows it."""
    live: list[tuple[int, int]] = []  # sorted (start, stop)
    total = peak = 0
    for _, address, size in sorted(events):
        first = bisect_right(live, address, key=itemgetter(1))
        last = bisect_left(live, (address + abs(size),))
        total += max(size, 0) - sum(stop - start for start, stop in live[first:last])
        live[first:last] = [(address, address + size)] if size > 0 else []
        peak = max(peak, total)
    return peak


def _live_bytes() -> int:
    gc.collect()
    storages = (own.untyped_storage() for own in gc.get_objects() if issubclass(type(own), torch.Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class StepMemory(megatron_ext.Callback):
    """Logs the bytes that rank 0 holds before a step as `held_bytes`, and the most that it adds as `added_bytes`."""

    def on_step_begin(self, run: megatron_ext.Run) -> None:
        if torch.cuda.is_available():
            self.held = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        else:
            self.held = _live_bytes()
            self.profile = torch.profiler.profile(profile_memory=True)
            self.profile.start()

    def on_step_end(self, run: megatron_ext.Run) -> None:
        if torch.cuda.is_available():
            added = torch.cuda.max_memory_allocated() - self.held
        else:
            self.profile.stop()
            added = peak_of(allocations(self.profile))
        run.metrics.update(held_bytes=self.held, added_bytes=added)
