"""Tensor- and pipeline-parallel SFT and DPO on megatron-core.

The names in `__all__` are the public API; every submodule is internal.
"""

from importlib import import_module

from megatron_ext.util.errors import InputError, RunError

__version__ = "0.1.0"

# Each command's options, as MODULE.CLASS. All is loaded on first use, so importing the package imports no torch.
_COMMANDS = {
    "preprocess": "data.PreprocessOptions",
    "inspect": "data.InspectOptions",
    "train": "job.JobOptions",
    "plan": "plan.PlanOptions",
    "demo": "demo.DemoOptions",
    "verify": "verify.VerifyOptions",
    "check": "verify.CheckOptions",
    "convert": "convert.ConvertOptions",
}

__all__ = [
    "Callback",
    "InputError",
    "Run",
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


def __getattr__(name: str) -> object:
    if name in ("Callback", "Run"):
        return getattr(import_module("megatron_ext.training.callbacks.base"), name)
    if name not in _COMMANDS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("megatron_ext.util.installation").check_built()
    function = getattr(import_module(f"megatron_ext.commands.{name}"), name)
    module, _, class_name = _COMMANDS[name].partition(".")
    options = getattr(import_module(f"megatron_ext.options.{module}"), class_name)
    function.__signature__ = import_module("megatron_ext.options.signatures").with_keywords(function, options)
    return function


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
