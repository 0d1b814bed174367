"""`megatron-ext train`."""

import argparse
from typing import Any

from megatron_ext.cli.arguments import add_options
from megatron_ext.training.options import JobOptions


def add_arguments(parser: argparse.ArgumentParser, options: type[JobOptions] = JobOptions) -> None:
    parser.add_argument(
        "config", nargs="?", metavar="RUN.yaml", help="a file of these options; flags override it"
    )
    add_options(parser, options)


def run(values: dict[str, Any]) -> None:
    from megatron_ext import progress
    from megatron_ext.training.train import train

    progress.say(f"Done: {train(**values)}")
