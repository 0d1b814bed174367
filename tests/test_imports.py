"""Imports point down the table in docs/architecture.md, there are no circles, and the seams do not leak."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "megatron_ext"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in MODULES else node.module


GRAPH = {module: set(imported(path)) & MODULES.keys() - {module} for module, path in MODULES.items()}


def test_folders_import_only_those_below_them():
    rows = re.findall(r"^\| (`[\w/]+/`.*?) \|", (ROOT / "docs" / "architecture.md").read_text(), re.M)
    levels = {folder: level for level, row in enumerate(rows) for folder in re.findall(r"`([\w/]+)/`", row)}
    folders = {str(path.parent.relative_to(PACKAGE)) for path in MODULES.values()}
    assert levels.keys() <= folders
    assert {folder.partition("/")[0] for folder in folders} - {"."} <= levels.keys()

    def folder_of(module):
        """The innermost that the table has."""
        parents = map(str, MODULES[module].relative_to(PACKAGE).parents)
        return next((folder for folder in parents if folder in levels), None)

    def points_up(user, used):
        above, below = folder_of(user), folder_of(used)
        if above is None or below is None or above.startswith(f"{below}/"):
            return False
        return levels[below] < levels[above]

    assert [(user, used) for user in GRAPH for used in GRAPH[user] if points_up(user, used)] == []


NAMES = {
    "a task": (r"sft|dpo|pretrain|kto|distill|reward", ["objectives/"]),
    "a family": (r".*(qwen|omni|llava|llama$|dinov2|whisper|^clip).*", ["families/"]),
    "the device": (
        r"cuda|cpu",
        ["parallel/hardware.py", "parallel/transfers.py", "parallel/mcore/on_cpu.py", "kernels/"],
    ),
}
DEVICE_TEST = r".*\.is_cuda|torch\.cuda\.(is_available|device_count)|isinstance\(.*C(pu|uda)\)"


def operands(path):
    """The texts that a file's conditions compare something with, and the device's own tests."""
    for node in ast.walk(ast.parse(path.read_text())):
        is_prefix_test = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in (
            "startswith",
            "endswith",
        )
        if isinstance(node, ast.Compare | ast.MatchValue) or is_prefix_test:
            yield from (
                n.value for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, str)
            )
        if isinstance(node, ast.Attribute | ast.Call) and re.fullmatch(DEVICE_TEST, ast.unparse(node)):
            yield "cuda"


@pytest.mark.parametrize("what", NAMES)
def test_only_its_own_folder_branches_on(what):
    pattern, homes = NAMES[what]
    files = {str(path.relative_to(PACKAGE)): path for path in MODULES.values()}
    outside = (name for name in files if not name.startswith(tuple(homes)))
    assert [
        (name, text) for name in outside for text in operands(files[name]) if re.fullmatch(pattern, text)
    ] == []


def test_no_circles():
    assert set(TopologicalSorter(GRAPH).static_order()) == MODULES.keys()
