"""Define a prompt's row and an answer to it, as the sampler, the rewards and the commands exchange them."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from megatron_ext.data.samples import Dataset, Sample
from megatron_ext.util.files import JsonObject

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Answer:
    """An answer holds the tokens that the model drew after one prompt."""

    token_ids: list[int]  # with the end token, if the model reached one
    log_probs: list[float]  # of the logits over the temperature, or of the plain logits when greedy
    finish: Finish


@dataclass(frozen=True)
class PromptRow:
    """A prompt row holds what a row of the user's data says, apart from its tokens."""

    number: int  # from 1, through all the data's rows
    place: str  # `file:line`, for messages
    prompt: list[JsonObject] | str  # the turns before the answer in OpenAI's form, or plain text
    tools: list[JsonObject] | None
    # The row's own last answer as an assistant turn, which is left out of the prompt.
    reference: JsonObject | None
    # The row's other columns. `solution` is the row's column of that name, or else the text of `reference`.
    columns: JsonObject
    # What a row of training data needs, besides the turns and tools, to give the same prompt.
    settings: JsonObject = field(default_factory=dict)
    is_continued: bool = False  # whether the prompt is plain text, which the model goes on with


@dataclass(frozen=True)
class Answered:
    """An `Answered` joins a row to its answers, each as tokens and as a parsed assistant turn."""

    row: PromptRow
    answers: list[Answer]
    messages: list[JsonObject]  # with `content`, and any `reasoning_content` and `tool_calls`


class Prompts(Dataset, Protocol):
    """Prompts are a dataset whose samples end where the model starts to answer, and train no token."""

    def __getitem__(self, index: int) -> Sample: ...

    def row(self, index: int) -> PromptRow: ...
