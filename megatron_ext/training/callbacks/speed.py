"""A step's size, time and use of the hardware."""

import time

from megatron_ext.training.callbacks.base import Callback, Run
from megatron_ext.training.costs import data_profile
from megatron_ext.training.logs import Metrics
from megatron_ext.training.throughput import peak_flops, step_flops
from megatron_ext.training.trainer import Trainer


class SpeedMonitor(Callback):
    """It comes first, so that saving and evaluation are not in a step's time."""

    def __init__(self, trainer: Trainer, start_up: Metrics) -> None:
        self.trainer = trainer
        self.start_up = start_up  # logged with the first step
        self.peak_flops = (
            peak_flops(trainer.engine.groups, trainer.engine.model.dtype) * trainer.job.layout.ranks
        )
        _, self.context = data_profile(trainer.job.data.train)
        self.began = 0.0

    def on_step_begin(self, run: Run) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, run: Run) -> None:
        job = self.trainer.job
        if (batch := self.trainer.last_batch) is None:  # a resumed step, which has its figures
            return
        job.hardware.synchronize()  # the update is only queued, and belongs in this step's time
        seconds = time.perf_counter() - self.began
        tokens = int(batch.lengths.sum())
        run.metrics |= {
            "tokens": tokens,
            "trained_tokens": int(batch.answer_lengths.sum()),
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": step_flops(job, batch, self.context) / seconds / self.peak_flops,
            **self.start_up,
        }
        self.start_up = {}
