"""File work that every rank does at once, and that fails on all of them if it fails on one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_ext.errors import InputError, RunError

Result = TypeVar("Result")


def together(action: Callable[[], Result]) -> list[Result]:
    """Returns every rank's result, or raises the same error everywhere: that of the lowest rank that had one."""
    own: Any
    try:
        own = action()
    except (OSError, InputError, RunError) as error:
        own = error
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, own)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def on_rank_zero(action: Callable[[], Result]) -> Result:
    """The others wait, and get its result or its error."""
    results: list[Any] = together(action if dist.get_rank() == 0 else lambda: None)
    return results[0]
