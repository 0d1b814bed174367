"""Keep account of the cache's pages and slots. Every rank of a replica keeps the same account, and tensors apart."""

import heapq

import numpy as np

from megatron_ext.data.media.modalities import Ints
from megatron_ext.models.blocks.base import CacheSize


class _Pool:
    """A pool hands out the numbers from 1 up to its size, lowest first, so that little memory is ever touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.returned: list[int] = []
        self.untouched = 1

    def __len__(self) -> int:
        return len(self.returned) + self.size - self.untouched

    def take(self) -> int:
        if self.returned:
            return heapq.heappop(self.returned)
        assert self.untouched < self.size
        self.untouched += 1
        return self.untouched - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self.returned, number)


class PageTable:
    """A page table gives each running sequence a slot and a list of pages. A shared page is freed by its last user."""

    def __init__(self, size: CacheSize, width: int) -> None:
        self.page_size = size.page_size
        self.free_pages = _Pool(size.pages)
        self.free_slots = _Pool(size.slots)
        self.table = np.zeros((size.slots, width), np.int32)
        self.counts = np.zeros(size.slots, np.int64)  # of each slot's pages
        self.users = np.zeros(size.pages, np.int32)

    def pages_to_start(self, length: int, sequences: int) -> int:
        """Return how many pages `start` takes."""
        full, rest = divmod(length, self.page_size)
        return full + (sequences if rest else 0)

    def start(self, length: int, sequences: int) -> list[int]:
        """Return slots for sequences with the same first tokens. They share full pages, and not a partial one."""
        slots = [self.free_slots.take() for _ in range(sequences)]
        shared = [self.free_pages.take() for _ in range(length // self.page_size)]
        self.table[slots, : len(shared)] = shared
        self.counts[slots] = len(shared)
        self.users[shared] = sequences
        if length % self.page_size:
            for slot in slots:
                self.add_page(slot)
        return slots

    def holds(self, slot: int, length: int) -> bool:
        return length <= self.counts[slot] * self.page_size

    def add_page(self, slot: int) -> None:
        page = self.free_pages.take()
        self.table[slot, self.counts[slot]] = page
        self.counts[slot] += 1
        self.users[page] = 1

    def release(self, slot: int) -> None:
        pages = self.table[slot, : self.counts[slot]]
        self.users[pages] -= 1
        for page in pages[self.users[pages] == 0].tolist():
            self.free_pages.give_back(page)
        self.table[slot] = 0
        self.counts[slot] = 0
        self.free_slots.give_back(slot)

    def places(self, slots: Ints | int, tokens: Ints) -> Ints:
        """Return where each of these slots' tokens lies among all the pages' tokens."""
        pages, offsets = np.divmod(tokens, self.page_size)
        return self.table[slots, pages].astype(np.int64) * self.page_size + offsets
