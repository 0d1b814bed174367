"""What each rank of `verify` does: real training steps, with their tensors written down by rank 0."""

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint.safetensors_files import write_safetensors
from megatron_ext.checkpoint.transfer import gather
from megatron_ext.errors import RunError
from megatron_ext.files import write_json
from megatron_ext.models.model import Binding
from megatron_ext.parallel.groups import joined_groups
from megatron_ext.parallel.launch import Rank
from megatron_ext.training.engine import Engine
from megatron_ext.training.job import Job
from megatron_ext.training.trainer import Trainer


def _record(engine: Engine, folder: Path, stem: str, value: Callable[[Binding], Tensor]) -> None:
    weights = engine.model.trained_weights
    tensors = gather(engine.model, weights, value, torch.float32)
    if dist.get_rank() == 0:
        entries = [(part, torch.float32) for weight in weights for part in weight.parts]
        write_safetensors(folder, entries, tensors, stem)
    deque(tensors, maxlen=0)


def _unequal_copies(engine: Engine) -> list[str]:
    """Weights whose copies (over DP, over TP, or at both ends of a pipeline) are no longer bit-equal."""
    own = []
    for binding in engine.model.trained:
        bits = binding.parameter.detach().float().view(torch.int32).sum(dtype=torch.int64).item()
        own.append(((binding.weight.name, binding.slices[0].start), bits))
    everyone: list[list[tuple[tuple[str, int], float]]] = [[]] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    first = dict(entry for entries in everyone for entry in entries)
    return sorted({key[0] for entries in everyone for key, bits in entries if bits != first[key]})


def probe_rank(job: Job, steps: range, folder: Path, rank: Rank) -> None:
    with joined_groups(rank, job.layout, job.identity(), job.options.threads) as groups:
        trainer = Trainer(job, groups, steps)
        engine, figures = trainer.engine, []
        trainer.score_references([])  # stored scores would leave this layout's own unchecked
        _record(engine, folder, "start", partial(engine.optimizer.whole, kind="weight"))
        for step, batch in trainer.batches():
            outcome, metrics = trainer.differentiate(step, batch)
            while outcome.gradient_norm is None:  # fp16 is still finding its loss scale
                outcome, metrics = trainer.differentiate(step, batch)
            if outcome.stop_requested:
                raise RunError("stopped by a signal")
            if step == 1:
                _record(engine, folder, "gradients", partial(engine.optimizer.whole, kind="grad"))
            trainer.update(step, outcome)
            figures.append({"loss": metrics["loss"], "gradient norm": outcome.gradient_norm})
        _record(engine, folder, "end", partial(engine.optimizer.whole, kind="weight"))
        unequal = _unequal_copies(engine)
        if rank.number == 0:
            write_json(folder / "figures.json", {"steps": figures, "unequal copies": unequal})
