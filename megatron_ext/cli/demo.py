"""`megatron-ext demo`."""

import argparse
from typing import Any

from megatron_ext.cli.arguments import add_options
from megatron_ext.options.demo import DemoOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, DemoOptions)


def run(values: dict[str, Any]) -> None:
    from megatron_ext.commands.demo import demo

    demo(**values)
