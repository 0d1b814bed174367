"""`megatron-ext check`."""

import argparse
import json
from typing import Any

from megatron_ext.cli.arguments import add_options
from megatron_ext.options.verify import CheckOptions
from megatron_ext.util.errors import RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, CheckOptions)
    parser.add_argument("--json", action="store_true", help="Print the report as one JSON object.")


def run(values: dict[str, Any]) -> None:
    from megatron_ext.commands.check import check

    as_json = values.pop("json")
    checkup = check(**values)
    print(json.dumps(checkup.as_json(), indent=1) if as_json else checkup)
    if not checkup.passed:
        raise RunError("this machine does not compute what it should; report that with the output above")
