"""Post-train language and multimodal models under Megatron-style parallelism.

The names in `__all__` are the public API; every submodule is internal.
"""

from importlib import import_module

from megatron_ext.util.errors import InputError, RunError

__version__ = "0.4.0"

__all__ = [
    "Callback",
    "InputError",
    "Run",
    "RunError",
    "assemble",
    "chat",
    "check",
    "convert",
    "demo",
    "evaluate",
    "generate",
    "inspect",
    "plan",
    "preprocess",
    "report",
    "train",
    "verify",
]


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that importing the package imports no torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("Callback", "Run"):
        return getattr(import_module("megatron_ext.training.callbacks.base"), name)
    import_module("megatron_ext.util.installation").check_built()
    function = getattr(import_module(f"megatron_ext.commands.{name}"), name)
    function.__signature__ = import_module("megatron_ext.options.commands.signatures").with_keywords(function)
    return function


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
