"""Keeps a process that streams tensors from growing."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc only


def release_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MB, and a small object in such a gap makes the next one miss it."""
    if _trim:
        _trim(0)
