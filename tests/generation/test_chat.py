"""Test `chat` through a pipe and in a real terminal."""

import fcntl
import io
import os
import pty
import select
import signal
import subprocess
import termios
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import transformers

from megatron_ext import InputError, chat
from megatron_ext.cli.main import main
from megatron_ext.options.base import flags
from tests import tiny
from tests.generation.commands import END, greedy, prompt_ids, started, write_speaker
from tests.parallel.helpers import have_ended, wait_until
from tests.scripts.helpers import free_port

WORDS = [f" {word}" for word in tiny.WORDS]


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return write_speaker(tmp_path_factory.mktemp("speaker"), WORDS)


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """This model never ends an answer, and writes escape characters among its words."""
    folder = tmp_path_factory.mktemp("endless")
    return write_speaker(folder, [" river", "\x1b", "\x07"], max_position_embeddings=100_000)


@pytest.fixture
def type_in(monkeypatch, fork_server):
    return lambda text: monkeypatch.setattr("sys.stdin", io.StringIO(text))


def test_each_answer_sees_the_history_until_it_is_cleared(speaker, type_in, capsys):
    type_in("the river\n\nstone\\\nlamp\n/clear\n//north\nseven")
    turns = chat(model=speaker, system="Be brief.", temperature=0, max_new_tokens=6, tp=2, pp=2)
    printed = capsys.readouterr()
    model = transformers.AutoModelForCausalLM.from_pretrained(speaker)
    end = tiny.tokenizer().convert_tokens_to_ids(END)
    answers = []
    for questions in (["the river", "stone\nlamp"], ["/north", "seven"]):
        history = [{"role": "system", "content": "Be brief."}]
        for question in questions:
            history.append({"role": "user", "content": question})
            answers.append(tiny.tokenizer().decode(greedy(model, prompt_ids(history), 6, end)))
            history.append({"role": "assistant", "content": answers[-1]})
    assert printed.out.splitlines() == answers and len(set(answers)) > 1
    assert turns == history[1:]
    assert printed.err.count("[cut short at --max-new-tokens 6]") == 4


def test_a_history_that_outgrows_the_context(tmp_path, type_in, capsys):
    speaker = write_speaker(tmp_path, WORDS, max_position_embeddings=48)
    type_in("the river\nstone\nlamp\n")
    assert main(["chat", "--model", str(speaker), "--max-new-tokens", "600"]) == 2
    errors = capsys.readouterr().err
    assert "[cut short at the end of the model's context, 48 tokens" in errors
    assert "no room for an answer in the model's context of 48" in errors and "use /clear" in errors


@pytest.mark.parametrize("option", [{"answers": 2}, {"data": "rows.jsonl"}, {"lr": 0.1}, {"reward": "json"}])
def test_options_without_effect_are_refused(option):
    with pytest.raises(InputError, match="has no effect"):
        chat(model="absent", **option)


class Screen:
    """A screen is the user's side of a pseudo-terminal."""

    def __init__(self, descriptor, process):
        self.descriptor = descriptor
        self.process = process
        self.shown = b""
        self._seen = 0

    def type(self, keys):
        os.write(self.descriptor, keys)

    def expect(self, text, seconds=90):
        deadline = time.monotonic() + seconds
        while (place := self.shown.find(text, self._seen)) < 0:
            assert time.monotonic() < deadline, self.shown[-2000:].decode(errors="replace")
            if select.select([self.descriptor], [], [], 0.1)[0]:
                with suppress(OSError):  # the other side has closed
                    self.shown += os.read(self.descriptor, 1 << 16)
        self._seen = place + len(text)


@contextmanager
def in_terminal(options):
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "env": os.environ | {"TERM": "dumb"}}
    try:
        with started(
            "chat", options, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY), **streams
        ) as process:
            yield Screen(ours, process)
    finally:
        os.close(ours)
        os.close(theirs)


def test_in_a_terminal(endless):
    with in_terminal({"model": endless, "max_new_tokens": 90_000, "pp": 2, "timeout": 5}) as screen:
        screen.expect(b">>> ")
        ranks = psutil.Process(screen.process.pid).children(recursive=True)
        time.sleep(6)  # longer than --timeout
        screen.type(b"/image cat.png\n")
        screen.expect(b"error: this model reads no image")
        screen.expect(b">>> ")
        screen.type(b"half a li\x03")
        screen.expect(b"Ctrl-D ends the chat")
        for _ in range(2):
            screen.expect(b">>> ")
            screen.type(b"the river\n")
            for _ in range(20):  # more than the ranks write before they notice a stop
                screen.expect(b"\\x1b")
            screen.type(b"\x03")
            screen.expect(b"[interrupted]")
        screen.expect(b">>> ")
        screen.type(b"\x04")
        assert screen.process.wait(60) == 0
        wait_until(lambda: have_ended(ranks), 20)
    assert b"\x1b" not in screen.shown and b"\x07" not in screen.shown


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hang-up", "dead rank"])
def test_a_chat_that_is_cut_off_leaves_no_rank(endless, fault):
    with in_terminal({"model": endless, "max_new_tokens": 90_000, "tp": 2}) as screen:
        screen.expect(b">>> ")
        ranks = psutil.Process(screen.process.pid).children(recursive=True)
        screen.type(b"the river\n")
        screen.expect(b"\\x1b")
        if fault == "hang-up":
            screen.process.send_signal(signal.SIGHUP)
            screen.expect(b"stopped by a signal")
        else:
            ranks[-1].kill()
            screen.expect(b"error: rank")
        assert screen.process.wait(60) == 1
        wait_until(lambda: have_ended(ranks), 20)


@pytest.mark.slow
def test_under_torchrun(speaker, type_in, capsys):
    options = {"model": speaker, "max_new_tokens": 6}
    type_in("the river\nstone\n")
    chat(**options)
    where = {"nproc_per_node": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
    before = ["-m", "torch.distributed.run", *flags(where)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with started("chat", options | {"tp": 2}, before, **pipes) as process:
        assert process.communicate("the river\nstone\n", timeout=120)[0] == capsys.readouterr().out
    assert process.returncode == 0
