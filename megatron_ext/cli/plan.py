"""`megatron-ext plan`."""

import argparse
from typing import Any

from megatron_ext.cli import train
from megatron_ext.options.plan import PlanOptions
from megatron_ext.util.errors import InputError
from megatron_ext.util.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser, PlanOptions)


def run(values: dict[str, Any]) -> None:
    from megatron_ext.commands.plan import plan

    result = plan(**values)
    print(printable(str(result)))
    if result.command is None:
        raise InputError(
            "no layout fits; add GPUs, lower --max-length or --micro-batch-tokens, or use --lora-rank"
        )
