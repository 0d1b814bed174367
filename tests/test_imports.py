"""Imports point down the table in docs/architecture.md, and no module imports itself in a circle."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "megatron_ext").rglob("*.py")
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


def test_packages_import_only_those_below_them():
    rows = re.findall(r"^\| (`\w+/`.*?) \|", (ROOT / "docs" / "architecture.md").read_text(), re.M)
    levels = {package: level for level, row in enumerate(rows) for package in re.findall(r"`(\w+)/`", row)}
    assert {path.parent.name for path in ROOT.glob("megatron_ext/*/__init__.py")} <= levels.keys()
    levels["__main__"] = -1

    def level(module):
        return levels.get(f"{module}.".split(".")[1], len(rows))

    assert [(a, b) for a, used in GRAPH.items() for b in used if level(b) < level(a)] == []


def test_no_circles():
    assert set(TopologicalSorter(GRAPH).static_order()) == MODULES.keys()
