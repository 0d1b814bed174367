"""Changes to the layers of real ranks. `ranks.plant` takes their names."""

from megatron_ext.models import linear
from megatron_ext.parallel import mcore


def stock_linears(number):
    """Linear layers that run themselves, as Transformer Engine's do."""
    stock = mcore.tensor_parallel.ColumnParallelLinear, mcore.tensor_parallel.RowParallelLinear
    linear.ColumnLinear, linear.RowLinear = linear.self_running(*stock)
