"""What this process has to work with."""

import multiprocessing
import os
import resource
import threading
from contextlib import suppress


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def allow_many_open_files(process: int = 0) -> None:
    """Raises the soft limit, often 1,024, to the hard one. Each shard file and each rank's socket counts."""
    with suppress(OSError, ValueError, AttributeError):  # only Linux has prlimit
        _, hard = resource.prlimit(process, resource.RLIMIT_NOFILE)
        resource.prlimit(process, resource.RLIMIT_NOFILE, (hard, hard))


def exit_with_parent() -> None:
    """For a child of `multiprocessing`, which would otherwise outlive a parent that is killed."""

    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
