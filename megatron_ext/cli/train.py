"""`megatron-ext train`."""

import argparse
from typing import Any

from megatron_ext.cli.arguments import add_options
from megatron_ext.options.job import JobOptions


def add_arguments(parser: argparse.ArgumentParser, options: type[JobOptions] = JobOptions) -> None:
    parser.add_argument(
        "config", nargs="?", metavar="RUN.yaml", help="a file of these options; flags override it"
    )
    add_options(parser, options)


def run(values: dict[str, Any]) -> None:
    from megatron_ext.commands.train import train
    from megatron_ext.util import progress

    progress.say(f"Done: {train(**values)}")
