"""Turn the tokens that a model drew into an assistant turn, or into text as they come."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatron_ext.data.batch.datasets import Recipe
from megatron_ext.data.prompts.calls import PROBE_TOOL, CallFormat, learn_calls, probe_calls
from megatron_ext.data.prompts.rows import Answer, Answered, PromptRow, Prompts
from megatron_ext.data.records.parts import Message
from megatron_ext.data.records.reasoning import END_THINK, THINK
from megatron_ext.data.records.schemas import settle_arguments
from megatron_ext.data.records.template_arguments import option_arguments
from megatron_ext.data.report import InvalidRow
from megatron_ext.data.tokenize.chat.encoder import EMPTY_BLOCK, GROUNDING_MARKUP, ChatEncoder
from megatron_ext.data.tokenize.chat.turn_format import QUESTION, REPLY
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.data.tokenize.tokenizer import special_tokens
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject

_THOUGHT = "Probe5"
_CONTEXT = 8  # a prompt's last tokens, which tell whether it opened a think block, and how its text goes on
_REPLACEMENT = "\ufffd"


@dataclass(frozen=True)
class _AnswerFormat:
    """An answer format holds the text that a template puts within an answer."""

    lead: str = ""  # before a reply that has no reasoning
    trail: str = ""  # after a reply
    think: str = THINK
    end_think: str = END_THINK
    calls: CallFormat | None = None
    call_probe: str = ""


def _learn(chats: ChatEncoder) -> _AnswerFormat:
    def show(answer: Message, tools: list[JsonObject] | None = None) -> str:
        try:
            chat = chats.render([QUESTION, answer], tools)
        except InvalidRow:
            return ""
        text = chat.text[slice(*chat.spans[-1])]
        block = EMPTY_BLOCK.match(text)
        ending = next(filter(text.endswith, chats.template.endings), "")
        return text[block.end() if block else 0 :].removesuffix(ending)

    def show_calls(calls: list[JsonObject]) -> str:
        return show({"role": "assistant", "content": "", "tool_calls": calls}, [PROBE_TOOL])

    lead, _, trail = show(REPLY).partition(REPLY["content"])
    reasoned = show(REPLY | {"reasoning_content": _THOUGHT}).partition(REPLY["content"])[0]
    think, _, end_think = (piece.strip() for piece in reasoned.partition(_THOUGHT))
    end_think = end_think.removesuffix(lead.strip()).strip()
    if not think or not end_think:
        think, end_think = THINK, END_THINK
    header = chats.template.header
    space = header[len(header.rstrip()) :]
    if not chats.template.prompted.endswith(space):  # as in Mistral's, where the model writes it
        lead = space + lead
    return _AnswerFormat(lead, trail, think, end_think, learn_calls(show_calls), show_calls(probe_calls(2)))


class TextStream:
    """A text stream decodes an answer token by token. It holds back the bytes of an unfinished character."""

    def __init__(self, backend: Any, hidden: Collection[int], context: list[int]) -> None:
        self._backend = backend
        self._hidden = hidden
        self._shown = context  # the last tokens that were shown, on which the spaces of the next ones depend
        self._waiting: list[int] = []

    def _text(self) -> str:
        before = self._backend.decode(self._shown, skip_special_tokens=False)
        text = self._backend.decode(self._shown + self._waiting, skip_special_tokens=False)
        if text.startswith(before):
            return text[len(before) :]
        return self._backend.decode(self._waiting, skip_special_tokens=False)

    def extend(self, token_ids: Sequence[int]) -> None:
        """Take tokens without decoding them yet. A model may have more ids than its tokenizer, and those are lost."""
        known = self._backend.id_to_token
        self._waiting += [
            token for token in token_ids if token not in self._hidden and known(token) is not None
        ]

    def add(self, token_id: int) -> str:
        """Return the text that one more token completes, which may be empty."""
        self.extend([token_id])
        if self._text().endswith(_REPLACEMENT):
            return ""
        return self.finish()

    def finish(self) -> str:
        """Return all the text that is held back. Bytes that are not UTF-8 become U+FFFD."""
        text = self._text()
        if text:
            self._shown, self._waiting = self._waiting, []
        return text


@dataclass(frozen=True)
class AnswerParser(Recipe):
    """An answer parser reads answers as the model's chat template writes them, or as `template` does if given."""

    options: EncodingOptions
    model: TargetModel
    stop_ids: Collection[int]
    template: str | None = None

    @cached_property
    def _format(self) -> _AnswerFormat:
        tokenizer = self.model.tokenizer
        if self.template and not self.model.has_template(self.template):
            tokenizer = copy(tokenizer)
            tokenizer.chat_template = self.template
        if self.options.sep_token is not None:
            return _AnswerFormat()
        options = self.options.changed(train_header=False, mask_empty_think=False)
        try:
            return _learn(
                ChatEncoder(tokenizer, options, option_arguments(options.chat_template_kwargs or ()))
            )
        except InputError:  # the prompts then came from plain text or from shards, which need no template
            return _AnswerFormat()

    @cached_property
    def _special(self) -> dict[int, str]:
        """Return the special tokens that are not text. Qwen's marks around a box are."""
        tokens = special_tokens(self.model.tokenizer)
        return {token: text for token, text in tokens.items() if text not in GROUNDING_MARKUP}

    @cached_property
    def _markers(self) -> dict[int, str]:
        """Return the special tokens with which the template marks reasoning and calls."""
        form = self._format
        marked = "\n".join([form.lead, form.trail, form.think, form.end_think, form.call_probe])
        return {token: text for token, text in self._special.items() if text in marked}

    @cached_property
    def _hidden(self) -> frozenset[int]:
        return frozenset([*(self._special.keys() - self._markers.keys()), *self.stop_ids])

    def _without_markers(self, text: str) -> str:
        for marker in self._markers.values():
            text = text.replace(marker, "")
        return text

    def load(self) -> None:
        """Load the tokenizer and learn the template's form now, which the first answer would otherwise wait for."""
        _ = self._format, self._hidden

    def stream(self, prompt_ids: Sequence[int] = ()) -> TextStream:
        """Return a stream of an answer's text, with its reasoning and calls as the model writes them.

        Give `prompt_ids` for plain text, whose first new token may start with a space.
        """
        context = list(map(int, prompt_ids[-_CONTEXT:]))
        return TextStream(self.model.tokenizer.backend_tokenizer, self._hidden, context)

    def opens_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        """Return whether a prompt ends with the tag that opens reasoning, so that the model does not write it."""
        ending = list(map(int, prompt_ids[-_CONTEXT:]))
        text = self.model.tokenizer.backend_tokenizer.decode(ending, skip_special_tokens=False)
        return text.rstrip().endswith(self._format.think)

    def _split_reasoning(self, text: str, prompt_ids: Sequence[int]) -> tuple[str, str]:
        """Return an answer's reasoning and the rest. Reasoning that never ends leaves no rest."""
        form = self._format
        if not (text.lstrip().startswith(form.think) or self.opens_reasoning(prompt_ids)):
            return "", text
        if text.lstrip().startswith(form.think):
            text = text.lstrip().removeprefix(form.think)
        thought, _, rest = text.partition(form.end_think)
        return thought.strip("\n"), rest.lstrip("\n")

    def _split_calls(self, text: str, tools: list[JsonObject] | None) -> tuple[str, list[JsonObject]]:
        form = self._format.calls
        # Where nothing marks a call, as in Llama's template, the same JSON is a plain reply if there are no tools.
        if form is None or not (form.has_opening or tools):
            return text, []
        text, calls = form.split(text)
        if form.has_untyped_arguments:
            settle_arguments([{"tool_calls": calls}], [tool["function"] for tool in tools or ()])
        return text, calls

    def message(
        self, prompt_ids: Sequence[int], token_ids: Sequence[int], row: PromptRow | None = None
    ) -> Message:
        """Return an answer as an assistant turn. The continuation of plain text is all `content`."""
        is_continued = row is not None and row.is_continued
        stream = self.stream(prompt_ids if is_continued else ())
        stream.extend(token_ids)
        text = stream.finish()
        if is_continued:
            return {"role": "assistant", "content": self._without_markers(text)}
        thought, text = self._split_reasoning(text, prompt_ids)
        text, calls = self._split_calls(text, row.tools if row else None)
        content = text.removeprefix(self._format.lead).removesuffix(self._format.trail)
        message: Message = {"role": "assistant", "content": self._without_markers(content)}
        if thought.strip():
            message["reasoning_content"] = self._without_markers(thought)
        if calls:
            message["tool_calls"] = calls
        return message

    def answered(self, prompts: Prompts, index: int, answers: list[Answer]) -> Answered:
        row = prompts.row(index)
        prompt_ids = prompts[index].ids[-_CONTEXT:].tolist()
        return Answered(row, answers, [self.message(prompt_ids, answer.token_ids, row) for answer in answers])
