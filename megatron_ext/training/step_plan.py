"""Which microbatches every rank runs in a step. It follows from lengths alone, so all ranks work out the same."""

import numpy as np

from megatron_ext.data.batch.sampling import plan_microbatches
from megatron_ext.data.media.modalities import Ints
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.layout import Layout

FILLER = -1  # the slot of a microbatch that only keeps a schedule in step, and weighs nothing
_FEWEST_TOKENS = 256  # below this, smaller microbatches lose more in the matmuls than they save in bubbles


def divide(lengths: Ints, options: JobOptions, layout: Layout, default_tokens: int) -> list[list[Ints]]:
    """[replica][microbatch] slots, longest microbatch first."""
    if size := options.micro_batch_size:
        shares = plan_microbatches(lengths, layout.dp, int(lengths.sum()))
        whole = [share[0] if share else np.zeros(0, dtype=np.int64) for share in shares]
        ranked = [slots[np.argsort(-lengths[slots], kind="stable")] for slots in whole]
        counts = [-(-len(slots) // size) for slots in ranked]
        return [[slots[i::count] for i in range(count)] for slots, count in zip(ranked, counts, strict=True)]
    budget = options.micro_batch_tokens or default_tokens
    if layout.pp > 1 and not options.micro_batch_tokens:  # aim at a bubble of an eighth
        budget = min(budget, max(_FEWEST_TOKENS, int(lengths.sum()) // (8 * layout.dp * (layout.pp - 1))))
    return plan_microbatches(lengths, layout.dp, budget)


def fewest_microbatches(layout: Layout) -> int:
    """A schedule needs one at least; an interleaved one, a multiple of PP."""
    return layout.pp if layout.virtual_stages > 1 else 1


def plan_step(shares: list[list[Ints]], layout: Layout) -> list[list[Ints]]:
    """[replica][microbatch] slots as they run, with fillers, from what `divide` gives."""
    plan = []
    for share in shares:
        # Rising, then falling: the pipeline fills and drains on short microbatches, and neighbours stay alike.
        ordered = [*reversed(share[1::2]), *share[::2]] if layout.pp > 1 else list(share)
        while not ordered or len(ordered) % fewest_microbatches(layout):
            ordered.append(np.array([FILLER]))
        plan.append(ordered)
    return plan
