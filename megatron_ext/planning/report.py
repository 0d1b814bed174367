"""Put estimates into words, a table, JSON, and options and commands that a user can type."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from megatron_ext.data.report import count_of
from megatron_ext.job.job import Job
from megatron_ext.job.model_plan import Sizing
from megatron_ext.kernel_checks.cases import cases_of
from megatron_ext.kernel_checks.recurrent_cases import DELTA_RULE
from megatron_ext.options.base import flags
from megatron_ext.options.job import JobOptions
from megatron_ext.planning.cards import LAUNCH_SECONDS, NETWORK_BANDWIDTH, cluster_of
from megatron_ext.planning.estimate import Estimate, estimate
from megatron_ext.planning.generation import GenerationEstimate
from megatron_ext.planning.memory import PROCESS_BYTES
from megatron_ext.planning.scoring import estimate_scoring
from megatron_ext.planning.search import search
from megatron_ext.planning.workload import Candidate, Workload
from megatron_ext.util.files import JsonObject

_AXES = ("tp", "pp", "cp", "ep", "dp")


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.3g} s"


def in_gb(sizes: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {size / 1e9:.1f}" for name, size in sizes.items())


def _recomputation(estimate: Estimate) -> str:
    share = estimate.recomputed_share
    if share == 0:
        return "selective" if estimate.sizing.selective_recompute else "no"
    return "yes" if share == 1 else f"{share:.0%}"


def _row(estimate: Estimate, shown: Sequence[Estimate]) -> dict[str, object]:
    layout = estimate.layout
    row: dict[str, object] = {"TP": layout.tp, "PP": layout.pp, "DP": layout.dp}
    for axis in ("cp", "ep"):
        if any(getattr(other.layout, axis) > 1 for other in shown):
            row[axis.upper()] = getattr(layout, axis)
    row["recompute"] = _recomputation(estimate)
    if any(other.offload_optimizer for other in shown):
        row["offload"] = "yes" if estimate.offload_optimizer else "no"
    row["microbatch"] = f"{estimate.microbatch_tokens:,}"
    if estimate.generation:
        row["cache"] = f"{estimate.generation.cache.tokens:,}"
    return row | {
        "GPU GB": f"{max(estimate.peak, estimate.traced_peak or 0) / 1e9:.1f}",
        "host GB": f"{estimate.host_bytes / 1e9:.0f}",
        "bubble": f"{estimate.step.bubble:.0%}",
        "step": duration(estimate.step.seconds),
        "run": duration(estimate.run_seconds),
        "fits": "yes" if estimate.fits else "no",
    }


def table(shown: Sequence[Estimate]) -> list[str]:
    rows = [_row(estimate, shown) for estimate in shown]
    columns = [[name, *(str(row[name]) for row in rows)] for name in rows[0]]
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(cells) for cells in zip(*aligned, strict=True)]


def _generation_details(generation: GenerationEstimate) -> list[str]:
    cache = generation.cache
    lines = [
        f"GB while it generates: {in_gb(cache.parts)}",
        f"A replica's cache holds {cache.tokens:,} tokens, of up to {count_of(cache.sequences, 'sequence')} at a "
        f"time; the longest can have {cache.longest:,}",
    ]
    if generation.reward_model:
        lines.append(f"The reward model scores beside the policy, at {generation.reward_model.layout}")
    return lines


def details(estimate: Estimate) -> list[str]:
    """Say where one layout's memory goes."""
    lines = [
        f"GB on the fullest GPU in each phase: {in_gb(estimate.phases)}",
        f"GB at the peak of a step: {in_gb(estimate.memory.step_parts)}",
    ]
    if estimate.scoring:
        seconds = duration(estimate.scoring_seconds)
        lines.append(f"The second model scores first, at {estimate.scoring.layout}, in {seconds}")
    if estimate.generation:
        lines += _generation_details(estimate.generation)
    return lines


def assumptions(work: Workload, best: Estimate) -> list[str]:
    """List what a plan's figures take for granted, each as a sentence."""
    job = work.job
    card = best.cluster.card
    rates = card.rates
    found = [
        f"Times are estimates, without loading, saving and validation. They take {card.name} matmuls at "
        f"{rates.matmul / 1e12:.0f} TFLOP/s, attention at {rates.attention / 1e12:.0f}, memory at "
        f"{rates.memory / 1e9:,.0f} GB/s, links at {rates.link / 1e9:.0f} GB/s within a node and "
        f"{NETWORK_BANDWIDTH / 1e9:.0f} between nodes, and {LAUNCH_SECONDS * 1e6:.0f} µs for a launch.",
        f"Each rank takes {PROCESS_BYTES / 1e9:.0f} GB of the host for Python, libraries and batches.",
    ]
    if job.options.data:
        found.append(
            f"{len(work.steps)} of the {best.steps:,} steps stand for the run, with its longest sample. Samples "
            "share no prefix with each other."
        )
    else:
        found.append(
            f"Without --data, the run is {best.steps:,} step(s) of text. Every sample fills --max-length, and all of "
            "it is trained."
        )
    if best.generation:
        found.append("Times also leave out writing answers and rewarding them.")
    if job.options.reward and not job.options.data:
        found.append("Validation has at least --max-sequences prompts, and each fills --max-length.")
    if work.spec.decoder.experts:
        found.append("Tokens spread evenly over the experts. A rank with busier experts needs more.")
    if DELTA_RULE in cases_of(work.spec, None):
        found.append("Gated DeltaNet runs on flash-linear-attention. Without it, it takes much longer.")
    if job.options.transformer_engine or job.options.fp8:
        found.append("Transformer Engine's layers count as plain ones, without FP8's copies or its speed.")
    return found


def _generation_record(generation: GenerationEstimate) -> JsonObject:
    cache = generation.cache
    found: JsonObject = {
        "generation_gb": {part: size / 1e9 for part, size in cache.parts.items()},
        "cache_tokens": cache.tokens,
        "cache_sequences": cache.sequences,
        "longest_sequence": cache.longest,
    }
    if generation.reward_model:
        found["reward_layout"] = {axis: getattr(generation.reward_model.layout, axis) for axis in _AXES}
    return found


def record(estimate: Estimate) -> JsonObject:
    """Return one layout as `--json` prints it."""
    layout = estimate.layout
    found: JsonObject = {
        **{axis: getattr(layout, axis) for axis in (*_AXES, "virtual_stages")},
        "sequence_parallel": layout.sequence_parallel,
        "recompute": estimate.recompute,
        "selective_recompute": estimate.sizing.selective_recompute,
        "offload_optimizer": estimate.offload_optimizer,
        "microbatch_tokens": estimate.microbatch_tokens,
        "peak_gb": estimate.peak / 1e9,
        "fits": estimate.fits,
        "phases_gb": {phase: size / 1e9 for phase, size in estimate.phases.items()},
        "step_gb": {part: size / 1e9 for part, size in estimate.memory.step_parts.items()},
        "host_gb": estimate.host_bytes / 1e9,
        "bubble": estimate.step.bubble,
        "step_seconds": estimate.step.seconds,
        "run_seconds": estimate.run_seconds,
    }
    if estimate.scoring:
        found["scoring_layout"] = {axis: getattr(estimate.scoring.layout, axis) for axis in _AXES}
    if estimate.generation:
        found |= _generation_record(estimate.generation)
    if estimate.traced_peak is not None:
        found["traced_peak_gb"] = estimate.traced_peak / 1e9
    return found


def _train_flags(options: Mapping[str, object]) -> list[str]:
    """Return the flags of `train` for some options. A switch that is off by default has no --no- form."""
    fields = JobOptions.model_fields
    return flags({name: x for name, x in options.items() if x is not False or fields[name].default})


def train_command(options: JobOptions, best: Estimate) -> str:
    """Return the command that trains with the user's options, in an estimate's layout."""
    given = options.model_dump(mode="json", include=options.model_fields_set & JobOptions.model_fields.keys())
    gpus = best.layout.ranks
    per_node = best.cluster.per_node
    required = {"task": options.task, "model": options.model, "data": "DATA", "output": "OUTPUT"}
    values = required | given | best.options
    if gpus <= per_node:
        return shlex.join(["megatron-ext", "train", *_train_flags(values | {"nproc": gpus})])
    nodes = f"--nnodes {gpus // per_node} --nproc-per-node {per_node} "
    nodes += '--node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR"'
    return f"torchrun {nodes} -m megatron_ext train {shlex.join(_train_flags(values | {'nproc': None}))}"


def memory_advice(job: Job, sizing: Sizing | None) -> str:
    """Say what a job that ran out of memory needs, and what would fit. `sizing` is None until it is chosen."""
    cluster = cluster_of(job.hardware, job.layout.ranks)
    now = estimate(Candidate.as_given(Workload(replace(job, sizing=sizing))), cluster).memory
    parts = in_gb(now.step_parts)
    lines = [f"This layout needs about {now.peak / 1e9:.1f} GB on its fullest rank ({parts})."]
    if job.second_model and sizing is None:  # it may have been the second model that did not fit
        scoring = estimate_scoring(Candidate.as_given(Workload(job, scored=job.second_model)), cluster)
        lines.append(
            f"Before that, the second model needs about {scoring.peak / 1e9:.1f} GB at {scoring.layout}; "
            "--scoring-layout splits it in another way."
        )
    free = job.options.changed(pipeline_cuts=None, virtual_stages=1, recompute_layers=None)
    others = search(Workload(job), free, cluster, ())
    best = next((other for other in others if other.fits and other.peak < 0.95 * now.peak), None)
    if best:
        undone = {name: 1 for name in ("cp", "ep") if getattr(job.layout, name) > 1}
        words = " ".join(_train_flags(undone | best.options))
        if job.options.recompute_layers:
            words += " (without --recompute-layers)"
        if job.options.gradient_accumulation and best.layout.dp != job.layout.dp:
            option, size = job.options.global_batch
            words += f" (with {option} {size} in place of --gradient-accumulation)"
        lines.append(f"On the same ranks, {words} needs about {best.peak / 1e9:.1f} GB.")
    lines.append(
        "A lower --micro-batch-tokens or --max-length, --selective-recompute on, --recompute, --lora-rank and "
        "--quantize all save memory; `megatron-ext plan` compares the layouts."
    )
    return "\n".join(lines)
