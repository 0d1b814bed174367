"""Changes to the layers of real ranks. `ranks.plant` takes their names."""

from dataclasses import replace

import numpy as np
import torch

from megatron_ext.kernels import runs
from megatron_ext.kernels.reference import Reference
from megatron_ext.models import linear
from megatron_ext.parallel import mcore


def stock_linears(number):
    """Linear layers that run themselves, as Transformer Engine's do."""
    stock = mcore.tensor_parallel.ColumnParallelLinear, mcore.tensor_parallel.RowParallelLinear
    linear.ColumnLinear, linear.RowLinear = linear.self_running(*stock)


def third_best_expert(number):
    """In place of the second best, for one token in five."""
    topk = torch.Tensor.topk

    def choose(probabilities, count):
        chosen = topk(probabilities, count + 1).indices
        chosen[::5, -2] = chosen[::5, -1]
        return probabilities.gather(1, chosen[:, :count]), chosen[:, :count]

    torch.Tensor.topk = choose


def detached_state(number):
    """Outputs stay right, and a prompt gets no gradient through its state."""
    real = Reference.delta_rule
    Reference.delta_rule = lambda self, inputs, state, own: real(
        self, inputs, None if state is None else state.detach(), own
    )


def leaking_state(number):
    """Each packed sample starts from the state in which the one before it ended."""
    real = runs._packed_runs

    def chained(segments, no_history):
        last = None
        for run in real(segments, no_history):
            if run.parent is None and last is not None:
                vars(run).update(parent=last, depth=last.depth + 1)
            last = run
            yield run

    runs._packed_runs = chained


def lost_tail(number):
    """A branch's convolution starts from zeros."""
    real = runs._Run.followed_by
    runs._Run.followed_by = lambda self, tokens: replace(
        real(self, tokens), history=np.full_like(self.history, runs.NO_TOKEN)
    )
