"""Define the options that say how answers are rewarded."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, PositiveFloat, model_validator

from megatron_ext.options.base import OptionError, Options, Unused, as_list
from megatron_ext.options.code import as_code
from megatron_ext.util.user_code import UserCode

BuiltInName = Literal["exact_match", "final_number", "math", "json", "tool_calls"]
BUILT_IN_NAMES: tuple[str, ...] = get_args(BuiltInName)
REWARD_FORMS = f"{', '.join(BUILT_IN_NAMES)}, FILE.py:FUNCTION, or a reward model's folder or hub name"


def _as_reward(value: object) -> str | UserCode:
    if value is None or type(value) in (int, float, bool, list, dict) or value == "":  # as YAML gives them
        raise ValueError(f"give one of {REWARD_FORMS}")
    if not isinstance(value, str | os.PathLike):
        if not (callable(value) or isinstance(value, UserCode)):
            raise ValueError(f"give a function, or one of {REWARD_FORMS}")
        return as_code(value)
    text = str(value)
    if (".py:" in text or text.endswith(".py")) and not os.path.isdir(text):
        return as_code(text)
    if isinstance(value, os.PathLike) and text in BUILT_IN_NAMES:  # a path always means a folder
        return os.path.join(os.curdir, text)
    return text


Reward = Annotated[str | UserCode, PlainValidator(_as_reward), PlainSerializer(str)]


def _name_of(reward: str | UserCode) -> str:
    if isinstance(reward, UserCode):
        return reward.name.strip("<>") or "function"
    return Path(os.path.abspath(reward)).name


class RewardOptions(Options):
    title = "Rewards"

    reward: Annotated[list[Reward], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """What judges an answer: exact_match, final_number, math, json, tool_calls, FILE.py:FUNCTION (called as TRL calls
    it), or a reward model. Several are added up."""
    reward_weights: Annotated[list[float], BeforeValidator(as_list)] | None = Field(None, title="WEIGHT")
    """The weight of each --reward in that sum (default: 1 for each)."""
    reward_timeout: PositiveFloat = 300.0
    """Seconds that one call of a reward function may take. A call has whole rows, and about 64 answers."""

    @property
    def reward_names(self) -> list[str]:
        """Return each reward's name in results. A name that is taken already gets a number."""
        names: list[str] = []
        for reward in self.reward or ():
            name = _name_of(reward)
            count = 1
            while name in names:
                count += 1
                name = f"{_name_of(reward)}_{count}"
            names.append(name)
        return names

    @property
    def reward_models(self) -> list[str]:
        """Return the rewards that name a model."""
        return [each for each in self.reward or () if isinstance(each, str) and each not in BUILT_IN_NAMES]

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if not self.reward:
            yield Unused("reward_weights", "reward_timeout", because="without --reward")
        elif not any(isinstance(reward, UserCode) for reward in self.reward):
            yield Unused("reward_timeout", because="unless --reward names a function of yours")

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.reward and self.reward_weights is not None and len(self.reward_weights) != len(self.reward):
            problem = (
                f"--reward-weights has {len(self.reward_weights)} weight(s) for {len(self.reward)} reward(s)"
            )
            raise OptionError(problem, "give one for each --reward, in their order", "reward_weights")
        return self
