"""Define the options that say how answers are drawn from a model."""

from collections.abc import Iterator

from pydantic import Field, NonNegativeFloat, PositiveInt

from megatron_ext.options.base import Options, Unused


class SamplingOptions(Options):
    title = "Sampling"

    answers: PositiveInt = 1
    """Answers to each prompt."""
    max_new_tokens: PositiveInt = 1024
    """The most tokens in an answer. An answer also ends where the model's context does."""
    temperature: NonNegativeFloat = 1.0
    """Logits are divided by this before each draw; 0 always takes the likeliest token."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw only from the likeliest tokens whose probabilities add up to this."""
    top_k: PositiveInt | None = None
    """Draw only from this many of the likeliest tokens. It applies before --top-p."""
    max_sequences: PositiveInt = 256
    """The most answers that one replica writes at a time. It changes them only by rounding."""
    cache_tokens: PositiveInt | None = None
    """Tokens that one replica's cache holds (default: what the answers need, or what the free memory holds)."""

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if self.temperature == 0:
            yield Unused("top_p", "top_k", because="with --temperature 0")
