"""Resolve `--reward` before any rank starts, and refuse whatever would fail once answers are written."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from difflib import get_close_matches

from megatron_ext.data.prompts.rows import Prompts
from megatron_ext.generation.rewards.built_in import BUILT_INS
from megatron_ext.generation.rewards.completions import columns_of
from megatron_ext.generation.rewards.functions import Functions, check_signature
from megatron_ext.generation.rewards.model import RewardModel, open_reward_model
from megatron_ext.hub.models import hub_name
from megatron_ext.job.job import Job
from megatron_ext.options.rewards import BUILT_IN_NAMES, REWARD_FORMS, RewardOptions
from megatron_ext.util import progress
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError
from megatron_ext.util.text import quote
from megatron_ext.util.user_code import UserCode


@dataclass(frozen=True)
class RewardPlan:
    """A reward plan holds all that the ranks need to reward answers. Each mapping is by the rewards' names."""

    names: list[str]  # in the order of --reward
    weights: list[float]
    built_ins: Mapping[str, str]  # to a key of `BUILT_INS`
    functions: Mapping[str, UserCode]
    models: Mapping[str, RewardModel]
    columns: list[str]  # that functions are given: those in which any row has a value
    seconds: float  # for one call of a function
    digest: str  # of the rewards' code, models and weights, which stays the same if their files move

    @property
    def has_models(self) -> bool:
        return bool(self.models)

    def total(self, values: Mapping[str, float | None]) -> float | None:
        """Return the weighted sum of an answer's rewards. As in TRL, a None is left out, and only Nones give None."""
        given = zip(self.weights, (values[name] for name in self.names), strict=True)
        terms = [weight * value for weight, value in given if value is not None]
        return sum(terms) if terms else None


def _check_rows(prompts: Prompts | None, built_ins: set[str]) -> list[str]:
    """Refuse a row that lacks what a built-in reward compares answers with, and return the data's columns."""
    rewards = {name: BUILT_INS[name]() for name in sorted(built_ins)}
    for reward in rewards.values():
        reward.check_usable()
    if prompts is None:
        return []
    columns: dict[str, None] = {}
    with progress.track("Checking rows for the rewards", len(prompts)) as advance:
        for row in map(prompts.row, range(len(prompts))):
            columns |= dict.fromkeys(name for name, value in columns_of(row).items() if value is not None)
            for name, reward in rewards.items():
                try:
                    reward.expected(row)
                except InputError as error:
                    others = ", ".join(map(quote, sorted(row.columns.keys() - {"solution"})))
                    known = f" (its other columns are {others})" if others else ""
                    problem = f"{row.place}: --reward {name} cannot judge this row: {error.problem}{known}"
                    raise InputError(problem, error.advice) from None
            advance(1)
    return list(columns)


def _check_names_a_model(name: str) -> None:
    if os.path.exists(os.path.expanduser(name)) or hub_name(name):
        return
    close = get_close_matches(name.replace("-", "_").lower(), BUILT_IN_NAMES, n=1)
    advice = f"did you mean {close[0]}?" if close else f"give one of {REWARD_FORMS}"
    raise InputError(f"--reward {quote(name)} is no built-in reward, folder or hub name", advice)


def open_rewards(
    options: RewardOptions, job: Job, prompts: Prompts | None, max_new_tokens: int
) -> RewardPlan | None:
    """Check the rewards against the prompts that will be answered, and open any models. Return None without any.

    Only `plan` may have no prompts.
    """
    if not options.reward:
        return None
    for name in options.reward_models:
        _check_names_a_model(name)
    named = dict(zip(options.reward_names, options.reward, strict=True))
    codes = {name: each for name, each in named.items() if isinstance(each, UserCode)}
    texts = {name: each for name, each in named.items() if isinstance(each, str)}
    built_ins = {name: text for name, text in texts.items() if text in BUILT_INS}
    columns = _check_rows(prompts, set(built_ins.values()))

    if codes:
        functions = Functions(codes, options.reward_timeout, job.options.timeout)
        with closing(functions), progress.waiting_for("the reward functions to load"):
            signatures = functions.load()
        if prompts is not None:
            for name, signature in signatures.items():
                check_signature(codes[name], signature, columns)

    models = {}
    for name in (name for name in texts if name not in built_ins):
        try:
            models[name] = open_reward_model(texts[name], job, prompts, max_new_tokens)
        except InputError as error:
            raise InputError(f"--reward {texts[name]}: {error.problem}", error.advice) from None
    weights = options.reward_weights or [1.0] * len(named)
    parts = built_ins | {name: code.digest() for name, code in codes.items()}
    parts |= {name: model.digest for name, model in models.items()}
    whole = digest([[parts[name], float(weight)] for name, weight in zip(named, weights, strict=True)])
    return RewardPlan(list(named), weights, built_ins, codes, models, columns, options.reward_timeout, whole)
