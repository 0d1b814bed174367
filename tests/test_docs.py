"""Runs the manual's commands, page by page, in a folder where each hub name is a tiny model.

The launch scripts that the pages show are run in tests/scripts.
"""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from megatron_ext import train
from megatron_ext.cli.main import main
from megatron_ext.families import FAMILIES
from tests.conftest import slow_unless

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = "megatron_ext/demonstration"
TOOL_CALLS = "examples/tool_calls"
FILES = {"chats.jsonl": "sft", "domain.jsonl": "sft", "general/chats.jsonl": "sft", "pairs.jsonl": "dpo"}
FILES |= {"alpaca_en_demo.json": "sft", "dpo_en_demo.json": "dpo"}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text().replace("\\\n", ""), re.M | re.S)


def runnable(page):
    return any(
        re.search(r"^(megatron-ext|import megatron_ext|from megatron_ext)", text, re.M)
        for _, text in blocks(page)
    )


def prepare_tool_calls():
    """Copy a few of the tutorial's rows, and make room for them, since a tiny tokenizer spells their tools out."""
    Path(TOOL_CALLS).mkdir(parents=True)
    for path in (ROOT / TOOL_CALLS).glob("*.jsonl"):
        Path(TOOL_CALLS, path.name).write_text("".join(path.read_text().splitlines(keepends=True)[:4]))
    for config in Path().glob("HuggingFaceTB/*/config.json"):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 1024}))


RUNNABLE = {page.stem: page for page in PAGES if runnable(page)}


@pytest.mark.parametrize("stem", slow_unless(RUNNABLE, "README", "api"))
def test_commands(stem, job, tiny_model, tiny_data, tmp_path, monkeypatch):
    page = RUNNABLE[stem]
    monkeypatch.chdir(tmp_path)
    for name in set(re.findall(r"\b(?:Qwen|HuggingFaceTB)/[\w.-]+\w", page.read_text())):
        family = "qwen3-moe" if re.search(r"-A\d+B", name) else "qwen3.5" if "3.5" in name else "qwen2"
        shutil.copytree(tiny_model(family), name)
    if "megatron-ext assemble" in page.read_text():
        parts = pytest.importorskip("tests.families.parts", reason="needs the `media` extra")
        parts.write_examples(page.read_text())
    for name, task in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(tiny_data(task), name)
    shutil.copytree(ROOT / SAMPLES, SAMPLES)
    if TOOL_CALLS in page.read_text():
        prepare_tool_calls()
    if "run/checkpoints" in page.read_text():
        train(**job(steps=1), output="run")

    for language, text in blocks(page):
        if language == "yaml" or re.match(r"# \w+\.py\n", text):
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
        elif language == "python":
            exec(text, {})
        elif language == "bash":
            for line in re.findall(r"^megatron-ext (.*)", text, re.M):
                assert main(shlex.split(line, comments=True)) == 0, line
                if "--output own-pairs.jsonl" in line:  # a random model makes no right call, and so no pair
                    shutil.copy(f"{TOOL_CALLS}/validation.jsonl", "own-pairs.jsonl")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                anchor
            )


def test_the_manual_lists_every_model_type():
    table = (ROOT / "docs" / "models.md").read_text().partition("## Families")[2].partition("\n#")[0]
    cells = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")][2:]
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(FAMILIES)


def test_the_tutorials_rows_are_those_that_its_script_writes_and_no_request_repeats(tmp_path):
    runpy.run_path(shutil.copy(ROOT / TOOL_CALLS / "make_data.py", tmp_path), run_name="__main__")
    written = {path.name: path.read_text() for path in tmp_path.glob("*.jsonl")}
    assert written == {path.name: path.read_text() for path in (ROOT / TOOL_CALLS).glob("*.jsonl")}
    rows = [json.loads(line) for text in written.values() for line in text.splitlines()]
    assert len({row["messages"][0]["content"] for row in rows}) == len(rows) == 378


def test_generated_files_are_current():
    for name, make in runpy.run_path(str(ROOT / "docs" / "generate.py"))["GENERATED"].items():
        assert (ROOT / name).read_text() == make(), f"run `make docs` to renew {name}"
