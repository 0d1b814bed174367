"""The two ways a command fails."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad data, model or options (exit status 2). The message gives the value, the rule and a fix."""


class RunError(RuntimeError):
    """A run that started and then failed (exit status 1)."""


@contextmanager
def reporting_failed_write(action: str) -> Iterator[None]:
    """Turns an `OSError` into a `RunError`, around work that leaves no output when it fails."""
    try:
        yield
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        raise RunError(f"could not {action}: {cause}. Nothing was written") from None
