"""TP sums through shared memory, forced on for a tiny model."""

import signal
import sys
import threading
import time

import pytest
import torch

from megatron_ext import RunError, train, verify
from megatron_ext.parallel import shared_barrier
from tests import ranks, tiny

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="for CPU ranks on Linux"
)


@pytest.mark.releases
@pytest.mark.parametrize(("dtype", "unreachable"), [("fp32", None), ("bf16", None), ("fp32", 1)])
def test_parity_with_it_and_when_one_rank_cannot_share(job, tmp_path, monkeypatch, dtype, unreachable):
    sizes = {"hidden_size": 48, "intermediate_size": 90, "num_attention_heads": 6, "num_key_value_heads": 3}
    ranks.plant(monkeypatch, "shared_sums", mark=str(tmp_path / "used"), unreachable=unreachable)
    verdict = verify(**job("dpo", model=tiny.write_model(tmp_path / "model", **sizes), tp=3, dtype=dtype))
    assert verdict.passed, str(verdict)
    assert (tmp_path / "used").exists() == (unreachable is None)


def test_a_death_inside_it_ends_the_job(job, tmp_path, monkeypatch):
    ranks.plant(monkeypatch, "shared_sums", mark=str(tmp_path / "used"), dying=1)
    with pytest.raises(RunError, match=r"^rank 1 .*was killed by SIGKILL"):
        train(**job(tp=2), output=tmp_path / "run")


@pytest.mark.deadline
def test_a_rank_that_stalls_before_it_is_named(job, tmp_path, monkeypatch):
    ranks.plant(monkeypatch, "shared_sums", mark=str(tmp_path / "used"), hanging=1)
    with pytest.raises(RunError, match=r"(?s)^rank 1 .*stalled.*rank 0: waiting in all_reduce"):
        train(**job(tp=2, timeout=4), output=tmp_path / "run")


def test_the_barrier_holds_through_a_signal_until_the_last_rank_arrives():
    memories, events = list(torch.zeros(3, shared_barrier.BYTES, dtype=torch.uint8)), []
    for memory in memories:
        shared_barrier.prepare(memory)
    first, second, last = (shared_barrier.SharedBarrier(memories, rank) for rank in range(3))

    def arrive_late():
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.2)
        events.append("arrived")
        last()

    previous = signal.signal(signal.SIGUSR1, lambda *_: events.append("signal"))
    try:
        for job in (second, arrive_late):
            threading.Thread(target=job, daemon=True).start()
        first()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert sorted(events) == ["arrived", "signal"]
