"""Writes the reference of options and the Python API's stub from the options' definitions. `make docs` runs it."""

import argparse
import inspect
import re
import subprocess
import sys
from pathlib import Path

import megatron_ext
from megatron_ext.cli.main import _COMMANDS, _parser

ROOT = Path(__file__).parents[1]
ORDER = ("train", "plan", "verify", *(name for name in _COMMANDS if name not in ("train", "plan", "verify")))
OPENING = """# Options

`make docs` writes this page from the options' definitions. A flag is also a [YAML key](training.md) and a
[Python keyword](api.md), with `_` for `-`. An option that is unknown, or that would have no effect, is refused.
"""
STUB_OPENING = '''"""The public API with every keyword, for editors and type checkers. `make docs` writes this file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from megatron_ext.training.callbacks.base import Callback, Run
from megatron_ext.util.errors import InputError, RunError
'''


def _row(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else f"{action.metavar}{'...' * (action.nargs == '+')}"
    meaning = (action.help or "").replace("%%", "%")
    if "|" in value:
        meaning += " One of " + ", ".join(f"`{choice}`" for choice in value.split("|")) + "."
        value = "NAME"
    usage = (
        ", ".join(f"`{flag} {value}`".replace(" `", "`") for flag in action.option_strings) or f"`{value}`"
    )
    return f"| {usage} | {meaning} |"


def options_page() -> str:
    """A table that several commands share stands once."""
    parts = [OPENING]
    first_seen: dict[str, str] = {}
    for command in ORDER:
        shared: dict[str, list[str]] = {}
        tables = []
        for group in _parser(command)._actions[-1].choices[command]._action_groups:
            rows = [_row(action) for action in group._group_actions if action.dest != "help"]
            title, _, remark = (group.title or "").removesuffix(")").partition(" (")
            title = {"positional arguments": "Arguments", "options": "Printing"}.get(title, title)
            if rows and title != "Arguments" and all(row in first_seen for row in rows):
                shared.setdefault(first_seen[rows[0]], []).append(title)
            elif rows:
                remark = f"{remark[0].upper()}{remark[1:]}.\n\n" if remark else ""
                tables.append(
                    f"### {title}\n\n{remark}| Option | Meaning |\n|---|---|\n" + "\n".join(rows) + "\n"
                )
                first_seen = dict.fromkeys(rows, command) | first_seen
        summary = _COMMANDS[command]
        parts.append(f"## {command}\n\n{summary[0].upper()}{summary[1:]}.\n")
        for other, titles in shared.items():
            parts.append(f"It also takes these groups of [`{other}`](#{other}): {'; '.join(titles)}.\n")
        parts += tables
    return "\n".join(parts)


def _source(annotation: object) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", text)  # names without their modules


def stub() -> str:
    imports = []
    functions = []
    for command in ORDER:
        function = getattr(megatron_ext, command)
        signature = inspect.signature(function)
        returned = inspect.formatannotation(signature.return_annotation)
        imports += [
            f"from {module} import {name}"
            for module, name in re.findall(r"(megatron_ext[\w.]+)\.(\w+)", returned)
        ]
        parameters = []
        for own in signature.parameters.values():
            if own.kind == own.KEYWORD_ONLY and "*" not in parameters:
                parameters.append("*")
            default = (
                "" if own.default is own.empty else " = ..." if own.default is ... else f" = {own.default!r}"
            )
            parameters.append(f"{own.name}: {_source(own.annotation)}{default}")
        functions.append(
            f'def {command}({", ".join(parameters)}) -> {_source(returned)}:\n    """{function.__doc__}"""\n'
        )
    text = "\n".join(
        [STUB_OPENING, *imports, "__version__: str", f"__all__ = {megatron_ext.__all__}", *functions]
    )
    for action in (["check", "--fix", "--select", "I,F401"], ["format"]):
        ruff = [
            sys.executable,
            "-m",
            "ruff",
            *action,
            "--quiet",
            "--stdin-filename",
            "megatron_ext/__init__.pyi",
        ]
        text = subprocess.run(ruff, input=text, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    return text


GENERATED = {"docs/options.md": options_page, "megatron_ext/__init__.pyi": stub}

if __name__ == "__main__":
    for name, make in GENERATED.items():
        (ROOT / name).write_text(make())
