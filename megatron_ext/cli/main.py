"""Run the `megatron-ext` command, and turn its errors into exit statuses."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from megatron_ext import __version__
from megatron_ext.cli import actions
from megatron_ext.cli.arguments import add_arguments
from megatron_ext.cli.flag_forms import split_arguments
from megatron_ext.util.errors import InputError, RunError
from megatron_ext.util.installation import check_built
from megatron_ext.util.terminal import print_error
from megatron_ext.util.text import printable, quote

COMMANDS = {
    "preprocess": "turn data files into token shards",
    "inspect": "show what a data file or shards will train on",
    "train": "train a model: SFT, DPO, KTO, a reward model, distillation or pretraining",
    "evaluate": "score a model, adapter or checkpoint on data, without training",
    "generate": "answer prompts with a model, adapter or checkpoint; make SFT rows or DPO pairs",
    "chat": "talk to a model, adapter or checkpoint in the terminal",
    "report": "write the page of a live or finished run, or compare several runs",
    "convert": "export a checkpoint, merge an adapter, or change a model's format",
    "assemble": "make a LLaVA-style model from a text decoder and a vision tower",
    "verify": "check a model, data and layout against plain Transformers",
    "check": "check this machine's kernels and parallel layouts, offline",
    "plan": "list the layouts that fit a cluster, and recommend one",
    "demo": "fine-tune a small model with SFT and then DPO",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it quotes arguments, such as the names that a glob found


def make_parser(chosen: str | None) -> argparse.ArgumentParser:
    """Build the parser of the command line. Only the `chosen` command gets its flags, which keeps start-up fast."""
    parser = _Parser(prog="megatron-ext", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            add_arguments(command, name)
    return parser


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the keywords for a command's function, with the command's name under `command`."""
    command = arguments[0] if arguments else None
    ours, others = split_arguments(arguments)
    values = vars(make_parser(command).parse_args(ours))
    for name in others:
        if isinstance(values.get(name), str | list):
            raise InputError(f"{quote(name)} is given twice; keep one")
    return values | others


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        check_built()
        values = parse(arguments)
        getattr(actions, values.pop("command"))(values)
    except (InputError, RunError) as error:
        print_error(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # `inspect --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print_error("interrupted")
        return 130
    return 0
