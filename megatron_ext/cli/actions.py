"""Run each subcommand: call the public function of the same name with the parsed flags, and print the result."""

import json
import signal
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import megatron_ext
from megatron_ext.options.data import InspectOptions
from megatron_ext.util.errors import InputError, RunError
from megatron_ext.util.text import json_line, printable

_WROTE = (
    "Wrote {written} to {output}: {tokens:,} tokens, {trained_tokens:,} of them trained; "
    "{cut:,} cut, {dropped:,} dropped, {skipped:,} skipped."
)


def preprocess(values: dict[str, Any]) -> None:
    from megatron_ext.data.report import count_of

    counts = megatron_ext.preprocess(**values)
    written = count_of(counts["samples"], "sample")
    print(printable(_WROTE.format(written=written, output=values["output"], **counts)))


def inspect(values: dict[str, Any]) -> None:
    from rich.console import Console

    from megatron_ext.cli.display import describe
    from megatron_ext.commands.inspect import Inspection

    as_json = values.pop("json")
    count = values.pop("samples")
    if count < 0:
        raise InputError(f"--samples {count}: it must be 0 or more")
    if as_json:
        escaped = (sys.stdout.encoding or "").lower() != "utf-8"
        for record in megatron_ext.inspect(**values):
            print(json_line(record, only_ascii=escaped))
        sys.stdout.flush()
        return
    console = Console(highlight=False, soft_wrap=True)
    for text in describe(Inspection(InspectOptions.parse(values)), count):
        console.print(text)


def train(values: dict[str, Any]) -> None:
    from megatron_ext.util import progress

    progress.say(f"Done: {megatron_ext.train(**values)}")


def metrics_table(metrics: dict[str, float]) -> str:
    """Format metrics named `[eval_]METRIC[/ENTRY]` as a block for all the data and a block for each entry."""
    blocks = defaultdict[str, list[str]](list)
    width = max([18, *(len(key.partition("/")[0].removeprefix("eval_")) + 1 for key in metrics)])
    for key, value in metrics.items():
        name, _, entry = key.partition("/")
        title = entry or "all data"
        if name.startswith("eval_"):
            title = f"validation: {title}"
        blocks[title].append(printable(f"  {name.removeprefix('eval_'):<{width}}{value:>12.4f}"))
    return "\n".join(line for title, lines in blocks.items() for line in (printable(title), *lines))


def evaluate(values: dict[str, Any]) -> None:
    from megatron_ext.parallel.launch.rendezvous import is_first_process

    as_json = values.pop("json")
    metrics = megatron_ext.evaluate(**values)
    if is_first_process():
        print(json.dumps(metrics, indent=1) if as_json else metrics_table(metrics))


def generate(values: dict[str, Any]) -> None:
    from megatron_ext.generation.answering.keeping import describe

    as_json = values.pop("json")
    summary = megatron_ext.generate(**values)
    if summary:  # under torchrun, only rank 0 has one
        print(json.dumps(summary, indent=1) if as_json else printable("\n".join(describe(summary))))


def chat(values: dict[str, Any]) -> None:
    megatron_ext.chat(**values)


def report(values: dict[str, Any]) -> None:
    from megatron_ext.commands.report import written_report

    print(written_report(values))


def _write_folder(command: Callable[..., object], values: dict[str, Any]) -> None:
    """Run a command that writes a folder. SIGTERM acts as Ctrl-C, so that the temporary folder is removed."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(printable(str(command(**values))))
    finally:
        signal.signal(signal.SIGTERM, previous)


def convert(values: dict[str, Any]) -> None:
    _write_folder(megatron_ext.convert, values)


def assemble(values: dict[str, Any]) -> None:
    _write_folder(megatron_ext.assemble, values)


def verify(values: dict[str, Any]) -> None:
    verdict = megatron_ext.verify(**values)
    if verdict is None:  # under torchrun, only rank 0 has one
        return
    print(verdict)
    if not verdict.passed:
        raise RunError("this layout does not give Transformers' result; do not train with it")


def check(values: dict[str, Any]) -> None:
    as_json = values.pop("json")
    checkup = megatron_ext.check(**values)
    print(json.dumps(checkup.as_json(), indent=1) if as_json else checkup)
    if not checkup.passed:
        raise RunError("this machine does not compute what it should; report that with the output above")


def plan(values: dict[str, Any]) -> None:
    as_json = values.pop("json")
    result = megatron_ext.plan(**values)
    print(json.dumps(result.as_json(), indent=1) if as_json else printable(str(result)))
    if result.command is None:
        raise InputError(f"no layout fits; {result.obstacle}")


def demo(values: dict[str, Any]) -> None:
    megatron_ext.demo(**values)
