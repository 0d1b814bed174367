"""`megatron-ext verify`."""

import argparse
from typing import Any

from megatron_ext.cli import train
from megatron_ext.options.verify import VerifyOptions
from megatron_ext.util.errors import RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser, VerifyOptions)


def run(values: dict[str, Any]) -> None:
    from megatron_ext.commands.verify import verify

    if verdict := verify(**values):
        print(verdict)
        if not verdict.passed:
            raise RunError("this layout does not give Transformers' result; do not train with it")
