"""How glibc treats freed tensors. With another C library, these functions do nothing."""

import ctypes
import mmap

from megatron_ext.util.machine import memory_bytes

_libc = ctypes.CDLL(None)
# mallopt's names for its settings
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """For training: otherwise every freed activation is unmapped, and the next is faulted in page by page."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_MMAP_MAX, 0)
        _libc.mallopt(_TRIM_THRESHOLD, -1)  # never
        _use_huge_pages(memory_bytes() // 2)


def _use_huge_pages(size: int) -> None:
    """Extends the heap by addresses that take no memory until they are used, and then take it 2 MB at a time."""
    _libc.malloc.restype = ctypes.c_void_p
    if start := _libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        _libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        _libc.free(ctypes.c_void_p(start))


def release_freed_memory() -> None:
    """For streaming: freed tensors of up to 32 MB stay, and a small object in such a gap makes the next miss it."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
