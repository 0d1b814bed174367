"""`megatron-ext convert`."""

import argparse
import signal
from typing import Any

from megatron_ext.cli.arguments import add_options
from megatron_ext.options.convert import ConvertOptions
from megatron_ext.util.text import printable

_POSITIONAL = {"source": "SRC", "destination": "DST"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SRC DST --to hf|mcore [options]"
    for name, metavar in _POSITIONAL.items():
        parser.add_argument(name, metavar=metavar, help=ConvertOptions.model_fields[name].description)
    add_options(parser, ConvertOptions, skip=_POSITIONAL)


def run(values: dict[str, Any]) -> None:
    from megatron_ext.commands.convert import convert

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the draft is removed
    try:
        print(printable(str(convert(**values))))
    finally:
        signal.signal(signal.SIGTERM, previous)
