"""Lets megatron-core, which keeps one layout in its module's variables, take another for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from megatron_ext.parallel.mcore import parallel_state


@contextmanager
def parallel_state_set_aside() -> Iterator[None]:
    """Inside, `initialize_model_parallel` may be called again. Its groups and buffers end with the block.

    After an exception the new groups stay up, since peers may still be waiting in them.
    """
    saved = dict(vars(parallel_state))
    parallel_state.destroy_model_parallel()  # which only forgets the groups
    try:
        yield
        # Every rank lists its groups in the order of their making, so none waits for a peer in another.
        for group in filter(None, parallel_state._global_process_group_list):
            dist.destroy_process_group(group)
    finally:
        vars(parallel_state).update(saved)
