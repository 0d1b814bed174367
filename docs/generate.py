"""Write the options page and the Python API's stub from the options' definitions. `make docs` runs this file."""

import argparse
import inspect
import re
import subprocess
import sys
from pathlib import Path

import megatron_ext
from megatron_ext.cli.main import COMMANDS, make_parser
from megatron_ext.options.answering import SHARED_WITH_LOSS
from megatron_ext.options.base import Options
from megatron_ext.options.commands.signatures import COMMAND_OPTIONS, keyword
from megatron_ext.options.loss import LossOptions

ROOT = Path(__file__).parents[1]
ORDER = ("train", "plan", "verify", *(name for name in COMMANDS if name not in ("train", "plan", "verify")))
OPENING = """# Options

`make docs` writes this page from the options' definitions. A flag is also a [YAML key](training.md) and a
[Python keyword](api.md), with `_` for `-`. An option that is unknown, or that would have no effect, is refused.
"""
STUB_OPENING = '''"""The public API with every keyword, for editors and type checkers. `make docs` writes this file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from megatron_ext.training.callbacks.base import Callback, Run
from megatron_ext.util.errors import InputError, RunError
'''


def _row(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else str(action.metavar)
    if action.nargs == "+":
        value += "..."
    meaning = (action.help or "").replace("%%", "%")
    if "|" in value:
        meaning += " One of " + ", ".join(f"`{choice}`" for choice in value.split("|")) + "."
        value = "NAME"
    usage = (
        ", ".join(f"`{flag} {value}`".replace(" `", "`") for flag in action.option_strings) or f"`{value}`"
    )
    return f"| {usage} | {meaning} |"


def options_page() -> str:
    """Return the options page. A table that several commands share appears only under the first of them."""
    parts = [OPENING]
    first_seen: dict[str, str] = {}
    for command in ORDER:
        shared: dict[str, list[str]] = {}
        tables = []
        for group in make_parser(command)._actions[-1].choices[command]._action_groups:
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
        summary = COMMANDS[command]
        parts.append(f"## {command}\n\n{summary[0].upper()}{summary[1:]}.\n")
        for other, titles in shared.items():
            parts.append(f"It also takes these groups of [`{other}`](#{other}): {'; '.join(titles)}.\n")
        parts += tables
    return "\n".join(parts)


def _source(annotation: object) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", text)  # names without their modules


def _keyword_classes(model: type[Options], named: set[str], classes: dict[str, str]) -> str:
    """Add a `TypedDict` for an options class and for each of its bases to `classes`, and return the first's name.

    `named` are the options that the command's function takes as ordinary parameters.
    """
    if model is LossOptions:  # the sampler's section has them too, and a TypedDict cannot inherit a key twice
        named = named | set(SHARED_WITH_LOSS)
    parents = [base for base in model.__bases__ if base is not Options]
    bases = [_keyword_classes(base, named, classes) for base in parents] or ["TypedDict"]
    inherited = {name for base in parents for name in base.model_fields}
    lines = [
        f"    {name}: {keyword(name, field).annotation}"
        for name, field in model.model_fields.items()
        if name not in inherited | named
    ]
    name = f"_{model.__name__}"
    classes[name] = "\n".join([f"class {name}({', '.join(bases)}, total=False):", *(lines or ["    ..."])])
    return name


def _stub_parameter(parameter: inspect.Parameter) -> str:
    star = "*" if parameter.kind == parameter.VAR_POSITIONAL else ""
    text = f"{star}{parameter.name}: {_source(parameter.annotation)}"
    return text if parameter.default is parameter.empty else f"{text} = {parameter.default!r}"


def stub() -> str:
    """Return the stub, in which each options class is a `TypedDict` that the functions unpack."""
    imports = []
    classes: dict[str, str] = {}
    functions = []
    for command in ORDER:
        function = getattr(megatron_ext, command)
        signature = inspect.signature(function)
        returned = inspect.formatannotation(signature.return_annotation)
        for module, name in re.findall(r"(megatron_ext[\w.]+)\.(\w+)", returned):
            imports.append(f"from {module} import {name}")
        positional = [item for item in signature.parameters.values() if item.kind != item.KEYWORD_ONLY]
        parameters = list(map(_stub_parameter, positional))
        if len(positional) < len(signature.parameters):
            keywords = _keyword_classes(COMMAND_OPTIONS[command], {item.name for item in positional}, classes)
            parameters.append(f"**options: Unpack[{keywords}]")
        heading = f"def {command}({', '.join(parameters)}) -> {_source(returned)}:"
        functions.append(f'{heading}\n    """{function.__doc__}"""\n')
    names = ["__version__: str", f"__all__ = {megatron_ext.__all__}"]
    text = "\n".join([STUB_OPENING, *imports, *names, *classes.values(), *functions])
    as_stub = ["--quiet", "--stdin-filename", "megatron_ext/__init__.pyi"]
    for action in (["check", "--fix", "--select", "I,F401"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *action, *as_stub]
        text = subprocess.run(ruff, input=text, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    return text


GENERATED = {"docs/options.md": options_page, "megatron_ext/__init__.pyi": stub}

if __name__ == "__main__":
    for name, make in GENERATED.items():
        (ROOT / name).write_text(make())
