"""Fingerprints of values and of files' contents."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from megatron_ext import progress
from megatron_ext.errors import InputError
from megatron_ext.files import atomic, cache_folder

_BLOCK = 1 << 20
_WORTH_REMEMBERING = 1 << 26  # bytes


def digest(values: object) -> str:
    """Of JSON values. Checkpoints store these, so the result must never change."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def _file_digest(path: Path, advance: Callable[[int], None]) -> str:
    stat = path.stat()
    identity = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    memo = cache_folder() / "digests" / digest(identity)
    with suppress(OSError):
        return memo.read_text()
    content = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(partial(file.read, _BLOCK), b""):
            content.update(block)
            advance(1)
    if stat.st_size > _WORTH_REMEMBERING:
        with suppress(OSError), atomic(memo) as draft:
            draft.write_text(content.hexdigest())
    return content.hexdigest()


def files_digest(paths: Sequence[Path]) -> str:
    """Of contents alone, so files may move. A large file is read once, until it changes."""
    try:
        blocks = sum(-(-path.stat().st_size // _BLOCK) for path in paths)
        with progress.track("Fingerprinting (MB)", blocks) as advance, ThreadPoolExecutor(8) as pool:
            return digest(list(pool.map(partial(_file_digest, advance=advance), paths)))
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
