"""Test `report`, on folders that earlier releases wrote and on ones written here. No rank starts."""

import errno
import json
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from megatron_ext import InputError, report
from megatron_ext.cli.main import main
from megatron_ext.runs.output import Output
from megatron_ext.runs.report.charts import chart
from megatron_ext.runs.run_log import logging_to
from megatron_ext.util import progress
from megatron_ext.util.errors import Interrupted, RunError
from tests.conftest import PINNED
from tests.runs.folders import write_run
from tests.runs.pages import listed_flags, section


@pytest.fixture
def run(tmp_path):
    """Return `write(losses, kept)`, which makes a run's folder whose step N has validation loss `losses[N]`."""

    def write(losses=(), kept=(), record=(), data=(), **options):
        folder = tmp_path / "a run"
        shutil.rmtree(folder, ignore_errors=True)
        rows = [
            {"step": step, "eval_loss": loss, "eval_loss/<b>.jsonl": 1.0, "eval_loss/math": 2.0}
            | ({"loss": 1 / step, "own": step} if step else {})
            for step, loss in enumerate(losses)
        ]
        write_run(folder, rows, {"data": dict(data)} | dict(record), **options)
        for step in kept:
            (checkpoint := Output(folder).checkpoint(step)).mkdir(parents=True)
            (checkpoint / "training.json").write_text(json.dumps({"weights_only": step == 2}))
            (checkpoint / "weights").write_bytes(bytes(step * 100_000))
        return folder

    return write


OVERFIT = (9.0, 5.0, 4.0, 6.0, 7.0)


def test_an_overfit_run_gives_the_command_that_exports_its_best_step(run):
    folder = run(OVERFIT, kept=(2, 4), record={"exported_step": 4})
    page = report(folder).read_text()
    notice, _, command = section(page, "choice").partition(" This exports it: ")
    assert "The last step is not the best one" in notice and "lowest at step 2, with 4.0000" in notice
    assert shlex.split(command)[:3] == ["megatron-ext", "convert", str(Output(folder).checkpoint(2))]
    assert section(page, "checkpoints").endswith(
        "2 best 0.2 MB 4.0000 weights only 4 0.4 MB 7.0000 weights and optimizer"
    )
    charts = section(page, "charts")
    assert "Loss by validation file <b>.jsonl math" in charts and "<h2>own</h2>" in page
    assert "<b>" not in page and section(page, "baseline") is None


@pytest.mark.parametrize(
    ("losses", "kept", "exported", "said", "exports"),
    [
        (OVERFIT, (3, 4), 4, "Step 2 has no checkpoint", "iter_0000003"),
        (OVERFIT, (4,), 4, "Step 2 has no checkpoint", None),
        (OVERFIT, (2, 4), 2, "The best step is the one that was exported", None),
        (OVERFIT, (2,), None, "At step 4 it was 7.0000", "iter_0000002"),
        ((9.0, 5.0, 4.0, None), (2,), None, "At step 3 it was not finite", "iter_0000002"),
    ],
)
def test_the_notice_says_what_can_still_be_done(run, losses, kept, exported, said, exports):
    notice = section(report(run(losses, kept, {"exported_step": exported})).read_text(), "choice")
    assert said in notice
    assert re.findall(r"iter_\d+", notice) == ([exports] if exports else [])


def test_the_heading_names_the_run_and_what_it_started_from(run):
    page = report(run(OVERFIT, task="reward", adapter="sft/adapter")).read_text()
    assert "<h1>a run: Reward training of m with sft/adapter</h1>" in page


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [
        (0.0, 1.5e-4, ["0", "5e-5", "1e-4", "1.5e-4"]),
        (0.69310, 0.69316, ["0.6931", "0.69312", "0.69314", "0.69316"]),
        (-0.0125, -0.0105, ["-0.0125", "-0.012", "-0.0115", "-0.011", "-0.0105"]),
        (0.0, 3e30, ["0", "1e30", "2e30", "3e30"]),
        (0.0, 0.0, ["0", "0.5", "1"]),
        (1.0, 1.0, ["0.9", "0.95", "1"]),
    ],
)
def test_an_axis_has_one_notation_and_room_for_its_labels(low, high, labels):
    drawn = chart({"": np.array([[1, low], [2, high]])})
    assert [label for _, label in drawn.y_ticks] == labels
    assert drawn.edges[0] > 7.6 * max(map(len, labels))


def test_a_colour_has_one_meaning():
    curve = np.array([[1, 0.0], [2, 1.0]])
    labels = ["training", "validation", "chosen", "rejected"]
    meanings = {chart({label: curve}).lines[label].style for label in labels}
    files = {line.style for line in chart({f"file {number}": curve for number in range(9)}).lines.values()}
    assert len(meanings) == 4 and len(files) == 9
    assert not meanings & {style.split()[0] for style in files}


def test_the_task_metrics_and_the_best_step_by_one_of_them(tmp_path):
    rows = [
        {"step": step, "eval_loss": 4.0 - step, "eval_exact": exact, "eval_reward": 2 * exact}
        | {"eval_reward_json": 1.0, "eval_reward_json/a.jsonl": 1.0, "eval_reward_own": 2 * exact - 1}
        | {"eval_generated_length": 30.0, "eval_cut_short": 0.25}
        for step, exact in enumerate([0.0, 0.5, 0.75, 0.25])
    ]
    options = {"eval_split": 0.5, "best_by": "reward_own"}
    page = report(write_run(tmp_path / "run", rows, **options)).read_text()
    notice = "Validation reward_own was highest at step 2, with 0.5000. At step 3 it was -0.5000."
    assert notice in section(page, "choice")
    for headline in ("exact</dt><dd>0.000 → 0.250", "reward</dt><dd>0.000 → 0.500", "own</dt><dd>2 (0.500)"):
        assert headline in page
    assert re.findall(r'aria-label="(.*) by step"', page) == [
        "Loss",
        "Reward of generated answers",
        "Each reward",
        "Share of exact answers",
        "Tokens in a generated answer",
        "Share of generated answers cut short",
    ]
    assert "Each reward json own" in section(page, "charts")


def test_answers_of_both_formats(run):
    folder = run()
    old = {"samples": [{"prompt": "Hi?", "before": "<b>no", "after": "yes"}]}
    (folder / "samples.json").write_text(json.dumps(old))
    page = report(folder).read_text()
    assert section(page, "samples") == "Sample answers Prompt Hi? Before <b>no After yes"
    assert section(page, "judged") is None

    answers = [
        {"place": f"a.jsonl:{row}", "prompt": f"Q{row}", "solution": "S", "answer": "A", "reward": reward}
        for row, reward in enumerate([None, *[1.0] * 58, -2.0], 1)
    ]
    new = {"format": 2, "validation": {"step": 3, "answers": answers}}
    (folder / "samples.json").write_text(json.dumps(new))
    page = report(folder).read_text()
    assert "50 of the 60 prompts in samples.json. Prompt a.jsonl:60 Q60 Solution S Answer · reward -2 A" in (
        section(page, "judged")
    )
    assert section(page, "samples") is None


def test_a_run_that_only_got_worse_says_so(run):
    page = report(run((1.0, 3.0, 2.0))).read_text()
    assert section(page, "choice") is None
    assert "1.0000 before step 1, and 2.0000 at best" in section(page, "baseline")


def test_states_and_warnings(run):
    folder = run(OVERFIT)

    def state():
        page = report(folder).read_text()
        assert ('http-equiv="refresh"' in page) == ("● Running" in page)
        return section(page, "state").split()[1], section(page, "error")

    assert state() == ("Stopped", None)
    for error, name in (
        (RunError("stopped by a signal is only its text\nand a stack"), "Failed"),
        (Interrupted("in any words"), "Stopped"),
    ):
        with Output(folder).locked(1), pytest.raises(RunError), logging_to(folder):
            progress.warn("3 rows are <b>truncated")
            assert state() == ("Running", None)
            raise error
        (folder / "train.log").unlink()  # the report does not need it
        assert state() == (name, "How the run ended " + " ".join(str(error).split()))
    assert section(report(folder).read_text(), "warnings") == "Warnings 3 rows are <b>truncated (2 times)"
    with logging_to(folder):  # a later attempt, which ends without a word
        pass
    assert state() == ("Stopped", None)


@pytest.mark.parametrize(
    ("ending", "name"),
    [
        ("error: rank 1 died\n    its stack", "Failed"),
        ("error: stopped by a signal", "Stopped"),
        ("", "Stopped"),
    ],
)
def test_an_older_record_is_completed_from_the_log(run, ending, name):
    folder = run(OVERFIT, record={"format": 4, "layout": "TP1 x PP1 x DP2, EP2"})
    attempt = ["Starting megatron-ext 0.1.0 on host", "warning: few rows"]
    entries = [*attempt, "error: of an earlier attempt", *attempt, ending]
    (folder / "train.log").write_text("".join(f"2026-01-01 00:00:00+00:00 {entry}\n" for entry in entries))
    page = report(folder).read_text()
    assert f"● {name}" in page and ("rank 1 died\nits stack" in page) == (name == "Failed")
    assert section(page, "warnings") == "Warnings few rows (2 times)" and "earlier attempt" not in page
    assert "--distributed-optimizer" in listed_flags(page)


def test_warnings_wait_for_room_on_a_full_disk(run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = run()
    with logging_to(folder):
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", full)
            progress.warn("while full")
        progress.say("with room")
    assert json.loads((folder / "run.json").read_text())["warnings"] == {"while full": 1}


def test_reports_never_refuse_a_starting_run(run):
    folder = run()
    done = threading.Event()
    pages = []

    def keep_reporting():
        while not done.is_set():
            pages.append(report(folder))

    (thread := threading.Thread(target=keep_reporting)).start()
    try:
        while len(pages) < 20 and thread.is_alive():
            with Output(folder).locked(1):
                pass
    finally:
        done.set()
        thread.join()
    assert len(pages) >= 20


def test_only_the_options_that_apply_are_listed(run):
    def listed(**options):
        return listed_flags(report(run(**options)).read_text())

    plain = listed()
    assert {"--task", "--loss-average", "--save-every", "--adam-beta2"} <= plain
    assert not plain & {
        "--loss",
        "--simpo-margin",
        "--merge-lora",
        "--video-fps",
        "--virtual-stages",
        "--fp8",
    }
    assert listed(task="dpo", beta=0.1) ^ plain == {"--loss", "--beta", "--loss-average"}
    assert listed(task="dpo", beta=2, loss="simpo") - plain == {"--loss", "--beta", "--simpo-margin"}
    assert listed(lora_rank=4) - plain == {"--lora-rank", "--lora-init", "--merge-lora"}
    assert listed(data={"media_items": 3}) - plain == {"--video-fps"}
    assert listed(recompute=True, shuffle=False) - plain == {"--recompute"}


@pytest.mark.parametrize("name", ["run_v1/output", "media_run_v1/output", "curves/lora", "curves/blend"])
def test_runs_of_earlier_releases(name, tmp_path):
    folder = shutil.copytree(PINNED / name, tmp_path / "run")
    record = json.loads((folder / "run.json").read_text())
    page = report(folder).read_text()
    assert (
        ("--loss" in listed_flags(page)) == ("Reward margin" in page) == (record["options"]["task"] == "dpo")
    )
    assert ("--video-fps" in listed_flags(page)) == ("media" in name)
    assert "weights and optimizer" in section(page, "checkpoints")
    assert "● Stopped" in page  # their models were not kept
    (folder / "model").mkdir()
    is_complete = len((folder / "metrics.jsonl").read_text().splitlines()) == record["steps"]
    assert ("● Finished" in report(folder).read_text()) == is_complete


def test_damage_and_wrong_folders(run, tmp_path, capsys):
    folder = run(OVERFIT, kept=(2, 4))
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": NaN}\n[]\n{"step": 6, "lo')
    (Output(folder).checkpoint(2) / "training.json").write_text("{")
    (folder / "samples.json").write_text('{"samples": 3}')
    (folder / "train.log").write_bytes(b"\xff\x00")
    page = report(folder).read_text()
    assert "5 of 4" in page and "iter_0000002" not in page

    assert main(["report", str(Output(folder).checkpoint(4))]) == 2
    assert f"has no run.json; give {folder}" in capsys.readouterr().err
    with pytest.raises(InputError, match="give the --output folder of a run"):
        report(tmp_path / "nothing")
    with Output(tmp_path / "new").locked(1), pytest.raises(InputError, match="still preparing"):
        report(tmp_path / "new")
    for record, message in (({"format": 99}, "upgrade megatron-ext"), ({"options": []}, "is damaged")):
        with pytest.raises(InputError, match=message):
            report(run(record=record))


def test_the_command_needs_no_torch(run):
    script = "import sys; from megatron_ext.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    folder = run(OVERFIT)
    done = subprocess.run([sys.executable, "-c", script, "report", folder], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{folder / 'report.html'}\n"), done.stderr
