"""`megatron-ext inspect`."""

import argparse
import json
import re
import sys
from typing import Any

from megatron_ext.cli.arguments import add_options
from megatron_ext.options.data import InspectOptions
from megatron_ext.util.errors import InputError

# JSON allows these raw: controls that a terminal obeys, and separators that would make one record two.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE|PREFIX... [options]"
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help=InspectOptions.model_fields["files"].description
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="Print every sample as a line of JSON.")
    output.add_argument("--samples", type=int, default=3, metavar="N", help="Samples to show. (default: 3)")
    add_options(parser, InspectOptions, skip=["files"])


def run(values: dict[str, Any]) -> None:
    from rich.console import Console

    from megatron_ext.cli.display import describe
    from megatron_ext.commands.inspect import Inspection, inspect

    as_json = values.pop("json")
    count = values.pop("samples")
    if count < 0:
        raise InputError(f"--samples {count}: it must be 0 or more")
    if as_json:
        escaped = (sys.stdout.encoding or "").lower() != "utf-8"
        for record in inspect(**values):
            line = json.dumps(record, ensure_ascii=escaped)
            print(_UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", line))
        sys.stdout.flush()
        return
    console = Console(highlight=False, soft_wrap=True)
    for text in describe(Inspection(InspectOptions.parse(values)), count):
        console.print(text)
