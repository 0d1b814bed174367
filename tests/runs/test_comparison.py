"""Test `report` with several runs, on folders that earlier releases wrote and on ones written here."""

import math
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from megatron_ext import InputError, report
from megatron_ext.cli.main import main
from megatron_ext.runs.output import Output
from megatron_ext.runs.report.charts import chart
from tests.conftest import PINNED
from tests.runs.folders import write_run
from tests.runs.pages import section, table_rows


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def validated(**curves):
    """Return rows in which step N has the Nth value of each validation metric."""
    steps = zip(*curves.values(), strict=True)
    return [
        {"step": step, **({"loss": 1 / step} if step else {})}
        | {f"eval_{name}": value for name, value in zip(curves, values, strict=True)}
        for step, values in enumerate(steps)
    ]


def curve_styles(page):
    """Return by chart the style of each run's curve."""
    plots = re.findall(r'class="by-step" role="img" aria-label="(.*?) by step">(.*?)</svg>', page, re.S)
    curve = r'<g class="(.*?)">\s*<title>(.*?)</title>'
    return {title: {name: style for style, name in re.findall(curve, plot)} for title, plot in plots}


def test_metrics_options_and_the_terminal(tmp_path, capsys):
    rows = validated(loss=[9.0, 5.0, 4.0, 6.0], exact=[0.0, 0.75, 0.5, 0.25], generated_length=[9, 1, 5, 3])
    first = write_run(tmp_path / "a", rows, {"exported_step": 2}, lr=1e-4, eval_data=["v"], keep_best=True)
    rows = validated(loss=[9.0, 3.0, None], exact=[0.0, 0.125, 0.5])
    failure = {"error": "the loss is not finite"}
    second = write_run(tmp_path / "b", rows, failure, lr=1e-3, eval_data=["v"], best_by="exact")

    assert main(["report", "a", "b"]) == 0
    assert [re.split("  +", line) for line in capsys.readouterr().out.splitlines()] == [
        ["run", "task", "state", "steps", "loss", "eval_loss", "eval_exact", "best step"],
        ["a", "SFT", "finished", "3 of 4", "0.3333", "6.0000", "0.2500", "2 (eval_loss 4.0000)"],
        ["b", "SFT", "failed", "2 of 4", "0.5000", "not finite", "0.5000", "2 (eval_exact 0.5000)"],
        [""],
        ["run", "--lr", "--best-by", "--keep-best"],
        ["a", "0.0001", "loss", "yes"],
        ["b", "0.001", "exact", "–"],
        [""],
        [str(tmp_path / "comparison.html")],
    ]
    page = (tmp_path / "comparison.html").read_text()
    metrics = table_rows(page, "metrics")
    assert metrics["eval_loss"] == [
        "6.0000 best 4.0000 at step 2 exported 4.0000 start 9.0000",
        "not finite best 3.0000 at step 1 start 9.0000",
    ]
    assert metrics["eval_exact"] == [
        "0.2500 best 0.7500 at step 1 exported 0.5000 start 0.0000",
        "0.5000 start 0.0000",
    ]
    assert metrics["eval_generated_length"] == ["3.0000 exported 5.0000 start 9.0000", "–"]
    assert list(table_rows(page, "options")) == ["--lr", "--best-by", "--keep-best"]
    assert "the loss is not finite" in section(page, "runs") and section(page, "cautions") is None
    assert 'id="stretch"' not in page and not [*first.glob("*.html"), *second.glob("*.html")]


def test_runs_of_other_tasks_releases_and_states(tmp_path):
    names = ["run_v1/output", "media_run_v1/output", "curves/lora", "curves/blend", "formats/kto"]
    folders = [shutil.copytree(PINNED / name, tmp_path / name) for name in names]
    empty = write_run(tmp_path / "just started" / "output", eval_split=0.5)
    long = write_run(tmp_path / "long", validated(loss=[1.0] * 900), {"steps": 1000}, eval_data=["v"])
    others = [write_run(tmp_path / f"seed{seed}", validated(loss=[1, 2]), seed=seed) for seed in range(4)]
    with Output(long).locked(1):
        page = report(*folders, empty, long, *others).read_text()

    runs = section(page, "runs")
    assert "long ● Running · step 899 of 1,000" in runs and "just started/output ● Stopped · step 0" in runs
    charts = curve_styles(page)
    styles = charts["Loss: training"]
    assert list(styles)[:6] == [*names[:2], "lora", "blend", "kto", "long"]
    assert len(set(styles.values())) == len(styles) == 10
    assert all(own.items() <= styles.items() for own in charts.values()) and len(charts) > 8
    assert "different objectives" in section(page, "cautions") and "different data" in section(
        page, "cautions"
    )
    assert 'id="stretch"' in page and "http" not in page.replace("http-equiv", "")


def test_an_option_that_an_older_release_lacked_is_no_difference(tmp_path):
    old = write_run(tmp_path / "old")
    record = (old / "run.json").read_text()
    (old / "run.json").write_text(record.replace('"kernels": "auto", ', ""))
    assert record != (old / "run.json").read_text()
    page = report(old, write_run(tmp_path / "new")).read_text()
    assert section(page, "options") == "Options that differ No option differs."
    page = report(
        old, write_run(tmp_path / "plain", record={"data": {"samples": 7}}, kernels="plain")
    ).read_text()
    assert table_rows(page, "options") == {"--kernels": ["not recorded", "plain"], "samples": ["–", "7"]}


def test_answers_are_matched_by_their_prompts(tmp_path):
    def samples(step, *answers):
        judged = [
            {"place": "v:1", "prompt": prompt, "solution": None, "answer": answer, "reward": reward}
            for prompt, answer, reward in answers
        ]
        sample = {"prompt": "Hi", "before": "?", "after": f"hello{step}"}
        return {"format": 2, "samples": [sample], "validation": {"step": step, "answers": judged}}

    first = samples(3, ("same", "s", 1.0), ("twice", "t1", 0.0), ("twice", "t2", 0.0), ("own", "o", None))
    second = samples(5, ("twice", "t1", 0.0), ("twice", "T2", 1.0), ("same", "s", 1.0))
    old = {"samples": [{"prompt": "Hi", "before": "?", "after": "hey"}]}
    runs = [
        write_run(tmp_path / name, samples=own) for name, own in zip("abc", (first, second, old), strict=True)
    ]
    page = report(runs).read_text()
    assert section(page, "samples") == "Sample answers Prompt Hi Before training ? a hello3 b hello5 c hey"
    opening, *exchanges = section(page, "judged").split(" Prompt v:1 ")
    assert "kept of step 3 of a, step 5 of b." in opening
    assert exchanges == [
        "twice a · reward 0 t2 b · reward 1 T2",
        "same a · reward 1 s b · reward 1 s",
        "twice a · reward 0 t1 b · reward 0 t1",
        "own a o",
    ]


class Markup(HTMLParser):
    """This parser collects a page's tags and the names of their attributes."""

    def __init__(self, page):
        super().__init__()
        self.names = set()
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.names |= {tag, *dict(attrs)}


def test_text_stays_text(tmp_path, capsys):
    def pages(text):
        judged = {"place": text, "prompt": text, "solution": text, "answer": text, "reward": 1.0}
        samples = {"samples": [dict.fromkeys(("prompt", "before", "after"), text)]}
        samples["validation"] = {"step": 1, "answers": [judged]}
        name = text.replace("/", "")
        rows = validated(**{"loss": [1, 2], f"loss/{text}": [1, 2], f"reward_{name}": [1, 3], text: [1, 2]})
        rows += [{"step": 2, f"eval_reward_{name}": 2}]
        record = {"error": text, "warnings": {text: 1}, "version": text, "layout": text, "data": {text: 1}}
        options = {"model": text, "data": [text], "best_by": f"reward_{name}", "eval_split": 0.5, text: text}
        folder = write_run(tmp_path / name, rows, record, samples, **options)
        assert main(["report", str(folder), str(other)]) == 0
        printed = capsys.readouterr().out
        return (tmp_path / "comparison.html").read_text(), report(folder).read_text(), printed

    other = write_run(tmp_path / "other", validated(loss=[1, 2]))
    hostile = '"></title></dd><img src=x onerror=1>{{7*7}}[red]\x1b[2J\x07\r\x9b\u202e\udcff\nforged\trow'
    *ordinary_pages, ordinary_lines = pages("ordinary")
    *hostile_pages, printed = pages(hostile)
    for page, ordinary in zip(hostile_pages, ordinary_pages, strict=True):
        assert Markup(page).names == Markup(ordinary).names
        assert section(page, "judged").count(r"<img src=x onerror=1>{{7*7}}[red]\x1b[2J\x07\r\x9b\u202e") >= 4
    for text in (*hostile_pages, printed):
        assert text.replace("\n", "").replace("\t", "").isprintable()
    assert printed.count("\n") == ordinary_lines.count("\n") and "\t" not in printed
    assert r"[red]\x1b[2J\x07\r\x9b\u202e\udcff\nforged\trow" in printed


def test_a_page_replaces_only_an_earlier_page(tmp_path, monkeypatch):
    first, second = (write_run(tmp_path / name) for name in "ab")
    own = report(run=first).read_text()
    (tmp_path / "link").symlink_to(first)
    for runs, output, message in [
        ((first, second), "a/report.html", "is the report of the run"),
        ((first, second), "b/report.html", "is the report of the run"),
        ((second,), "link/report.html", "is the report of the run"),
        ((first, second), "a/run.json", "is not a page that `report` wrote"),
        ((first, second), "a", "is not a page that `report` wrote"),
        ((first, second), "a/run.json/page.html", "cannot write"),
        ((first, "link"), None, "are the same run"),
        ((first, "nothing"), None, "nothing has no run.json"),
    ]:
        with pytest.raises(InputError, match=message):
            report(*runs, output=output)
    assert [path.name for path in tmp_path.rglob("*.html")] == ["report.html"]

    for runs in ((first, second), (second,)):
        assert report(*runs, output="pages/x.html") == tmp_path / "pages" / "x.html"
    assert "<h1>b: SFT of m</h1>" in (tmp_path / "pages" / "x.html").read_text()
    monkeypatch.chdir(first)
    assert report(".", "../b") == first / "comparison.html"
    assert (first / "report.html").read_text() == own


def test_a_diverged_run_does_not_flatten_the_others():
    steps = np.arange(1.0, 100_001)
    drawn = chart({"good": np.c_[steps, 2 - steps / 1e5], "bad": np.c_[steps[:3], [2, 50, 9e3]]})
    assert [label for _, label in drawn.y_ticks] == ["1", "10", "100", "1k", "10k"]
    heights = [y for y, _ in drawn.y_ticks]
    good = drawn.lines["good"].points
    assert len(good) == 400
    assert good[0][1] == pytest.approx(np.interp(math.log10(2), range(5), heights), abs=0.2)
