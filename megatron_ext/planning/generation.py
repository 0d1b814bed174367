"""Estimate what a job needs to write answers and to reward them, beside its weights, gradients and optimizer state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from megatron_ext.data.media.modalities import Ints
from megatron_ext.job.model_plan import Sizing
from megatron_ext.models.blocks.base import CacheSize
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.planning import cache
from megatron_ext.planning.cards import Cluster
from megatron_ext.planning.scoring import ScoringEstimate, best_scoring, scoring_layouts
from megatron_ext.planning.sizing import USABLE
from megatron_ext.planning.state import RankState
from megatron_ext.planning.workload import Candidate, Workload


class PromptSet(NamedTuple):
    """A prompt set holds the lengths of prompts that are answered with one cache, and how they are answered."""

    options: SamplingOptions
    lengths: Ints


@dataclass(frozen=True)
class Generation:
    """A generation holds what a job answers and what judges the answers, which no layout changes."""

    prompt_sets: Sequence[PromptSet]
    reward_models: Sequence[Workload]


@dataclass(frozen=True)
class CacheEstimate:
    """A cache estimate holds one replica's cache. If even the least that can finish does not fit, it is that one."""

    size: CacheSize
    longest: int  # the tokens of the longest prompt with its answer
    ranks: list[dict[str, float]]  # the bytes of each kind on each pipeline rank's GPU

    @property
    def tokens(self) -> int:
        return (self.size.pages - 1) * self.size.page_size

    @property
    def sequences(self) -> int:
        return self.size.slots - 1

    @property
    def parts(self) -> dict[str, float]:
        """Return the bytes of each kind on the fullest GPU."""
        return max(self.ranks, key=lambda parts: sum(parts.values()))

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class GenerationEstimate:
    """A generation estimate holds a layout's largest cache, and its largest reward model if it has any."""

    cache: CacheEstimate
    reward_model: ScoringEstimate | None
    held: float  # the policy's bytes on its fullest GPU, beside which the reward model scores

    @property
    def phases(self) -> dict[str, float]:
        phases = {"generation": self.cache.peak}
        if self.reward_model:
            phases["rewards"] = self.held + self.reward_model.peak
        return phases


def _cache_costs(candidate: Candidate) -> list[cache.CacheCost]:
    """Return what a cached token and a sequence take on each pipeline rank."""
    work = candidate.work
    layout = candidate.layout

    def of_rank(pp_rank: int) -> cache.CacheCost:
        stages = candidate.stages[pp_rank :: layout.pp]
        layers = [layer for units in stages for layer in work.spec.layers_in(units, "decoder")]
        return cache.CacheCost.of(work.spec.decoder, layout, layers, work.element_bytes)

    key = "cache", layout.tp, layout.cp, layout.pp, candidate.stages
    return work.once(key, lambda: list(map(of_rank, range(layout.pp))))


def _estimate_cache(
    candidate: Candidate, cluster: Cluster, sizing: Sizing, states: Sequence[RankState], prompts: PromptSet
) -> CacheEstimate:
    """Size a cache as the sampler does, by the memory that its ranks are expected to find free."""
    work = candidate.work
    context = cache.context_length(work.model)
    least = cache.least_size(*prompts, context, cluster.page_size)
    wanted = cache.wanted_size(*prompts, context, cluster.page_size)
    tokens = max(cache.prefill_tokens(candidate.options, sizing.tokens), int(prompts.lengths.max()))
    working = cache.working_bytes(work.model, candidate.layout, tokens, wanted.slots, work.element_bytes)

    room = USABLE * cluster.card.total_bytes - working
    costs = list(zip(_cache_costs(candidate), states, strict=True))
    fitted = [cost.fitted(wanted, least, room - state.on_device) for cost, state in costs]
    size = CacheSize(*map(min, zip(*fitted, strict=True)))
    if size.pages < least.pages or size.slots < least.slots:
        size = least
    ranks = [state.parts | {"cache": cost.total(size), "working": working} for cost, state in costs]
    return CacheEstimate(size, cache.longest_sequence(*prompts, context), ranks)


def estimate_generation(
    generation: Generation,
    candidate: Candidate,
    cluster: Cluster,
    sizing: Sizing,
    states: Sequence[RankState],
) -> GenerationEstimate:
    """Estimate a layout's generation. Only one cache or one reward model is on the GPUs at a time."""
    caches = [_estimate_cache(candidate, cluster, sizing, states, each) for each in generation.prompt_sets]
    held = max(state.on_device for state in states)
    job = replace(candidate.work.job, policy=replace(candidate.work.model, layout=candidate.layout))
    models = [
        best_scoring(work, scoring_layouts(job, work.spec), cluster, held)
        for work in generation.reward_models
    ]
    largest_model = max(models, key=lambda model: model.peak, default=None)
    return GenerationEstimate(max(caches, key=lambda each: each.peak), largest_model, held)
