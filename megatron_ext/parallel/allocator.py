"""How glibc treats freed tensors. With another C library, both functions do nothing."""

import ctypes

_libc = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # mallopt's names for its settings


def keep_freed_memory() -> None:
    """For training: otherwise every freed activation is unmapped, and the next is faulted in page by page."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_MMAP_MAX, 0)
        _libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """For streaming: freed tensors of up to 32 MB stay, and a small object in such a gap makes the next miss it."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
