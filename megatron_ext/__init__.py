"""Tensor- and pipeline-parallel SFT and DPO on megatron-core.

The names in `__all__` are the public API; every submodule is internal.
"""

from importlib import import_module
from typing import Any

from megatron_ext.util.errors import InputError, RunError

__version__ = "0.1.0"

# Loaded on first use, so that importing the package does not import torch.
_COMMANDS = {
    "preprocess": "megatron_ext.commands.preprocess",
    "inspect": "megatron_ext.commands.inspect",
    "train": "megatron_ext.commands.train",
    "plan": "megatron_ext.commands.plan",
    "demo": "megatron_ext.commands.demo",
    "verify": "megatron_ext.commands.verify",
    "check": "megatron_ext.commands.check",
    "convert": "megatron_ext.commands.convert",
}

__all__ = [
    "InputError",
    "RunError",
    "check",
    "convert",
    "demo",
    "inspect",
    "plan",
    "preprocess",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _COMMANDS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("megatron_ext.util.installation").check_built()
    return getattr(import_module(_COMMANDS[name]), name)
