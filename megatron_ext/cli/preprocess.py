"""`megatron-ext preprocess`."""

import argparse
from typing import Any

from megatron_ext.cli.arguments import add_options
from megatron_ext.options.data import PreprocessOptions
from megatron_ext.util.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE... --task TASK --tokenizer MODEL --output PREFIX [options]"
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help=PreprocessOptions.model_fields["files"].description
    )
    add_options(parser, PreprocessOptions, skip=["files"])


def run(values: dict[str, Any]) -> None:
    from megatron_ext.commands.preprocess import preprocess

    counts = preprocess(**values)
    summary = (
        "Wrote {samples:,} samples to {output}: {tokens:,} tokens, {trained_tokens:,} of them trained; "
        "{cut:,} cut, {dropped:,} dropped, {skipped:,} skipped.".format(output=values["output"], **counts)
    )
    print(printable(summary))
