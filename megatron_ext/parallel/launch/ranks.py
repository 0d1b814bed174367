"""Start ranks on this machine, or join those that torchrun started."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from math import inf
from multiprocessing import connection, forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_ext.parallel import status
from megatron_ext.parallel.hardware import detect
from megatron_ext.parallel.launch.environment import (
    PACKAGE,
    check_same_package,
    cuda_environment,
    launchers_imports,
)
from megatron_ext.parallel.launch.rendezvous import STORE_TIMEOUT, Rendezvous, torchrun_ranks
from megatron_ext.parallel.watchdog.heartbeats import BEAT_SECONDS, HeartbeatStore
from megatron_ext.parallel.watchdog.thread import Watchdog
from megatron_ext.util import progress, shared_tasks, signals
from megatron_ext.util.errors import InputError, Interrupted, RunError
from megatron_ext.util.machine import allow_many_open_files, exit_with_parent

_LOOPBACK = "127.0.0.1"
_REPEAT_SECONDS = 0.5
_TOO_EARLY = "before the work began"


@dataclass(frozen=True)
class Rank:
    """A rank is one process of the job, with its number and its connection to the rendezvous store."""

    number: int
    heartbeats: HeartbeatStore

    @property
    def world_size(self) -> int:
        return self.heartbeats.ranks

    @property
    def store(self) -> dist.Store:
        return dist.PrefixStore("groups", self.heartbeats.store)


Work = Callable[[Rank], None]
# Talks to rank 0 while the ranks work. It is given a function that raises once they have failed.
Attend = Callable[[Callable[[], None]], None]
Prepared = TypeVar("Prepared", bound=tuple[object, ...])


def _request_stop(_: signal.Signals) -> None:
    status.current.stop_requested = True


def _run_watched(work: Work, rank: Rank, watching: HeartbeatStore, *, supervised: bool) -> None:
    """Run a rank's work under a watchdog, whose store connection (`watching`) the rank's own waits cannot block."""
    status.current = status.Status()
    faulthandler.enable(sys.__stderr__ or sys.stderr)  # a crash in native code still shows the Python stack
    progress.console.quiet = rank.number != 0
    with signals.handling_stops(_request_stop):
        signals.release()
        watchdog = Watchdog(watching, rank.number, supervised=supervised)
        try:
            work(rank)
        except BaseException as error:
            watchdog.fail(error)
        watchdog.finish()
        if supervised:  # the work is done, so a signal while Python exits must not make it look failed
            signals.hold()


def _child(
    module: str, work: Work, number: int, ranks: int, port: int, timeout: float, environment: dict[str, str]
) -> None:
    signals.hold()  # until there is a handler
    os.environ.clear()
    os.environ.update(environment, LOCAL_RANK=str(number), LOCAL_WORLD_SIZE=str(ranks))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # all ranks are here, and a cluster's interface may not be
    exit_with_parent()
    import_module(module)  # before the watchdog's clock starts

    def connect() -> HeartbeatStore:
        return HeartbeatStore(dist.TCPStore(_LOOPBACK, port, timeout=STORE_TIMEOUT), ranks, ranks, timeout)

    _run_watched(work, Rank(number, connect()), connect(), supervised=True)


@contextmanager
def _starting_processes() -> Iterator[None]:
    """Make the processes that the block starts outlive a signal to the whole process group.

    If the fork server died of such a signal, its ranks would be taken for dead.
    """
    with launchers_imports():
        with signals.held_back():
            resource_tracker.ensure_running()  # first, since it lets SIGTERM through again as it returns
        with signals.held_back():
            yield


def _preload(module: str) -> None:
    """Import `module` once in a fork server, from which all CPU ranks start. CUDA ranks cannot be forked."""
    if detect().can_fork:
        multiprocessing.set_forkserver_preload(["megatron_ext.parallel.launch.fork_server", module])
        with _starting_processes():
            forkserver.ensure_running()


def _supervise(
    heartbeats: HeartbeatStore,
    processes: list[BaseProcess],
    received: Collection[signal.Signals],
    abandoned: threading.Event | None = None,
) -> None:
    """Wait for the ranks to end, and raise the watchdog's report if one fails, dies or stalls."""

    def failures() -> dict[int, int]:
        return {number: process.exitcode for number, process in enumerate(processes) if process.exitcode}

    announced = False
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        connection.wait(running, BEAT_SECONDS)
        if abandoned and abandoned.is_set():
            return
        if received and not announced:
            announced = True
            again = "; press Ctrl-C again to stop at once" if signal.SIGINT in received else ""
            progress.say(f"{next(iter(received)).name}: stopping after this step{again}")
        if failures() or heartbeats.alarmed() or heartbeats.stalled():
            break
    if any(process.exitcode != 0 for process in processes):
        report = heartbeats.investigate(failures)
        raise (InputError if report.bad_input else RunError)(report.text)


def _in_background(action: Callable[[], None]) -> Future[None]:
    """Start an action in a thread that cannot keep this process from ending."""
    outcome = Future[None]()

    def run() -> None:
        try:
            action()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _supervise_attended(heartbeats: HeartbeatStore, processes: list[BaseProcess], attend: Attend) -> None:
    """Supervise the ranks from another thread, so that `attend` has the main one, which gets Ctrl-C."""
    abandoned = threading.Event()
    supervision = _in_background(partial(_supervise, heartbeats, processes, (), abandoned))

    def check_ranks() -> None:
        if supervision.done():
            supervision.result()

    try:
        with signals.stopping_at_once("while the ranks were at work"):
            attend(check_ranks)
            supervision.result()
    finally:
        abandoned.set()
        supervision.exception()  # it waits for the thread


def _launch(
    module: str, work: Work, ranks: int, timeout: float, environment: dict[str, str], attend: Attend | None
) -> None:
    """Start the ranks on this machine, pass stop signals on to them, and leave none of them behind."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    context: Any = multiprocessing.get_context("forkserver" if detect().can_fork else "spawn")
    processes: list[BaseProcess] = []
    received: dict[signal.Signals, float] = {}  # and when each first came

    def pass_on(number: signal.Signals) -> None:
        # `timeout` signals both its child and the group, which is not a person pressing twice.
        if number == signal.SIGINT and time.monotonic() - received.get(number, inf) > _REPEAT_SECONDS:
            raise KeyboardInterrupt
        received.setdefault(number, time.monotonic())
        for process in processes:
            process.terminate()

    try:
        with signals.handling_stops(pass_on):
            for number in range(ranks):
                arguments = module, work, number, ranks, port, timeout, environment
                process = context.Process(target=_child, args=arguments)
                with _starting_processes():
                    process.start()
                processes.append(process)
                if received:
                    raise Interrupted(f"stopped by a signal {_TOO_EARLY}")
            heartbeats = HeartbeatStore(store, ranks, ranks, timeout)
            if attend:
                _supervise_attended(heartbeats, processes, attend)
            else:
                _supervise(heartbeats, processes, received)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _call(package: Path, module: str, function: str, arguments: tuple[object, ...], rank: Rank) -> None:
    check_same_package(package)
    getattr(import_module(module), function)(*arguments, rank)


def run_ranks(
    entry: str,
    prepare: Callable[[], tuple[int, Prepared]],
    timeout: float,
    tp: int = 1,
    environment: Mapping[str, str] | None = None,
    attend: Attend | None = None,
) -> Prepared:
    """Call `entry` ("module:function") with what `prepare` returns and a `Rank`, on every rank.

    `prepare` gives the number of ranks and a picklable tuple. It runs before ranks start, which then leave
    no process behind and fail with one report. Under torchrun it runs on each rank, and a failure anywhere
    ends this process. The entry goes by name so that only ranks pay for importing megatron-core.
    `environment` has further variables for ranks that are started here. `attend` runs in the first process
    while the ranks work, and must see that they end.
    """
    module, function = entry.split(":")
    allow_many_open_files()
    if torchrun_ranks() is None:
        with signals.stopping_at_once(_TOO_EARLY):
            _preload(module)
            ranks, prepared = prepare()
            variables = {**os.environ, **cuda_environment(tp), **(environment or {})}
        _launch(
            module, partial(_call, PACKAGE, module, function, prepared), ranks, timeout, variables, attend
        )
        return prepared

    os.environ.update(cuda_environment(tp))
    import_module(module)  # before the watchdog's clock starts
    results = []

    def work(rank: Rank) -> None:
        with signals.stopping_at_once(_TOO_EARLY):
            shared_tasks.store = dist.PrefixStore("shared_tasks", rank.heartbeats.store)
            _, prepared = prepare()
            results.append(prepared)
            shared_tasks.store = None
        # Here the watchdog ends the process if the ranks fail, so there is nothing to check.
        attending = _in_background(partial(attend, lambda: None)) if attend and rank.number == 0 else None
        _call(PACKAGE, module, function, prepared, rank)
        if attending:
            attending.result()

    progress.console.quiet = os.environ["LOCAL_RANK"] != "0"
    with progress.waiting_for(f"node 0 at {os.environ['MASTER_ADDR']}"):
        meeting = Rendezvous(timeout)
    _run_watched(work, Rank(meeting.rank, meeting.second_connection()), meeting.heartbeats, supervised=False)
    return results[0]
