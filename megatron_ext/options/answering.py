"""Define the options with which a run or `evaluate` has its model write answers, and judges them."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import BeforeValidator, Field, JsonValue

from megatron_ext.options.base import Text, Unused, as_list
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.options.rewards import RewardOptions

# The distillation loss has options of these names too, and in that task they are its own.
SHARED_WITH_LOSS = ("temperature", "top_k")


def _as_prompts(value: object) -> object:
    return [value] if isinstance(value, dict) else as_list(value)


SamplePrompts = Annotated[
    list[Text | dict[str, JsonValue]], BeforeValidator(_as_prompts), Field(min_length=1)
]


class AnsweringOptions(RewardOptions, SamplingOptions):
    title = "Generated answers"

    sample_prompts: SamplePrompts | None = Field(None, title="PROMPT")
    """Prompts to answer before and after training, for the report: texts, or data files whose rows may have tools,
    history and media."""

    @property
    def generates(self) -> bool:
        return bool(self.reward or self.sample_prompts)

    @property
    def loss_reads_temperature(self) -> bool:
        """Return True if `--temperature` and `--top-k` belong to the task's loss, so that answers are greedy."""
        return False

    @property
    def sampling(self) -> SamplingOptions:
        """Return how answers are drawn: greedily, unless a temperature is given."""
        values = {name: getattr(self, name) for name in SamplingOptions.model_fields}
        given = [] if self.loss_reads_temperature else self.given(*SHARED_WITH_LOSS)
        if "temperature" not in given:
            values["temperature"] = 0.0
        if "top_k" not in given:
            values["top_k"] = None
        return SamplingOptions.model_construct(**values)

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if not self.generates:
            names = [name for name in SamplingOptions.model_fields if name not in SHARED_WITH_LOSS]
            yield Unused(*names, because="without --reward or --sample-prompts")
            return
        if not self.reward:
            yield Unused("answers", because="without --reward")
        if self.loss_reads_temperature:
            yield Unused(
                "answers",
                "top_p",
                because="in a task whose loss reads --temperature, since it answers greedily",
            )
        elif not self.sampling.temperature:
            yield Unused(
                "answers", "top_p", "top_k", because="on greedy answers, without a --temperature above 0"
            )
