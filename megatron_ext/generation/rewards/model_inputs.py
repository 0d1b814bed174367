"""Turn an answer and its prompt into a reward model's sample, with that model's own tokenizer, template and media."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from megatron_ext.data.media.modalities import Media
from megatron_ext.data.prompts.rows import PromptRow
from megatron_ext.data.records.parts import Message, media_in
from megatron_ext.data.report import InvalidRow
from megatron_ext.data.samples import Sample
from megatron_ext.data.tokenize.chat.turn_format import TurnFormat
from megatron_ext.data.tokenize.media.placeholders import MediaEncoder
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.data.tokenize.tokenizer import encode, vocabulary_fingerprint
from megatron_ext.families import read_media_format
from megatron_ext.generation.rewards.completions import Completion
from megatron_ext.job.media_limits import with_inherited_limits
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.objectives.reward import with_stand_in
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError


def _padding_id(model: ModelPlan) -> int | None:
    config = model.spec.config
    return (config.get("text_config") or config).get("pad_token_id", config.get("pad_token_id"))


class RewardEncoder:
    """A reward encoder tokenizes whole conversations for one reward model. It raises `InputError` for a bad one."""

    def __init__(self, model: ModelPlan) -> None:
        self._rows = model.spec.decoder.vocab_size
        self._padding = _padding_id(model)
        # A prompt's boxes are in the policy's coordinates already, as are those of its answers.
        self._options = with_inherited_limits(EncodingOptions().changed(box_frame="as-written"), model.folder)
        self._model = TargetModel(
            model.folder, read_media_format(model.folder, self._options), self._rows, None
        )
        self._tokenizer = self._model.tokenizer

    @property
    def fingerprint(self) -> str:
        media = self._model.media_format.compared() if self._model.media_format else None
        return digest([vocabulary_fingerprint(self._tokenizer), self._tokenizer.chat_template, str(media)])

    @cached_property
    def _turn_format(self) -> TurnFormat:
        def probe(messages: list[Message]) -> str:
            try:
                return self._tokenizer.apply_chat_template(messages, tokenize=False)
            except Exception:  # a template can raise anything
                return ""

        if not self._tokenizer.chat_template:
            raise InputError(
                "it is a conversation, and this model has no chat template", "give plain prompts"
            )
        return TurnFormat(probe, self._tokenizer.get_chat_template())

    @cached_property
    def _media_encoder(self) -> MediaEncoder:
        form = self._model.media_format
        assert form
        return MediaEncoder(self._tokenizer, form, self._options, self._model.processor_bos_ids())

    def _render(self, row: PromptRow, messages: list[Message]) -> str:
        turn_format = self._turn_format
        with suppress(InvalidRow):  # unlike a row of data, an answer may stop in the middle of its reasoning
            messages = turn_format.settled(messages)
        try:
            messages = turn_format.for_template(messages)
            return self._tokenizer.apply_chat_template(messages, tools=row.tools, tokenize=False)
        except Exception as error:  # a template can raise anything
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"this model's chat template fails on it ({cause})") from None

    def _text(self, row: PromptRow, turns: list[Message], answer: Message, written: str) -> str:
        """Render a conversation. If the template has no place for the answer's calls or reasoning, they stay text."""
        text = self._render(row, [*turns, answer])
        for part in ("tool_calls", "reasoning_content"):
            without = {key: value for key, value in answer.items() if key != part}
            if answer.get(part) and text == self._render(row, [*turns, without]):
                return self._render(row, [*turns, {"role": "assistant", "content": written}])
        return text

    def _measured(self, row: PromptRow, turns: list[Message]) -> tuple[list[Message], list[Media]]:
        """Return turns with media as this model's template takes them, and their items at this model's sizes."""
        kinds = self._model.media_format.tokens if self._model.media_format else ()
        for part in media_in(turns):
            if part["type"] not in kinds:
                raise InputError(f"it has {part['type']} input, which this model does not read")
        record, media = self._media_encoder.measured(
            row.settings | {"messages": turns}, Path(), lambda _: None
        )
        return self._media_encoder.for_template(record, media)["messages"], media

    def _tokens(
        self, row: PromptRow, completion: Completion, written: str
    ) -> tuple[list[int], tuple[Media, ...]]:
        if isinstance(row.prompt, str):
            if not row.is_continued:
                raise InputError(
                    "it has no turns, which this model's own template needs",
                    "give the data's files, and no shards or text with --sep-token",
                )
            return encode(self._tokenizer, row.prompt + written).ids, ()
        assert isinstance(completion, list)
        turns, media = self._measured(row, row.prompt) if media_in(row.prompt) else (row.prompt, [])
        ids = encode(self._tokenizer, self._text(row, turns, completion[0], written)).ids
        if not self._model.media_format:
            return ids, ()
        document = self._media_encoder.prompt_document(turns, ids, media)
        return list(document.ids), document.media

    def sample(self, row: PromptRow, completion: Completion, written: str) -> Sample:
        """Return a conversation up to its last token that is not padding, where Transformers reads the reward.

        `written` is the answer's text before it was parsed. The sample has a stand-in target after that token.
        """
        try:
            ids, media = self._tokens(row, completion, written)
        except InvalidRow as error:
            raise InputError(str(error)) from None
        while len(ids) > 1 and ids[-1] == self._padding:
            ids.pop()
        if not ids:
            raise InputError("it has no text to score")
        if max(ids) >= self._rows:
            raise InputError(f"it has the token id {max(ids)}, and this model has only {self._rows:,}")
        return with_stand_in(Sample(np.array(ids, np.int64), np.zeros(len(ids), np.bool_), media))
