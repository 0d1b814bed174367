"""Model FLOP utilisation: the arithmetic that a step needs, against what the ranks could do in its time."""

import time

import torch

from megatron_ext.kernels import ops
from megatron_ext.parallel.groups import Groups
from megatron_ext.training.batches import Batch
from megatron_ext.training.costs import passes, tower_costs
from megatron_ext.training.job import Job

# Dense bf16 rates from NVIDIA's data sheets; the first name that matches counts.
_GPU_FLOPS = {
    "H100 PCIe": 756e12,
    "H100": 989e12,
    "H200": 989e12,
    "H800": 989e12,
    "A100": 312e12,
    "A800": 312e12,
}


def peak_flops(groups: Groups, dtype: torch.dtype) -> float:
    """One rank's rate: the data sheet's for a known GPU, otherwise the best of some timed matmuls."""
    hardware = groups.hardware
    device = groups.device
    if dtype != torch.float32:
        name = hardware.device_name(device)
        if rate := next((rate for known, rate in _GPU_FLOPS.items() if known in name), None):
            return rate
    size = hardware.saturating_size
    seconds = list[float]()
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    while len(seconds) < 5 or sum(seconds) < 0.05:  # idle cores and threads take a while to reach full speed
        start = time.perf_counter()
        ops.backend.matmul(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def step_flops(job: Job, batch: Batch, context: float) -> float:
    """Forward and backward through towers, decoder and head, without recomputation. `context` is keys per query."""
    d = job.spec.decoder
    targets = int(batch.answer_lengths.sum())
    tokens = int(batch.lengths.sum()) * batch.computed_share
    skipped = max(0, tokens - targets) * d.blocks[-1].feed_forward.matmul_size  # at untrained positions
    head = targets * d.hidden * d.vocab_size
    linear = tokens * sum(block.matmul_size for block in d.blocks) - skipped + head
    mixing = tokens * sum(block.mixer.mixing_size(context) for block in d.blocks)
    counts = passes(job.spec, job.trained_weights)
    towers = zip(tower_costs(job.spec, batch.media), counts, strict=False)
    return 2 * (counts[-1] * linear + 3 * mixing + sum(cost * count for cost, count in towers))
