"""Give answers and their rows the form in which TRL gives them to a reward."""

from collections.abc import Collection, Sequence
from copy import deepcopy

from megatron_ext.data.prompts.rows import Answered, PromptRow
from megatron_ext.data.tokenize.tokenizer import Tokenizer
from megatron_ext.generation.rewards.calling import LOGGERS, TrainerState
from megatron_ext.util.files import JsonObject

# Every call has these keywords, so a column of such a name is not passed.
KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", *LOGGERS)
_NOT_PASSED = ("prompt", "completion", *KEYWORDS)
Completion = str | list[JsonObject]  # plain text, or a list of one turn


def columns_of(row: PromptRow) -> JsonObject:
    """Return the values that a row gives to a reward function, apart from its prompt."""
    columns = {"tools": row.tools, "reference": row.reference, **row.columns}
    return {name: value for name, value in columns.items() if name not in _NOT_PASSED}


def written_texts(answered: Answered, tokenizer: Tokenizer) -> list[str]:
    """Return each answer's text as the model wrote it, with any reasoning and calls, but without special tokens."""
    return [tokenizer.decode(answer.token_ids, skip_special_tokens=True) for answer in answered.answers]


def completions_of(answered: Answered, tokenizer: Tokenizer) -> Sequence[Completion]:
    """Return a row's completions: texts after a plain prompt, and lists of one turn after a conversation.

    TRL takes reasoning and calls out of a turn's content only if there are tools, or if the tokenizer says how.
    Its format rewards rely on that, since they look for a think block in the content.
    """
    if isinstance(answered.row.prompt, str):
        return written_texts(answered, tokenizer)
    has_parser = any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema"))
    if answered.row.tools or has_parser:
        return [[message] for message in answered.messages]
    return [[{"role": "assistant", "content": text}] for text in written_texts(answered, tokenizer)]


def keywords_of(
    batch: Sequence[Answered], columns: Collection[str], tokenizer: Tokenizer, state: TrainerState
) -> JsonObject:
    """Return a reward function's arguments. A row that lacks one of the data's `columns` has None there."""
    rows = [answered.row for answered in batch for _ in answered.answers]
    values = [columns_of(row) for row in rows]
    return {
        # Copies, so that a function may append each completion to its prompt.
        "prompts": [deepcopy(row.prompt) for row in rows],
        "completions": [each for answered in batch for each in completions_of(answered, tokenizer)],
        "completion_ids": [answer.token_ids for answered in batch for answer in answered.answers],
        **{name: [deepcopy(row.get(name)) for row in values] for name in columns},
        "trainer_state": state,
    }
