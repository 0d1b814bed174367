"""Accept flags in the forms that other tools use: `--global_batch_size 16`, `--shuffle false` and `lr=1e-5`."""

import os
import re
from collections import deque
from collections.abc import Sequence

from megatron_ext.cli.arguments import flag_form
from megatron_ext.options.base import flag
from megatron_ext.options.commands.signatures import COMMAND_OPTIONS, READ_YAML
from megatron_ext.options.foreign.rules import plain
from megatron_ext.util.errors import InputError

_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z][\w-]*)=(.*)", re.DOTALL)
_NOT_OPTIONS = ("help", "json", "samples")  # argparse's, and those that choose what is printed
_NOTHING = ("null", "None")
_MAY_BE_NOTHING = ("rope_scaling", "loss_scale")  # ms-swift's scripts switch these off with `None`


def _is_value(word: str) -> bool:
    return not (_FLAG.fullmatch(word) or word in ("-h", "--"))


def _assignment(word: str) -> re.Match[str] | None:
    """Match a command-line word of the form NAME=VALUE, unless the word is the path of an existing file."""
    return None if os.path.exists(word) else _ASSIGNMENT.fullmatch(word)


def _foreign_value(words: deque[str]) -> object:
    """Consume the words after another tool's flag, and return its value. A flag with no words is True."""
    values: list[str] = []
    while words and _is_value(words[0]):
        if values and (words[0].endswith((".yaml", ".yml")) or _assignment(words[0])):
            break
        values.append(words.popleft())
    if len(values) == 1:
        return None if values[0] in _NOTHING else values[0]
    return values or True


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, object]]:
    """Return the arguments that argparse knows, in the form that it expects, and the rest as keywords.

    Only the commands that take a run's options get other tools' keywords, which they read or refuse.
    """
    if not arguments or arguments[0] not in COMMAND_OPTIONS:
        return list(arguments), {}
    model = COMMAND_OPTIONS[arguments[0]]
    takes_foreign = issubclass(model, READ_YAML)
    forms = {name: flag_form(name, field) for name, field in model.model_fields.items()}
    ours = [arguments[0]]
    others: dict[str, object] = {}
    words = deque(arguments[1:])
    while words and words[0] != "--":
        word = words.popleft()
        match = _FLAG.fullmatch(word)
        if not match:
            assignment = _assignment(word)
            if takes_foreign and assignment:
                name, value = assignment.groups()
                others[name.replace("-", "_")] = None if value in _NOTHING else value
            else:
                ours.append(word)
            continue
        name, attached = match.groups()
        name = name.replace("-", "_")
        hyphenated = flag(name) if attached is None else f"{flag(name)}={attached}"
        if name in forms and "metavar" not in forms[name]:  # a switch
            if attached is not None:
                others[name] = attached
            elif words and plain(words[0]) in (True, False) and not os.path.exists(words[0]):
                others[name] = bool(plain(words.popleft()))
            else:
                others.pop(name, None)
                ours.append(hyphenated)
        elif name in _MAY_BE_NOTHING and words and words[0] in _NOTHING:
            words.popleft()
        elif name in forms:
            ours.append(hyphenated)
            while attached is None and words and _is_value(words[0]):
                ours.append(words.popleft())
                if "nargs" not in forms[name]:
                    break
        elif name.removeprefix("no_") in forms:
            others.pop(name.removeprefix("no_"), None)
            ours.append(hyphenated)
        elif name == "model" and "tokenizer" in forms:
            raise InputError(f"{arguments[0]} reads no weights; give the model as --tokenizer")
        elif name in _NOT_OPTIONS or not takes_foreign:
            ours.append(word)
        elif attached is not None:
            others[name] = _foreign_value(deque([attached])) if _is_value(attached) else attached
        else:
            others[name] = _foreign_value(words)
    if not isinstance(others.get("config", ""), str):
        raise InputError("--config takes one YAML file of options")
    return [*ours, *words], others
