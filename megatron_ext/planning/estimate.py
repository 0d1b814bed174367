"""Estimate what one layout of a job needs of a cluster, and how long the job takes there."""

from dataclasses import dataclass

from megatron_ext.job.model_plan import Sizing
from megatron_ext.parallel.layout import Layout
from megatron_ext.planning.cards import Cluster
from megatron_ext.planning.generation import Generation, GenerationEstimate, estimate_generation
from megatron_ext.planning.memory import RankMemory, node_host_bytes, rank_memories
from megatron_ext.planning.scoring import ScoringEstimate
from megatron_ext.planning.sizing import USABLE, expected_sizing
from megatron_ext.planning.timing import StepTime, step_time
from megatron_ext.planning.workload import Candidate


@dataclass(frozen=True)
class Estimate:
    """An estimate holds a job's memory and time in one layout."""

    layout: Layout
    recompute: bool
    recomputed_share: float  # of the model's layers
    offload_optimizer: bool
    sizing: Sizing
    microbatch_tokens: int  # of the largest
    ranks: list[RankMemory]  # by pipeline rank
    scoring: ScoringEstimate | None  # of a teacher or a separate reference model
    generation: GenerationEstimate | None  # if the job writes answers
    host_bytes: float  # of the fullest node
    step: StepTime
    scoring_seconds: float  # before the first step
    steps: int
    cluster: Cluster
    traced_peak: float | None = None

    @property
    def memory(self) -> RankMemory:
        """Return the memory of the fullest rank."""
        return max(self.ranks, key=lambda memory: memory.peak)

    @property
    def phases(self) -> dict[str, float]:
        """Return the most bytes on any GPU in each phase of the run."""
        phases = {name: max(rank.phases[name] for rank in self.ranks) for name in self.ranks[0].phases}
        if self.scoring:
            phases = {"scoring": self.scoring.peak} | phases
        if self.generation:
            phases |= self.generation.phases
        return phases

    @property
    def peak(self) -> float:
        return float(max(self.phases.values()))

    @property
    def fits_gpus(self) -> bool:
        return max(self.peak, self.traced_peak or 0) <= USABLE * self.cluster.card.total_bytes

    @property
    def fits(self) -> bool:
        return self.fits_gpus and self.host_bytes <= self.cluster.host_bytes

    @property
    def run_seconds(self) -> float:
        return self.scoring_seconds + self.steps * self.step.seconds

    @property
    def order(self) -> tuple[int, float, float]:
        """Return a sort key that puts layouts that fit first, by speed, and the others after them, by size."""
        if self.fits:
            return 0, self.run_seconds, self.peak
        generating = self.generation.phases.values() if self.generation else ()
        return 1, max([self.memory.peak, *generating]), self.run_seconds

    @property
    def settings(self) -> dict[str, int | bool]:
        """Return the value of each option that `plan` searches."""
        axes = {name: getattr(self.layout, name) for name in ("tp", "pp", "cp", "ep", "sequence_parallel")}
        return axes | {"recompute": self.recompute, "offload_optimizer": self.offload_optimizer}

    @property
    def options(self) -> dict[str, int | bool]:
        """Return the options that give `train` this layout, without CP and EP where they are 1."""
        return {name: value for name, value in self.settings.items() if name not in ("cp", "ep") or value > 1}


def estimate(
    candidate: Candidate,
    cluster: Cluster,
    scoring: ScoringEstimate | None = None,
    generation: Generation | None = None,
) -> Estimate:
    """Estimate a layout. `scoring` is the estimate of the job's teacher or separate reference model."""
    job = candidate.work.job
    sizing = job.sizing or expected_sizing(candidate, cluster.card.total_bytes)
    ranks = rank_memories(candidate, sizing)
    batch_seconds = scoring.seconds if scoring else 0.0
    if candidate.work.is_its_reference:
        batch_seconds = step_time(candidate, cluster, sizing.tokens, selective=False, trains=False).seconds
    generating = None
    if generation:
        generating = estimate_generation(
            generation, candidate, cluster, sizing, [rank.state for rank in ranks]
        )
    return Estimate(
        layout=candidate.layout,
        recompute=candidate.options.recomputes,
        recomputed_share=float(candidate.recomputed.mean()),
        offload_optimizer=candidate.options.offload_optimizer,
        sizing=sizing,
        microbatch_tokens=int(candidate.microbatches(sizing.tokens).tokens.max()),
        ranks=ranks,
        scoring=scoring,
        generation=generating,
        host_bytes=node_host_bytes(candidate.layout, ranks, cluster.per_node),
        step=step_time(candidate, cluster, sizing.tokens, selective=sizing.selective_recompute, trains=True),
        scoring_seconds=job.schedule.scored_steps * (1 + job.objective.side_passes) * batch_seconds,
        steps=job.schedule.steps,
        cluster=cluster,
    )
