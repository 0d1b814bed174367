"""Starts ranks on this machine, or joins those that torchrun started."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from importlib import import_module
from multiprocessing import connection, forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_ext import progress
from megatron_ext.errors import InputError, RunError
from megatron_ext.machine import exit_with_parent
from megatron_ext.parallel import status
from megatron_ext.parallel.board import BEAT_SECONDS, Board
from megatron_ext.parallel.hardware import cuda_environment, detect
from megatron_ext.parallel.interpreter import PACKAGE, check_same_package, launchers_imports
from megatron_ext.parallel.watchdog import Watchdog

_LOOPBACK = "127.0.0.1"
_STORE_TIMEOUT = timedelta(days=7)  # the watchdog decides when waiting is over


@dataclass(frozen=True)
class Rank:
    """What a rank's work is given: its number, and its own connection to the rendezvous store."""

    number: int
    board: Board

    @property
    def store(self) -> dist.Store:
        return dist.PrefixStore("groups", self.board.store)


Work = Callable[[Rank], None]
Prepared = TypeVar("Prepared", bound=tuple[Any, ...])


def torchrun_ranks() -> int | None:
    """The job's size, if torchrun (or anything that sets its variables) started this process."""
    needed = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return int(os.environ["WORLD_SIZE"]) if all(name in os.environ for name in needed) else None


def is_first_process() -> bool:
    """Whether this process speaks for the job: it is the launcher, or torchrun's rank 0."""
    return torchrun_ranks() is None or os.environ["RANK"] == "0"


@contextmanager
def _on_signals(handler: Callable[[], None], *numbers: signal.Signals) -> Iterator[None]:
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda *_: handler()) for number in numbers}
    try:
        yield
    finally:
        for number, action in previous.items():
            signal.signal(number, action)


def _run_watched(work: Work, number: int, connect: Callable[[], Board], *, supervised: bool) -> None:
    status.current = status.Status()
    faulthandler.enable(sys.__stderr__ or sys.stderr)  # a crash in native code still shows the Python stack
    progress.console.quiet = number != 0
    with _on_signals(lambda: setattr(status.current, "stop_requested", True), signal.SIGTERM):
        watchdog = Watchdog(connect(), number, supervised=supervised)
        try:
            work(Rank(number, connect()))
        except BaseException as error:
            watchdog.fail(error)
        watchdog.finish()


def _join(work: Work, timeout: float) -> None:
    """Runs `work` as this process's rank of a torchrun job. A failure anywhere ends the process."""
    number, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    per_node = int(os.environ.setdefault("LOCAL_WORLD_SIZE", "1"))
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosts_store = number == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        first = dist.TCPStore(
            host, port, None, hosts_store, timedelta(seconds=timeout), wait_for_workers=False
        )
    except RuntimeError:
        raise RunError(
            f"node 0 never joined: nothing answered at {host}:{port} within --timeout {timeout:g} s"
        ) from None
    # The store outlives a restart, so each attempt has keys of its own.
    prefix = f"megatron_ext/{first.add(f'megatron_ext/starts/{number}', 1)}"

    def connect() -> Board:
        store = dist.TCPStore(host, port, timeout=_STORE_TIMEOUT)
        return Board(dist.PrefixStore(prefix, store), ranks, per_node, timeout)

    _run_watched(work, number, connect, supervised=False)


def _child(
    module: str, work: Work, number: int, ranks: int, port: int, timeout: float, environment: dict[str, str]
) -> None:
    os.environ.clear()
    os.environ.update(environment, LOCAL_RANK=str(number), LOCAL_WORLD_SIZE=str(ranks))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # all ranks are here, and a cluster's interface may not be
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher decides what Ctrl-C means
    exit_with_parent()
    import_module(module)  # before the watchdog's clock starts

    def connect() -> Board:
        return Board(dist.TCPStore(_LOOPBACK, port, timeout=_STORE_TIMEOUT), ranks, ranks, timeout)

    _run_watched(work, number, connect, supervised=True)


def _preload(module: str) -> None:
    """On a CPU, imports `module` once in the background, for all ranks to fork from. CUDA cannot fork."""
    if detect().can_fork:
        multiprocessing.set_forkserver_preload([module])
        with launchers_imports():
            forkserver.ensure_running()


def _supervise(board: Board, processes: list[BaseProcess]) -> None:
    def failures() -> dict[int, int]:
        return {number: process.exitcode for number, process in enumerate(processes) if process.exitcode}

    while running := [process.sentinel for process in processes if process.exitcode is None]:
        connection.wait(running, BEAT_SECONDS)
        if failures() or board.alarmed() or board.stalled():
            break
    if any(process.exitcode != 0 for process in processes):
        report = board.investigate(failures)
        raise (InputError if report.bad_input else RunError)(report.text)


def _launch(module: str, work: Work, ranks: int, timeout: float, environment: dict[str, str]) -> None:
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    context: Any = multiprocessing.get_context("forkserver" if detect().can_fork else "spawn")
    processes: list[BaseProcess] = []
    stopping = False

    def request_stop() -> None:
        nonlocal stopping
        if stopping:
            raise KeyboardInterrupt
        stopping = True
        progress.say("stopping after this step; signal again to stop at once")
        for process in processes:
            process.terminate()

    try:
        with launchers_imports():
            for number in range(ranks):
                process = context.Process(
                    target=_child, args=(module, work, number, ranks, port, timeout, environment)
                )
                process.start()
                processes.append(process)
        with _on_signals(request_stop, signal.SIGTERM, signal.SIGINT):
            _supervise(Board(store, ranks, ranks, timeout), processes)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _call(package: Path, module: str, function: str, arguments: tuple[Any, ...], rank: Rank) -> None:
    check_same_package(package)
    getattr(import_module(module), function)(*arguments, rank)


def run_ranks(
    entry: str, prepare: Callable[[], tuple[int, Prepared]], timeout: float, tp: int = 1
) -> Prepared:
    """Calls `entry` ("module:function") with what `prepare` returns and a `Rank`, on every rank.

    `prepare` gives the number of ranks and a picklable tuple. It runs before ranks start, which then leave
    no process behind and fail with one report. Under torchrun it runs on each rank, and a failure anywhere
    ends this process. The entry goes by name so that only ranks pay for importing megatron-core.
    """
    module, function = entry.split(":")
    if torchrun_ranks() is None:
        _preload(module)
        ranks, prepared = prepare()
        environment = dict(os.environ) | cuda_environment(tp)
        _launch(module, partial(_call, PACKAGE, module, function, prepared), ranks, timeout, environment)
        return prepared

    os.environ.update(cuda_environment(tp))
    import_module(module)  # before the watchdog's clock starts
    results = []

    def work(rank: Rank) -> None:
        results.append(prepare()[1])
        _call(PACKAGE, module, function, results[0], rank)

    _join(work, timeout)
    return results[0]
