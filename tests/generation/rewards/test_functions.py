"""Users' reward functions get what TRL gives them, and a faulty one is named with its row."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from megatron_ext.generation.rewards.calling import TrainerState
from megatron_ext.generation.rewards.completions import keywords_of
from megatron_ext.generation.rewards.functions import Functions
from megatron_ext.options.rewards import RewardOptions
from megatron_ext.util.errors import RunError
from tests import tiny
from tests.generation.rewards.rows import answered, call


def codes_in(tmp_path, source, *names):
    path = tmp_path / "mine.py"
    path.write_text(source)
    options = RewardOptions.parse({"reward": [f"{path}:{name}" for name in names]})
    return dict(zip(names, options.reward, strict=True))


def keywords(*columns):
    return partial(keywords_of, columns=columns, tokenizer=tiny.tokenizer(), state=TrainerState(3, 10, 0.5))


AS_IN_TRL = """
import asyncio, json, zlib

def everything(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
    log_metric("count", len(prompts))
    log_extra("step", [trainer_state.global_step] * len(prompts))
    rows = zip(prompts, completions, completion_ids, *(columns[name] for name in sorted(columns)), strict=True)
    return [zlib.crc32(json.dumps([row, sorted(columns)]).encode()) % 9973 for row in rows]

def some(level, **kwargs):
    return [None if each is None else each > 1 for each in level]

meeting = asyncio.Barrier(2)  # which passes only if both run at once, and belongs to one loop

async def first(completion_ids, **kwargs):
    await meeting.wait()
    return [len(ids) / 4 for ids in completion_ids]

class Second:
    async def __call__(self, completions, **kwargs):
        await meeting.wait()
        return (-1 for _ in completions)

second = Second()
"""
FROM_TRL = """
from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward
overlong = get_soft_overlong_punishment(30, 25)
"""
THOUGHT = {"content": r"\boxed{2}", "reasoning_content": "so", "written": r"<think>so</think>\boxed{2}"}


def by_trl(codes, batch):
    """Return the values, extra columns and metrics of GRPOTrainer's own call."""
    from accelerate import PartialState
    from transformers import TrainerState
    from trl import GRPOTrainer

    trainer = object.__new__(GRPOTrainer)
    loop = asyncio.new_event_loop()
    vars(trainer).update(
        accelerator=PartialState(cpu=True),
        args=SimpleNamespace(report_to=[]),
        state=TrainerState(global_step=3),
        environments=None,
        reward_funcs=[code.load() for code in codes.values()],
        reward_func_names=list(codes),
        reward_processing_classes=[None] * len(codes),
        async_loop=loop,
        _pending_extra_logs=defaultdict(list),
        _pending_metrics=defaultdict(list),
    )
    rows = [each.row for each in batch for _ in each.answers]
    inputs = [{"prompt": row.prompt, "level": None, "completion": "unused"} | row.columns for row in rows]
    ids = [answer.token_ids for each in batch for answer in each.answers]
    completions = tiny.tokenizer().batch_decode(ids, skip_special_tokens=True)
    if not isinstance(rows[0].prompt, str):
        completions = [[{"role": "assistant", "content": text}] for text in completions]
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        table = trainer._calculate_rewards(inputs, [row.prompt for row in rows], completions, ids)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
        PartialState._reset_state()
    values = [
        [None if value != value else pytest.approx(value) for value in each] for each in table.T.tolist()
    ]
    return dict(zip(codes, values, strict=True)), trainer._pending_extra_logs, trainer._pending_metrics


def assert_as_trl(functions, codes, batch):
    ours = functions.score(batch, keywords("solution", "level"))
    values, extra, metrics = by_trl(codes, batch)
    assert {name: returned.values for name, returned in ours.items()} == values
    assert {key: column for each in ours.values() for key, column in each.extra.items()} == extra
    assert {key: logged for each in ours.values() for key, logged in each.metrics.items()} == metrics
    return ours


def two_rows(prompt=None):
    return [
        answered("the lamp", THOUGHT, prompt=prompt, solution="2", level=2),
        answered(r"\boxed{3}", "", number=2, prompt=prompt, solution="3"),
    ]


def test_functions_are_called_as_trl_calls_them(tmp_path):
    names = "everything", "first", "some", "second"
    codes = codes_in(tmp_path, AS_IN_TRL, *names)
    with closing(Functions(codes, 60, 60)) as functions:
        assert_as_trl(functions, codes, two_rows())
        # TRL's second loop needs a barrier of its own.
        assert_as_trl(functions, codes_in(tmp_path, AS_IN_TRL + "\n", *names), two_rows("the river "))


@pytest.mark.slow
def test_trls_own_rewards(tmp_path):
    codes = codes_in(tmp_path, FROM_TRL, "accuracy_reward", "think_format_reward", "overlong")
    with closing(Functions(codes, 120, 120)) as functions:
        ours = assert_as_trl(functions, codes, two_rows())
    from trl.rewards.accuracy_rewards import _grader

    _grader._process.kill()
    _grader._process.wait()
    assert ours["accuracy_reward"].values == [0, 1, 1, 0]
    assert ours["think_format_reward"].values == [0, 1, 0, 0]


def test_calls_are_parsed_where_the_row_has_tools():
    turn = {"content": "", "tool_calls": [call("look")]}
    reply = turn | {"written": "<tool_call>look</tool_call>"}
    batch = [answered(reply, tools=[{"name": "look"}], reference=turn), answered(reply)]
    given = keywords("tools", "reference")(batch)
    role = {"role": "assistant"}
    assert given["completions"] == [[role | turn], [role | {"content": reply["written"]}]]
    assert (given["tools"], given["reference"]) == ([[{"name": "look"}], None], [turn, None])


FAULTY = """
import ctypes, os, signal, subprocess, sys, time

def act(fault):
    if fault == "raises": raise KeyError("x")
    if fault == "holds the GIL": 9 ** 9 ** 9 ** len(fault)
    if fault == "crashes": ctypes.string_at(0)
    if fault == "exits": os._exit(3)
    if fault == "quits": sys.exit(0)
    if fault == "interrupts": raise KeyboardInterrupt
    if fault == "alarm":
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try: time.sleep(60)
        except ZeroDivisionError: return 7
    if fault == "gets a signal": os.kill(os.getpid(), signal.SIGTERM); print("chatter"); return 8
    if str(fault).startswith("/"):
        child = subprocess.Popen(["sleep", "600"])
        with open(fault, "w") as file: file.write(f"{os.getpid()} {child.pid}")
        9 ** 9 ** 9 ** len(fault)
    return fault

def judge(fault):
    if "short" in fault: return [0]
    if "scalar" in fault: return 1.0
    if "crowd" in fault and len(set(fault)) > 1: raise ValueError("too many")
    return [0 if each == "crowd" else act(each) for each in fault]
"""


def with_fault(fault):
    return [answered("a", "b", number=number, fault=fault if number == 2 else 1) for number in (1, 2, 3)]


def test_a_faulty_function_is_named_with_its_row(tmp_path, capfd):
    file = tmp_path / "mine.py"
    faults = {
        "raises": f"{file}:5: KeyError: 'x'",
        "holds the GIL": f"it did not return within 1 s, at {file}:6; if it only needs longer, raise --reward-timeout",
        "crashes": f"it ended its process, with signal 11 (Segmentation fault), at {file}:7",
        "exits": "it ended its process, with exit status 3",
        "quits": f"{file}:9: SystemExit: 0",
        "interrupts": "KeyboardInterrupt",
        "short": "it returned 1 value(s) for 2 completion(s)",
        "scalar": "it returned 1.0; return a list",
        "1.0": "it returned '1.0' for answer 1",
        float("nan"): "it returned nan for answer 1",
        float("-inf"): "it returned -inf for answer 1",
        (1, 2): "it returned (1, 2) for answer 1",
    }
    with closing(Functions(codes_in(tmp_path, FAULTY, "judge"), 1, 60)) as functions:
        for fault, message in faults.items():
            with pytest.raises(RunError) as raised:
                functions.score(with_fault(fault), keywords("fault"))
            assert str(raised.value).startswith(f"the reward judge failed on data.jsonl:2: {message}")
        with pytest.raises(
            RunError, match=r"from data.jsonl:1 to data.jsonl:3, and on none of them alone: .*too many"
        ):
            functions.score(with_fault("crowd"), keywords("fault"))
        for fault, value in {"alarm": 7, "gets a signal": 8, None: None}.items():
            assert functions.score(with_fault(fault), keywords("fault"))["judge"].values == [
                1,
                1,
                value,
                value,
                1,
                1,
            ]
    printed = capfd.readouterr()
    assert (printed.out, printed.err) == ("", "chatter\nchatter\n")


def test_a_killed_rank_leaves_no_process(tmp_path):
    codes_in(tmp_path, FAULTY, "judge")
    pids = tmp_path / "pids"
    rank = f"""
from megatron_ext.generation.rewards import calling, worker
from megatron_ext.util.user_code import UserCode
process = worker.Worker()
process.call(calling.load, "judge", UserCode.from_file("{tmp_path}/mine.py:judge"), seconds=60)
process.call(calling.call, ["judge"], dict(completions=[""], fault=["{pids}"]), seconds=60)
"""
    with subprocess.Popen([sys.executable, "-c", rank]) as process:
        while not (pids.exists() and pids.read_text()):
            assert process.poll() is None
            time.sleep(0.05)
        started = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
        os.kill(process.pid, signal.SIGKILL)
    _, alive = psutil.wait_procs(started, timeout=5)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
