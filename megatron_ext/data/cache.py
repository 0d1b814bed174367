"""Keeps the shards that `train` builds, keyed by everything that decides their content."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from megatron_ext import __version__, progress
from megatron_ext.data.shards import FORMAT_VERSION, Shards
from megatron_ext.digests import digest, files_digest
from megatron_ext.errors import InputError
from megatron_ext.files import cache_folder


def _sound(prefix: Path) -> Shards:
    shards = Shards(prefix)
    if shards.media:
        shards.media.check_files()
    return shards


def cached_shards(paths: list[Path], settings: object, build: Callable[[Path], object]) -> Shards:
    """Calls `build(prefix)` unless sound shards are there. One process builds, and any others wait."""
    # The names are part of the key because messages about a row quote them.
    key = digest([__version__, FORMAT_VERSION, repr(settings), list(map(str, paths)), files_digest(paths)])
    prefix = cache_folder().absolute() / "shards" / key / "data"
    try:
        return _sound(prefix)
    except InputError:
        pass
    lock = FileLock(prefix.with_name("lock"))
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=1)
            except Timeout:
                progress.tick()
    except OSError as error:
        raise InputError(
            f"cannot write to {cache_folder()} ({error.strerror}); set MEGATRON_EXT_CACHE to another folder"
        ) from None
    try:
        try:
            return _sound(prefix)
        except InputError:
            build(prefix)
            return Shards(prefix)
    finally:
        lock.release()
