"""Check, before any rank starts, that a run's validations will have the metric that `--best-by` names."""

from megatron_ext.job.job import Job
from megatron_ext.options.metrics import OF_GENERATED_ANSWERS, ONE_REWARD, needs_rewards
from megatron_ext.util.errors import InputError


def _available(job: Job) -> list[str]:
    metrics = list(job.objective.ranking_metrics)
    if job.options.reward:
        metrics += [*OF_GENERATED_ANSWERS, *(ONE_REWARD + name for name in job.options.reward_names)]
    return metrics


def check_best_by(job: Job) -> None:
    options = job.options
    metric, slash, entry = options.best_by.partition("/")
    option = f"--best-by {options.best_by}"
    if not options.given("best_by"):
        option += ", with which the run began"
    available = _available(job)
    if metric not in available:
        advice = f"use one of {', '.join(available)}"
        if needs_rewards(metric) and not options.reward and not job.objective.is_classifier:
            advice = f"give --reward, or {advice}"
        raise InputError(f"{option}: this run's validation has no {metric}", advice)
    entries = list(dict.fromkeys(name for name, _ in job.data.held_out_sources))
    if slash and len(entries) == 1:
        raise InputError(f"{option}: the validation data has only one entry", f"use --best-by {metric}")
    if slash and entry not in entries:
        raise InputError(
            f"{option}: the validation data has no such entry", f"use one of {', '.join(entries)}"
        )
