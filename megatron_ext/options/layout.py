"""Define the options that say how a job is spread over ranks and microbatches."""

import re
from collections.abc import Iterator
from math import lcm
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from megatron_ext.options.base import Options, Texts, Unused


def _read_sizes(entries: list[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for entry in re.split(r"[,\s]+", " ".join(entries).strip().lower()):
        found = re.fullmatch(r"(tp|pp|cp|ep)=([1-9][0-9]{0,8})", entry)
        if not found:
            raise ValueError(
                "give sizes of tp, pp, cp or ep, such as tp=4 ep=8; the other ranks are DP replicas"
            )
        name, size = found.groups()
        if name in sizes:
            raise ValueError(f"{name} is given twice; remove one")
        sizes[name] = int(size)
    return sizes


def _as_sizes(entries: list[str]) -> list[str]:
    return [f"{name}={size}" for name, size in _read_sizes(entries).items()]


class LayoutOptions(Options):
    title = "Layout (none of these changes the result)"

    nproc: PositiveInt | None = None
    """Ranks to start (default: the GPUs present, or the fewest on a CPU). Those beyond TP x PP x CP are DP replicas."""
    tp: PositiveInt = 1
    """Tensor-parallel size. It must divide the MLP's channels, but need not divide the heads."""
    pp: PositiveInt = 1
    """Pipeline-parallel size."""
    cp: PositiveInt = 1
    """Context-parallel size: this many ranks share each microbatch's tokens."""
    ep: PositiveInt = 1
    """Expert-parallel size. It adds no ranks, and must divide both the experts and TP x CP x DP."""
    virtual_stages: PositiveInt = 1
    """Interleaved pipeline stages on each rank."""
    pipeline_cuts: Texts | None = None
    """The first layer of each stage after the first, such as 12, vision.16 or audio.8 (default: balanced by cost)."""
    sequence_parallel: bool = False
    """Split the activations between TP layers by token. It is always on for a model with experts."""
    scoring_layout: Annotated[Texts, AfterValidator(_as_sizes)] | None = Field(None, title="NAME=SIZE")
    """The layout of --teacher, --reference-model or a reward model, such as tp=4 ep=8 (default: the fastest that
    fits)."""
    distributed_optimizer: bool = True
    """Split optimizer state over the DP replicas."""
    overlap_grad_reduce: Literal["auto", "on", "off"] = "auto"
    """Reduce gradients over DP during backward; auto does so on CUDA."""
    recompute: bool = False
    """Keep only each layer's input, and compute the layer again in backward (gradient checkpointing)."""
    recompute_layers: PositiveInt | None = None
    """Recompute only the first N decoder layers of each pipeline stage. It implies --recompute."""
    selective_recompute: Literal["auto", "on", "off"] = "auto"
    """Compute the outputs of norms and activations again in backward; auto does so if the job needs it to fit."""
    micro_batch_size: PositiveInt | None = None
    """Samples or pairs in a microbatch (default: as many as fit --micro-batch-tokens)."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in a microbatch (default: what a GPU's free memory holds, or 1024 on a CPU; fewer to fill a pipeline)."""
    batch_form: Literal["packed", "stacked"] = "packed"
    """One token stream with each prompt once, or padded rows under a mask."""
    kernels: Literal["auto", "torch"] = "auto"
    """The fastest kernels that launch here, or only those that come with torch."""
    threads: PositiveInt | None = None
    """CPU threads for each rank (default: an equal share of the cores)."""

    @property
    def recomputes(self) -> bool:
        return self.recompute or self.recompute_layers is not None

    @property
    def scoring_sizes(self) -> dict[str, int] | None:
        """Return the parallel sizes that `--scoring-layout` asks for, with 1 for each that it leaves out."""
        if self.scoring_layout is None:
            return None
        return {"tp": 1, "pp": 1, "cp": 1, "ep": 1} | _read_sizes(self.scoring_layout)

    @property
    def replica_ranks(self) -> int:
        return self.tp * self.cp * self.pp

    @property
    def fewest_ranks(self) -> int:
        """Return the fewest ranks that run this layout. Experts are split over a stage's ranks in all replicas."""
        return lcm(self.tp * self.cp, self.ep) * self.pp

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if self.micro_batch_size:
            yield Unused("micro_batch_tokens", because="beside --micro-batch-size")
        if self.tp == 1:
            yield Unused("sequence_parallel", because="without --tp above 1")
        if self.pp == 1:
            yield Unused("virtual_stages", "pipeline_cuts", because="without --pp above 1")
