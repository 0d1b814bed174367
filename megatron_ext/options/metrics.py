"""List the validation metrics that `--best-by` can follow, and say which way each is better.

A metric is named without `eval_`, and may end in `/ENTRY` for one entry of the validation data.
"""

from typing import Annotated

from pydantic import AfterValidator

_LOWER_IS_BETTER = ("loss", "sft_loss", "cut_short")
_HIGHER_IS_BETTER = ("exact", "token_accuracy", "accuracy", "margin", "chosen_log_prob", "reward")
ONE_REWARD = "reward_"  # and the reward's name
OF_GENERATED_ANSWERS = ("reward", "cut_short")  # besides each reward by name


def without_entry(metric: str) -> str:
    return metric.partition("/")[0]


def is_higher_better(metric: str) -> bool:
    return without_entry(metric) not in _LOWER_IS_BETTER


def needs_rewards(metric: str) -> bool:
    """Return True if a metric is of generated answers, which only a run with `--reward` has."""
    return without_entry(metric) in OF_GENERATED_ANSWERS or metric.startswith(ONE_REWARD)


def _as_metric(name: str) -> str:
    metric = name.removeprefix("eval_")
    known = (*_LOWER_IS_BETTER, *_HIGHER_IS_BETTER)
    if without_entry(metric) not in known and not metric.startswith(ONE_REWARD):
        raise ValueError(f"use one of {', '.join(known)} or {ONE_REWARD}NAME")
    return metric


Metric = Annotated[str, AfterValidator(_as_metric)]
