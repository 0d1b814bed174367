"""Makes the Python processes that become ranks import what the launcher imports.

`multiprocessing` starts them with `python -c`, which looks in the working folder first. A checkout there, or a
file called `random.py`, would replace the installed code.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import process
from pathlib import Path
from types import ModuleType

from megatron_ext.util.errors import InputError

PACKAGE = Path(__file__).resolve().parents[2]


@contextmanager
def launchers_imports() -> Iterator[None]:
    """For starting processes. They also skip the caller's script, so that it needs no `__main__` guard."""
    working_folder: str = process.ORIGINAL_DIR or os.getcwd()  # type: ignore[attr-defined]
    folders = [str(entry) or working_folder for entry in sys.path]
    settings = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(folders)}
    before = {name: os.environ[name] for name in settings if name in os.environ}
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    os.environ.update(settings)
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def check_same_package(launchers: Path) -> None:
    """They differ only if the calling program changed `sys.path` after it imported the package."""
    if launchers != PACKAGE:
        raise InputError(
            f"ranks would run the megatron_ext in {PACKAGE}, but the launcher runs the one in {launchers}; "
            "leave sys.path as it was when megatron_ext was imported"
        )
