"""Define what the process that has the terminal and rank 0 send each other. A token goes as a plain id."""

from enum import Enum
from typing import NamedTuple

from megatron_ext.data.prompts.rows import Finish, Prompts

POLL_SECONDS = 0.1


class Notice(Enum):
    READY = "the model is loaded"
    STOP = "end this answer"
    LEAVE = "end the chat"


class Question(NamedTuple):
    """A question holds the conversation so far as one prompt."""

    prompts: Prompts


class Ending(NamedTuple):
    """An ending follows an answer's last token."""

    finish: Finish | None  # None if the answer was interrupted or refused
    refusal: str | None = None
