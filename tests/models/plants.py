"""Changes to the layers of real ranks. `ranks.plant` takes their names."""

import torch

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
