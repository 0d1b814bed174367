"""Changes to the layers of real ranks. `ranks.plant` takes their names."""

from megatron_ext.models import decoder
from megatron_ext.parallel import mcore


def stock_linears(number):
    """Linear layers that run themselves, as Transformer Engine's do."""
    decoder.ColumnLinear = mcore.tensor_parallel.ColumnParallelLinear
    decoder.RowLinear = mcore.tensor_parallel.RowParallelLinear
