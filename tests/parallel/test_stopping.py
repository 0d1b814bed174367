"""Test that a run saves first, however it is asked to stop."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from megatron_ext import RunError, train
from megatron_ext.options.base import flags
from megatron_ext.util import digests, signals
from tests import ranks
from tests.conftest import read_metrics
from tests.parallel.helpers import steps_done, wait_until
from tests.scripts.helpers import free_port, printed


@contextmanager
def command(options, *before):
    """Yield a `train` process that has taken two steps, in a new session as a shell or a scheduler starts it."""
    words = [*(before or [sys.executable]), "-m", "megatron_ext", "train", *flags(options)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_until(lambda: steps_done(options["output"]) > 1)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def last_step_is_saved(output):
    return (output / "checkpoints" / f"iter_{steps_done(output):07d}").is_dir()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
@pytest.mark.slow
def test_a_signal_to_the_whole_group_after_the_pipe_has_closed(job, tmp_path, name):
    options = job(tp=2, steps=100_000, output=tmp_path / "run")
    number = getattr(signal, name)
    with command(options) as process:
        process.stderr.close()
        last_line = (options["output"] / "metrics.jsonl").stat().st_mtime
        wait_until(lambda: (options["output"] / "metrics.jsonl").stat().st_mtime > last_line + 3, 20)
        process.send_signal(number)  # `timeout` signals its child as well
        time.sleep(0.02)
        os.killpg(process.pid, number)
        assert process.wait(60) == 1
    assert last_step_is_saved(options["output"]) and (options["output"] / "report.html").exists()


@pytest.mark.slow
def test_nohup_is_respected(job, tmp_path):
    options = job(steps=100_000, output=tmp_path / "run")
    with command(options, "nohup", sys.executable) as process:
        os.killpg(process.pid, signal.SIGHUP)
        done = steps_done(options["output"])
        wait_until(lambda: steps_done(options["output"]) > done + 20, 30)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR1"])
def test_a_signal_to_torchrun(job, tmp_path, monkeypatch, name):
    words = printed("examples/launch.sh", "sft", MODEL="a/b", DATA="x", MAX_RESTARTS=1)
    for setting in words[1 : words.index("torchrun")]:
        monkeypatch.setenv(*setting.split("="))
    options = job(pp=2, steps=100_000, output=tmp_path / "run", nproc=None)
    torchrun = flags({"nproc_per_node": 2, "master_addr": "127.0.0.1", "master_port": free_port()})
    with command(options, sys.executable, "-m", "torch.distributed.run", *torchrun) as process:
        process.send_signal(getattr(signal, name))
        assert "which is saved" in process.communicate(timeout=60)[1]
    assert last_step_is_saved(options["output"])


@pytest.mark.parametrize(("kind", "step"), [("SIGTERM", 1), ("SIGTERM", 3), ("exception", 3)])
def test_an_evaluation_never_stands_between_a_run_and_its_checkpoint(
    job, undisturbed, tmp_path, monkeypatch, kind, step
):
    options = job("dpo", pp=2, steps=3, eval_split=0.5, eval_every=1, global_batch_size=2)
    unbroken = read_metrics(undisturbed(**options))
    output = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(RunError, match=f"step {step}"):
        ranks.plant(patch, "fault", rank=1, kind=kind, phase="evaluation", step=step)
        train(**options, output=output)
    assert (output / "checkpoints" / f"iter_{step:07d}").is_dir()
    assert sum("eval_loss" in metrics for metrics in read_metrics(output)) == step - 1
    train(**options, output=output, resume=True)
    found, expected = ([(m["step"], m["eval_loss"]) for m in run] for run in (read_metrics(output), unbroken))
    assert found == expected


def test_a_signal_before_the_first_step(job, tmp_path, monkeypatch):
    options = job(pp=2, output=tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="before the work began"):
        patch.setattr(
            "megatron_ext.data.shards.building.fill", lambda *_: os.kill(os.getpid(), signal.SIGTERM)
        )
        train(**options)
    assert not options["output"].exists() and not list((tmp_path / "cache").rglob("*partial*"))
    ranks.plant(monkeypatch, "fault", rank=1, kind="SIGTERM", phase="loading")
    with pytest.raises(RunError, match="before step 1; nothing is lost"):
        train(**options)


def test_a_signal_does_not_wait_for_a_file_to_be_hashed(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 40)  # it takes no room, and many minutes to read
    with pytest.raises(RunError, match="stopped by a signal"), signals.stopping_at_once(""):
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGTERM]).start()
        digests.files_digest([tmp_path / "huge"])
    (tmp_path / "huge").unlink()


def test_the_callers_own_processes_still_take_signals(fork_server):
    process = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=[60])
    process.start()
    process.terminate()
    process.join(30)
    assert process.exitcode == -signal.SIGTERM
