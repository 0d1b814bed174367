"""List the layouts in which a teacher or a reference model can score, estimate them, and choose one."""

from contextlib import suppress
from dataclasses import dataclass, replace

from megatron_ext.job.job import Job
from megatron_ext.job.layouts import legal_layouts
from megatron_ext.job.model_plan import ModelPlan, Sizing
from megatron_ext.models.cuts import stage_layers
from megatron_ext.models.spec import ModelSpec
from megatron_ext.parallel.layout import Layout
from megatron_ext.planning.cards import Cluster, cluster_of, gpus_per_node
from megatron_ext.planning.memory import scorer_peaks
from megatron_ext.planning.sizing import USABLE, expected_sizing
from megatron_ext.planning.timing import step_time
from megatron_ext.planning.workload import Candidate, Workload
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError

# In the order in which each size limits the next.
_RULES = {
    "tp": "divide the ranks, and the channels that TP splits (into multiples of 16, with --fp8)",
    "cp": "divide the ranks that TP leaves, and any recurrent heads that it leaves",
    "pp": "divide the ranks that TP and CP leave, and give each stage a layer",
    "ep": "divide the model's experts, if it has any, and the ranks of a pipeline stage",
}


def _as_asked(sizes: dict[str, int], legal: list[Layout]) -> Layout:
    """Return the layout with the sizes of `--scoring-layout`, or refuse the first that no legal layout has."""
    for name, rule in _RULES.items():
        usable = sorted({getattr(layout, name) for layout in legal})
        if sizes[name] not in usable:
            raise InputError(
                f"it cannot score with --scoring-layout {name}={sizes[name]} on {legal[0].ranks} rank(s), since "
                f"{name} must {rule}; use {' or '.join(f'{name}={size}' for size in usable)}"
            )
        legal = [layout for layout in legal if getattr(layout, name) == sizes[name]]
    return legal[0]


def _fit_for_fp8(spec: ModelSpec, layouts: list[Layout]) -> list[Layout]:
    spec.check_fp8(1)  # if the whole weights do not fit, no layout does
    usable = set()
    for tp in {layout.tp for layout in layouts}:
        with suppress(InputError):
            spec.check_fp8(tp)
            usable.add(tp)
    return [layout for layout in layouts if layout.tp in usable]


def scoring_layouts(job: Job, spec: ModelSpec) -> list[Layout]:
    """List the layouts for a teacher or reference model, nearest to the policy's first, or only `--scoring-layout`."""
    training = job.layout
    legal = legal_layouts(spec, training.ranks)
    if job.options.fp8:
        legal = _fit_for_fp8(spec, legal)
    if job.options.scoring_sizes:
        return [_as_asked(job.options.scoring_sizes, legal)]

    def distance(layout: Layout) -> tuple[int, int]:
        return sum(getattr(layout, name) != getattr(training, name) for name in _RULES), -layout.dp

    node = gpus_per_node(job.hardware, training.ranks)
    layouts = [layout for layout in legal if node % layout.tp == 0 or layout.tp == training.tp]
    layouts.sort(key=distance)
    nearest = layouts[0]
    if nearest.tp == training.tp and training.sequence_parallel:
        nearest = replace(nearest, sequence_parallel=True)
    if nearest.pp == training.pp and training.stages <= len(spec.units):
        nearest = replace(nearest, virtual_stages=training.virtual_stages)
    return layouts if nearest == layouts[0] else [nearest, *layouts]


@dataclass(frozen=True)
class ScoringEstimate:
    """A scoring estimate holds the memory and time of a teacher or a separate reference model in one layout."""

    layout: Layout
    sizing: Sizing
    peaks: list[float]  # the bytes on each pipeline rank's GPU
    seconds: float  # for a global batch

    @property
    def peak(self) -> float:
        return max(self.peaks)


def estimate_scoring(candidate: Candidate, cluster: Cluster, held: float = 0) -> ScoringEstimate:
    """Estimate a model that only scores. The policy's `held` bytes leave it less room, and are not in its peaks."""
    sizing = expected_sizing(candidate, cluster.card.total_bytes, held)
    time = step_time(candidate, cluster, sizing.tokens, selective=False, trains=False)
    return ScoringEstimate(candidate.layout, sizing, scorer_peaks(candidate, sizing), time.seconds)


def _placed(work: Workload, layout: Layout) -> Candidate:
    forward_costs = [cost / count for cost, count in zip(work.costs, work.passes, strict=True)]
    stages = stage_layers(forward_costs, layout.stages, units=work.spec.units)
    return Candidate(work, work.job.options, layout, stages)


def best_scoring(work: Workload, layouts: list[Layout], cluster: Cluster, held: float) -> ScoringEstimate:
    """Return the estimate of the fastest layout that fits beside `held` bytes, or else of the smallest."""

    def estimate(layout: Layout) -> ScoringEstimate:
        progress.tick()
        candidate = work.once(("placed", layout), lambda: _placed(work, layout))
        return work.once(("scoring", layout, held), lambda: estimate_scoring(candidate, cluster, held))

    estimates = []
    # CP saves no weights, so it is tried only if a sample is too long for every other layout.
    for uses_cp in (False, True):
        estimates += [estimate(layout) for layout in layouts if (layout.cp > 1) == uses_cp]
        fitting = [each for each in estimates if held + each.peak <= USABLE * cluster.card.total_bytes]
        if fitting:
            return min(fitting, key=lambda each: each.seconds)
    return min(estimates, key=lambda each: each.peak)


def in_best_layout(job: Job, model: ModelPlan, held: float = 0) -> ModelPlan:
    """Return a second model in the fastest layout that fits the GPUs, or else in the smallest.

    `held` is the bytes that the policy keeps on a GPU meanwhile. On a CPU the model gets the layout that is most like
    the policy's.
    """
    layouts = scoring_layouts(job, model.spec)
    work = Workload(job, scored=model)
    chosen = layouts[0]
    if len(layouts) > 1 and job.hardware.has_own_memory:
        chosen = best_scoring(work, layouts, cluster_of(job.hardware, job.layout.ranks), held).layout
    return replace(model, layout=chosen, stages=_placed(work, chosen).stages)
