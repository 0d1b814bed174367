"""List the legal layouts of a job on a cluster, and estimate them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from operator import attrgetter
from typing import TypeVar

from megatron_ext.job.layouts import check_layout, legal_layouts
from megatron_ext.models.spec import ModelSpec
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.layout import Layout
from megatron_ext.planning.cards import Cluster
from megatron_ext.planning.estimate import Estimate, estimate
from megatron_ext.planning.generation import Generation
from megatron_ext.planning.scoring import ScoringEstimate
from megatron_ext.planning.workload import Candidate, Workload
from megatron_ext.util.errors import InputError

_SHORTEST_CP_RUN = 8192  # tokens; with fewer for each rank, CP is tried only if nothing else fits
_Options = TypeVar("_Options", bound=JobOptions)


def legal_options(
    options: _Options, spec: ModelSpec, cluster: Cluster, fixed: Collection[str]
) -> Iterator[tuple[_Options, Layout]]:
    """Yield a job's options in each legal layout, with the layout. Options named in `fixed` keep their values."""
    recomputes = [True] if options.recompute_layers else [False, True]
    offloads = [False, True] if options.optimizer == "torch" else [False]
    if "recompute" in fixed:
        recomputes = [options.recompute]
    if "offload_optimizer" in fixed:
        offloads = [options.offload_optimizer]
    for layout in legal_layouts(spec, cluster.count):
        sizes = {"tp": layout.tp, "cp": layout.cp, "pp": layout.pp, "ep": layout.ep}
        if any(getattr(options, name) != size for name, size in sizes.items() if name in fixed):
            continue
        if min(cluster.count, cluster.per_node) % layout.tp and "tp" not in fixed:  # TP would span nodes
            continue
        by_token = layout.tp > 1 and (options.sequence_parallel or "sequence_parallel" not in fixed)
        placed = options.changed(**sizes, sequence_parallel=by_token)
        try:
            checked = check_layout(placed, spec, cluster.count)
        except InputError:  # another option, such as the batch size, rules the layout out
            continue
        for recompute, offload in product(recomputes, offloads):
            yield placed.changed(recompute=recompute, offload_optimizer=offload), checked


def search(
    work: Workload,
    options: JobOptions,
    cluster: Cluster,
    fixed: Collection[str],
    scoring: ScoringEstimate | None = None,
    generation: Generation | None = None,
) -> list[Estimate]:
    """Estimate each layout with its best EP, the best first. Options named in `fixed` keep their values.

    Offloading, and CP on short samples, are tried only if nothing else fits.
    """
    longest = max(int(step.lengths.max()) for step in work.steps)
    legal = list(legal_options(options, work.spec, cluster, fixed))

    def is_usual(choice: JobOptions) -> bool:
        splits_short_samples = choice.cp > 1 and longest < choice.cp * _SHORTEST_CP_RUN and "cp" not in fixed
        return not (splits_short_samples or (choice.offload_optimizer and "offload_optimizer" not in fixed))

    def estimates(usual: bool) -> list[Estimate]:
        alike = defaultdict(list)  # each list differs only in EP
        for choice, layout in legal:
            if is_usual(choice) == usual:
                key = replace(layout, ep=1), choice.recompute, choice.offload_optimizer
                alike[key].append(estimate(Candidate.of(work, choice, layout), cluster, scoring, generation))
        return [min(group, key=attrgetter("order")) for group in alike.values()]

    found = estimates(usual=True)
    if not any(each.fits for each in found):
        found += [each for each in estimates(usual=False) if each.fits_gpus or not found]
    return sorted(found, key=attrgetter("order"))
