"""Whatever a release offered stays. `released.txt` lists it, and only ever gains lines."""

import inspect
from pathlib import Path

import megatron_ext
from megatron_ext.cli.main import _COMMANDS, _parser
from megatron_ext.objectives.user_loss import KEYWORDS

ROOT = Path(__file__).parents[1]


def functions():
    for name in megatron_ext.__all__:
        yield name
        if inspect.isfunction(function := getattr(megatron_ext, name)):
            for place, parameter in enumerate(inspect.signature(function).parameters.values()):
                if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
                    yield f"{name}() argument {place}: {parameter.name}"


def flags():
    """A flag is also a keyword and a YAML key."""
    for command in _COMMANDS:
        for action in _parser(command)._actions[-1].choices[command]._actions:
            for flag in action.option_strings:
                yield f"{command} {flag}"
                if "|" in (action.metavar or ""):
                    yield from (f"{command} {flag} {choice}" for choice in action.metavar.split("|"))


def scripts():
    paths = [*ROOT.glob("examples/*/*.sh"), *ROOT.glob("examples/*.sbatch"), *ROOT.glob("toolkits/*/**/*.sh")]
    return (str(path.relative_to(ROOT)) for path in paths)


def callback_interface():
    for owner in (megatron_ext.Callback, megatron_ext.Run):
        names = {*vars(owner), *getattr(owner, "__annotations__", ())} - {
            "dispatch",
            "stopping",
            "interrupted",
        }
        yield from (f"{owner.__name__}.{name}" for name in names if not name.startswith("_"))
    yield from (f"loss keyword {name}" for name in KEYWORDS)


def test_the_interface_only_grows():
    offered = {*functions(), *flags(), *scripts(), *callback_interface()}
    released = set((ROOT / "tests" / "released.txt").read_text().splitlines())
    assert not released - offered, "users rely on these; keep them working"
    assert not offered - released, "add these to tests/released.txt"
