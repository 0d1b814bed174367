"""Define the `plan` command."""

import textwrap
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import numpy as np

from megatron_ext.data.read.stored_rows import with_rows_stored
from megatron_ext.generation.preparing import plan_generation
from megatron_ext.generation.rewards.plan import open_rewards
from megatron_ext.hub.models import model_folder
from megatron_ext.job.job import Job, prepare_job, settle_options
from megatron_ext.job.starting_weights import spec_for
from megatron_ext.objectives import objective_for
from megatron_ext.options.base import dropping_lenient
from megatron_ext.options.commands.plan import PlanOptions
from megatron_ext.parallel.hardware import detect
from megatron_ext.planning import report
from megatron_ext.planning.cache import check_cache_tokens, context_length
from megatron_ext.planning.cards import Cluster, card_of, find_card
from megatron_ext.planning.estimate import Estimate
from megatron_ext.planning.generation import Generation, PromptSet
from megatron_ext.planning.scoring import estimate_scoring
from megatron_ext.planning.search import legal_options, search
from megatron_ext.planning.sizing import USABLE
from megatron_ext.planning.workload import Candidate, Workload
from megatron_ext.scores.opening import with_second_model
from megatron_ext.tracing.launch import Trace, check_can_trace, trace
from megatron_ext.training.best_metric import check_best_by
from megatron_ext.training.checkpointing.room import needed_bytes
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.machine import memory_bytes

_LINE = 110


@dataclass(frozen=True)
class Plan:
    """A plan holds a job's estimates in each layout, and its `str()` is their table."""

    estimates: tuple[Estimate, ...]  # those that fit come first, fastest first
    command: str | None  # trains with the recommended layout; None if no layout fits
    shown: int  # in the table
    disk_bytes: dict[str, float]  # in the output folder, and in each node's cache
    assumptions: list[str]
    traces: dict[str, Trace]  # of the model that trains, and of a second model

    @property
    def recommended(self) -> Estimate | None:
        return self.estimates[0] if self.estimates[0].fits else None

    @property
    def obstacle(self) -> str:
        """Say what to change if no layout fits."""
        least = self.estimates[0]
        usable = USABLE * least.cluster.card.total_bytes
        peaks = [scoring.peak for scoring in (least.scoring, self.traces.get("scoring")) if scoring]
        second = max(peaks, default=0)
        if second > usable:
            return f"the second model needs {second / 1e9:.1f} GB on each GPU; add GPUs"
        hosts = [estimate.host_bytes for estimate in self.estimates if estimate.fits_gpus]
        if hosts:
            return f"each node's host needs {min(hosts) / 1e9:.0f} GB; add nodes, or use --lora-rank"
        if least.generation and least.memory.peak <= usable:
            phases = least.generation.phases
            if phases["generation"] > usable:
                return (
                    f"answering the longest prompt, with up to {least.generation.cache.longest:,} tokens in the "
                    f"cache, needs {phases['generation'] / 1e9:.1f} GB on a GPU; lower --max-new-tokens or "
                    "--max-sequences, or add GPUs"
                )
            if phases.get("rewards", 0) > usable:
                return f"the reward model and the policy need {phases['rewards'] / 1e9:.1f} GB on a GPU; add GPUs"
        return "add GPUs, lower --max-length or --micro-batch-tokens, or use --lora-rank"

    def as_json(self) -> JsonObject:
        cluster = self.estimates[0].cluster
        return {
            "gpus": cluster.count,
            "gpu_type": cluster.card.name,
            "gpu_gb": cluster.card.total_bytes / 1e9,
            "usable_gb": USABLE * cluster.card.total_bytes / 1e9,
            "host_gb": None if cluster.host_bytes == inf else cluster.host_bytes / 1e9,
            "disk_gb": {place: size / 1e9 for place, size in self.disk_bytes.items()},
            "layouts": list(map(report.record, self.estimates)),
            "recommended": report.record(self.recommended) if self.recommended else None,
            "command": self.command,
            "assumptions": self.assumptions,
            "traces": {model: traced.as_json() for model, traced in self.traces.items()},
        }

    def __str__(self) -> str:
        best = self.estimates[0]
        cluster = best.cluster
        size = cluster.card.total_bytes / 1e9
        title = f"{cluster.count} x {cluster.card.name}: a layout fits within {USABLE * size:.1f} of its {size:.1f} GB"
        if cluster.host_bytes < inf:
            title += f", and {cluster.host_bytes / 1e9:.0f} GB of each node's host"
        lines = [title, *report.table(self.estimates[: self.shown])]
        if len(self.estimates) > self.shown:
            lines.append(f"and {len(self.estimates) - self.shown} more, which --show or --json lists")
        lines += ["", f"{'Recommended' if best.fits else 'Smallest'}: {best.layout}", *report.details(best)]
        lines.append(f"GB of disk: {report.in_gb(self.disk_bytes)}")
        for model, traced in self.traces.items():
            lines += ["", *traced.lines(f"Trace of the {model} model")]
        lines += ["", "Assumptions:"]
        for sentence in self.assumptions:
            lines += textwrap.wrap(sentence, _LINE, initial_indent="- ", subsequent_indent="  ")
        return "\n".join([*lines, "", self.command] if self.command else lines)


def _cluster(options: PlanOptions) -> Cluster:
    """Describe the cluster by the options. This machine's GPUs, if it has any, fill in what they leave open."""
    here = detect()
    present = here.gpus()
    gpus = options.gpus or options.nproc or present
    if not gpus:
        raise InputError("this machine has no GPU; say how many the job will have with --gpus")
    per_node = options.gpus_per_node
    if gpus > per_node and gpus % per_node:
        raise InputError(f"--gpus {gpus} does not fill nodes of {per_node}; set --gpus-per-node")
    card = find_card(options.gpu_type, options.gpu_memory)
    host_bytes = inf
    if present and not (options.gpu_type or options.gpu_memory):
        card = card_of(here)
        if present >= min(gpus, per_node):
            host_bytes = memory_bytes()
    if options.host_memory:
        host_bytes = options.host_memory * 1e9
    return Cluster(card=card, count=gpus, per_node=per_node, host_bytes=host_bytes)


def _with_one_batch_size(options: PlanOptions, cluster: Cluster) -> PlanOptions:
    """Fix the global batch size that `train` would take, so that every layout listed trains the same."""
    options = settle_options(options.changed(nproc=None), cluster, runs_here=False)
    if not options.gradient_accumulation:
        return options
    size_flag, size = options.global_batch
    progress.say(f"Every layout below keeps that size, so the command gives it as {size_flag}")
    name = "global_batch_tokens" if options.global_batch_tokens else "global_batch_size"
    return options.settled({"gradient_accumulation": None, name: size})


def _planned_job(options: PlanOptions, cluster: Cluster) -> Job:
    """Prepare a job as `train` would, in the first legal layout and without its weights."""
    spec = spec_for(objective_for(options), model_folder(options.model, weights=False))
    legal = (changed for changed, _ in legal_options(options, spec, cluster, options.model_fields_set))
    first = next(legal, options)  # if there is none, preparing the layout as given says why
    job = with_second_model(prepare_job(first, cluster, reads_weights=False))
    if options.data:
        job.objective.check_trainable(job.data.train, job.options.global_batch_size)
        check_best_by(job)
    return job


def _generation(job: Job) -> Generation | None:
    """Open a job's prompts and rewards as `train` would. Without data, validation's prompts fill --max-length."""
    options = job.options
    sampling = options.sampling
    context = context_length(job.policy)
    planned = plan_generation(job)
    prompt_sets = []
    for prompts in planned.samples.parts if planned.samples else ():
        prompt_sets.append(PromptSet(sampling.changed(answers=1), prompts.lengths(np.arange(len(prompts)))))
    rewards = None
    if planned.held_out:
        rewards = planned.held_out.rewards
        prompts = planned.held_out.prompts
        prompt_sets.append(PromptSet(sampling, prompts.lengths(np.arange(len(prompts)))))
    elif options.reward:
        rewards = open_rewards(options, job, None, sampling.max_new_tokens)
        length = min(options.max_length or context, context - 1)
        prompt_sets.append(PromptSet(sampling, np.full(sampling.max_sequences, length)))
        check_cache_tokens(*prompt_sets[-1], context, job.hardware.page_size)
    if not prompt_sets:
        return None
    models = rewards.models.values() if rewards else ()
    return Generation(prompt_sets, [Workload(model.job(job), scored=model.plan) for model in models])


def _traced(work: Workload, second: Candidate | None, found: list[Estimate]) -> dict[str, Trace]:
    """Simulate a rank of each layout that fits, best first, until one still fits. Update the estimates in place."""
    traces = {}
    best = found[0]
    if second and best.scoring and best.fits:
        traces["scoring"] = trace(second, best.scoring.sizing, int(np.argmax(best.scoring.peaks)))
        if traces["scoring"].peak > USABLE * best.cluster.card.total_bytes:  # then no layout fits
            found[:] = [replace(estimate, traced_peak=traces["scoring"].peak) for estimate in found]
    for place, estimate in enumerate(each for each in found if each.fits):
        candidate = Candidate.of(work, work.job.options.changed(**estimate.settings), estimate.layout)
        traces["training"] = trace(candidate, estimate.sizing, estimate.ranks.index(estimate.memory))
        found[place] = replace(estimate, traced_peak=max(traced.peak for traced in traces.values()))
        if found[place].fits:
            break
    found.sort(key=lambda estimate: estimate.order)
    return traces


def plan(config: str | Path | None = None, **options: object) -> Plan:
    """Estimate a job's memory and time in each legal layout. It takes the options of `train`, and reads no weights."""
    settings = PlanOptions.load(config, with_rows_stored(options))
    cluster = _cluster(settings)
    settings = _with_one_batch_size(settings, cluster)
    job = dropping_lenient(settings, lambda kept: _planned_job(kept, cluster))
    # Preparing the job has dropped another tool's options that this model has no use for.
    settings = settings.without(*settings.model_fields_set - job.options.model_fields_set)
    if settings.trace:
        check_can_trace(job)
    work = Workload(job)
    second = Candidate.as_given(Workload(job, scored=job.second_model)) if job.second_model else None
    scoring = estimate_scoring(second, cluster) if second else None
    found = search(work, settings, cluster, settings.model_fields_set, scoring, _generation(job))
    traces = _traced(work, second, found) if settings.trace else {}
    disk: dict[str, float] = {"output": needed_bytes(job, 0, 0)}
    if job.teacher:
        disk["cache"] = job.schedule.scored_steps * work.typical_step.targets * work.teacher_bytes_per_target
    command = report.train_command(settings, found[0]) if found[0].fits else None
    return Plan(tuple(found), command, settings.show, disk, report.assumptions(work, found[0]), traces)
