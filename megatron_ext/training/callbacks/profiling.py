"""`--profile`."""

import torch
import torch.distributed as dist

from megatron_ext.training.callbacks.base import Callback, Run
from megatron_ext.util.files import atomic


class Profiler(Callback):
    """Writes each rank's trace of one step."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.profile = torch.profiler.profile()

    def on_step_begin(self, run: Run) -> None:
        if run.step == self.step:
            self.profile.start()

    def on_step_end(self, run: Run) -> None:
        if run.step == self.step:
            self.profile.stop()
            with atomic(run.output / "profile" / f"rank{dist.get_rank()}.json") as draft:
                self.profile.export_chrome_trace(str(draft))
