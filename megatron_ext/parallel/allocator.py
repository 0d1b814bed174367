"""The C allocator's settings for training on a CPU."""

import ctypes
from contextlib import suppress


def keep_freed_memory() -> None:
    """Stops glibc from unmapping every freed activation, which the next one would fault in page by page."""
    trim_threshold, mmap_max = -1, -4
    with suppress(AttributeError, OSError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
