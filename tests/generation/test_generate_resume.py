"""Test that `generate` loses no answer, however it is stopped, and continues only the same work."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from megatron_ext import InputError, RunError, generate
from megatron_ext.generation.answering.output import AnswersOutput
from megatron_ext.generation.answering.record import Record
from megatron_ext.options.base import flags
from tests import ranks, tiny
from tests.conftest import PINNED, slow_unless
from tests.generation.commands import END, assert_same_answers, read_lines, started, write_speaker
from tests.parallel.helpers import wait_until
from tests.scripts.helpers import free_port

ROWS = 40
REWARD = """
def judge(completions, row_id, **_):
    if {fails} in row_id:
        raise KeyError("no such tool")
    return [len(completion[0]["content"]) + {bonus} for completion in completions]
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, fork_server):
    """Return the options of a run, and what it writes when nothing stops it."""
    folder = tmp_path_factory.mktemp("unbroken")
    model = write_speaker(folder / "model", [" river", " stone", " lamp", END])
    rows = [row | {"row_id": number} for number, row in enumerate(tiny.rows("sft", ROWS), 1)]
    options = {
        "model": model,
        "data": tiny.write_rows(folder / "data.jsonl", rows),
        "output": folder / "all.jsonl",
    }
    options |= {"answers": 4, "max_new_tokens": 8}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEGATRON_EXT_CACHE", str(folder / "cache"))
        generate(**options)
    return options, read_lines(options["output"])


@pytest.fixture
def options(unbroken, tmp_path):
    return unbroken[0] | {"output": tmp_path / "all.jsonl"}


@pytest.fixture
def finished(unbroken, options):
    """Return the options of a run that has finished, in a folder of this test's own."""
    source = AnswersOutput(unbroken[0]["output"])
    shutil.copy(source.path, options["output"])
    shutil.copytree(source.folder, AnswersOutput(options["output"]).folder)
    return options


@pytest.mark.parametrize("name", slow_unless(["SIGKILL", "SIGTERM", "SIGINT", "torchrun"], "SIGKILL"))
def test_a_stopped_run_resumes_in_another_layout(unbroken, options, name):
    output = options["output"]
    before = []
    if name == "torchrun":
        where = {"nproc_per_node": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
        before = ["-m", "torch.distributed.run", *flags(where)]
    with started(
        "generate", options | {"max_sequences": 1}, before, stderr=subprocess.PIPE, text=True
    ) as process:
        wait_until(lambda: output.exists() and output.stat().st_size)
        os.killpg(process.pid, getattr(signal, name, signal.SIGTERM))
        errors = process.communicate(timeout=60)[1]
    kept = output.read_bytes()
    count = kept.count(b"\n")
    assert 0 < count < ROWS
    if name != "SIGKILL":
        assert process.returncode == 1 and f"{count} of {ROWS} prompts are kept; add --resume" in errors
    output.write_bytes(kept + b'{"row": 9, "prompt_ids": [1, ')
    with pytest.raises(InputError, match="unfinished; add --resume"):
        generate(**options)
    assert generate(**options, resume=True, tp=2)["answers"] == 4 * ROWS
    assert output.read_bytes().startswith(kept)
    assert_same_answers(read_lines(output), unbroken[1])


def test_a_rank_that_freezes_while_sampling_is_named(options, monkeypatch):
    ranks.plant(monkeypatch, "fault", rank=1, kind="SIGSTOP", phase="generation", delay=0.6)
    monkeypatch.setattr("megatron_ext.commands.generate.RANK_ENTRY", "tests.generation.commands:planted_rank")
    with pytest.raises(RunError, match=r"^rank 1 \(tp 0, pp 1, .* stopped responding.* generation"):
        generate(**options | {"answers": 64}, pp=2, max_sequences=2, timeout=8)


def test_a_failing_reward_loses_no_answer(unbroken, options, tmp_path):
    code = tmp_path / "reward.py"
    code.write_text(REWARD.format(fails=20, bonus=0))
    options["reward"] = f"{code}:judge"
    with pytest.raises(RunError, match=r"(?s)no such tool.*prompts are kept; add --resume"):
        generate(**options)
    assert len(read_lines(options["output"])) == 16
    drawn = AnswersOutput(options["output"]).folder / "drawn.jsonl"
    lines = read_lines(drawn)
    assert_same_answers(lines, unbroken[1][:32])
    lines[25]["answers"][0]["log_probs"] = [-123.0]  # it stays only if the answer is not drawn again
    tiny.write_rows(drawn, lines)

    code.write_text(REWARD.format(fails=None, bonus=100))
    generate(**options, resume=True)
    lines = read_lines(options["output"])
    assert len(lines) == ROWS and lines[25]["answers"][0]["log_probs"] == [-123.0]
    answers = [answer for line in lines for answer in line["answers"]]
    assert all(answer["reward"] == len(answer["message"]["content"]) + 100 for answer in answers)
    assert not drawn.exists()


@pytest.mark.slow
def test_a_resume_may_change_what_is_kept_or_drop_the_reward(unbroken, options, tmp_path):
    code = tmp_path / "reward.py"
    code.write_text(REWARD.format(fails=20, bonus=0))
    for keep in ("pairs", "all", "best"):
        with pytest.raises(RunError, match="no such tool"):
            generate(**options, reward=f"{code}:judge", keep=keep, resume=True)
        assert options["output"].exists() == (keep == "all")
    generate(**options, resume=True)
    assert_same_answers(read_lines(options["output"]), unbroken[1])


def test_only_the_same_work_is_resumed(finished, tiny_model, tiny_data):
    before = finished["output"].read_bytes()
    changes = {
        "other weights": {"model": tiny_model()},
        r"other weights \(.*--quantize": {"quantize": "int8"},
        "other prompts": {"data": tiny_data("sft")},
        r"other prompts \(.*--system": {"system": "Be brief."},
        "--temperature 1.0, not 0.5 and with --seed 0, not 1": {"temperature": 0.5, "seed": 1},
        "--top-k none, not 3": {"top_k": 3},
        "--dtype fp32, not bf16": {"dtype": "bf16"},
        "other rewards": {"reward": "json"},
    }
    for message, change in changes.items():
        with pytest.raises(InputError, match=message):
            generate(**finished | change, resume=True)
    with pytest.raises(InputError, match="already exists; add --overwrite"):
        generate(**finished)
    with pytest.raises(InputError, match="no-such-file"):
        generate(**finished | {"data": "no-such-file.jsonl"}, overwrite=True)
    with (
        AnswersOutput(finished["output"]).locked(),
        pytest.raises(InputError, match="another run is writing"),
    ):
        generate(**finished, overwrite=True)
    assert generate(**finished, resume=True)["answers"] == 4 * ROWS
    assert finished["output"].read_bytes() == before


def test_the_first_format_of_the_record_opens_and_has_todays_keys(finished):
    pinned = Record.read(PINNED / "generate_record_v1.json")
    today = Record.read(AnswersOutput(finished["output"]).record_path)
    assert (pinned.drawing.keys(), pinned.keeping.keys()) == (today.drawing.keys(), today.keeping.keys())
    assert pinned.has_rewards and not pinned.keeps_all and pinned.summary["written"] == 3


def test_a_changed_file_or_record_is_refused(finished):
    output = AnswersOutput(finished["output"])
    lines = read_lines(output.path)
    tiny.write_rows(output.path, lines[:2] + lines[3:])
    with pytest.raises(InputError, match=r"all\.jsonl:3: this is not the line"):
        generate(**finished, resume=True)
    record = json.loads(output.record_path.read_text())
    for change, message in (({"format": 2}, "has format 2"), ({"summary": None}, "is damaged")):
        output.record_path.write_text(json.dumps(record | change))
        with pytest.raises(InputError, match=message):
            generate(**finished, resume=True)
    output.record_path.unlink()
    with pytest.raises(InputError, match="--resume finds no"):
        generate(**finished, resume=True)
    assert len(read_lines(output.path)) == ROWS - 1
