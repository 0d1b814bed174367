"""Renders a chat template, and learns from probe conversations how it frames an assistant turn."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from jinja2 import Template

from megatron_ext.data.records.messages import Message
from megatron_ext.data.report import InvalidRow
from megatron_ext.data.tokenize.tokenizer import Tokenizer, special_tokens
from megatron_ext.util.errors import InputError

_CONTROL_SPELLING = re.compile(r"<[|｜][^|｜<>\s]+[|｜]>")
_CHOOSE = "choose another with --chat-template (chatml, llama3, plain, or a Jinja file)"


def shared_start(texts: list[str]) -> str:
    columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in columns)


def _turns(*contents: str) -> list[Message]:
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def _direct_renderer(compiled: Template, variables: dict[str, Any]) -> Callable[[list[Message]], str]:
    """Renders turns of only a role and text. The usual set-up costs more than the render itself."""
    sandbox = compiled.environment
    fixed = {
        **compiled.globals,
        "documents": None,
        **variables,
        "tools": None,
        "add_generation_prompt": False,
    }

    def render(messages: list[Message]) -> str:
        context = sandbox.context_class(
            sandbox, {**fixed, "messages": messages}, compiled.name, compiled.blocks
        )
        return "".join(compiled.root_render_func(context))

    return render


class ChatTemplate:
    """An assistant turn renders as `header`, perhaps `filler`, the content, `end` and `tail`.

    The filler is what the template itself puts before an answer, such as Qwen3's empty thinking block.
    """

    def __init__(self, tokenizer: Tokenizer, arguments: dict[str, Any] | None = None) -> None:
        from transformers.utils import chat_template_utils

        if not tokenizer.chat_template:
            raise InputError(
                "this model has no chat template, as is usual for base models; "
                "pass --chat-template chatml, llama3, plain, or a Jinja file"
            )
        self._render = chat_template_utils.render_jinja_template
        self._variables = tokenizer.special_tokens_map | (arguments or {})
        self._shortcut: Callable[[list[Message]], str] | None = None
        try:
            self.text: str = tokenizer.get_chat_template()
            self._text_with_tools = tokenizer.get_chat_template(tools=[{}])
            self._learn_frame(tokenizer)
        except InputError:
            raise
        except (InvalidRow, ValueError) as error:
            raise InputError(f"{error}; {_CHOOSE}") from None
        with suppress(AttributeError, TypeError):  # it relies on a private function, so it must prove itself
            shortcut = _direct_renderer(
                chat_template_utils._compile_jinja_template(self.text), self._variables
            )
            if shortcut(_turns("Question", "Answer")) == self.render(_turns("Question", "Answer")):
                self._shortcut = shortcut

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        """The text that `apply_chat_template` tokenizes. The template runs in Jinja's sandbox."""
        text = self._text_with_tools if tools else self.text
        try:
            if self._shortcut and not tools and not prompt and sum(map(len, messages)) == 2 * len(messages):
                return self._shortcut(messages)
            return self._render(
                [messages], tools=tools, chat_template=text, add_generation_prompt=prompt, **self._variables
            )[0][0]
        except Exception as error:  # a template can raise anything
            raise InvalidRow(f"the chat template failed ({type(error).__name__}: {error})") from None

    @cached_property
    def shows_tools(self) -> bool:
        """By a probe, since a row may well name its tools in its own turns."""
        tool = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        try:
            return "probe_tool" in self.render(
                _turns("Question", "Answer"), [{"type": "function", "function": tool}]
            )
        except InvalidRow:
            return True  # the rows that it fails on will say why

    def reads(self, variable: str) -> bool:
        return variable in self.text or variable in self._text_with_tools

    def _learn_frame(self, tokenizer: Tokenizer) -> None:
        probe = self.render(_turns("Probe1", "Probe2", "Probe3", "Probe4"))
        pieces = re.split(r"Probe\d", probe)
        if len(pieces) != 5:
            raise InvalidRow("the chat template does not show each turn's text exactly once")
        _, before_earlier, after_earlier, before_last, after_last = pieces

        def encode(text: str) -> list[int]:
            return tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

        self.ids = encode("".join(pieces))
        for spelling in _CONTROL_SPELLING.findall(probe):
            if tokenizer.backend_tokenizer.token_to_id(spelling) not in self.ids:
                raise InvalidRow(f"the chat template uses {spelling}, which is not a token of this tokenizer")
        controls = special_tokens(tokenizer) | {
            tokenizer.backend_tokenizer.token_to_id(spelling): spelling
            for spelling in _CONTROL_SPELLING.findall(probe)
        }
        self.controls = controls
        end_id = next((token for token in encode(after_last) if token in controls), None)
        if end_id is None or controls[end_id] not in after_earlier:
            raise InvalidRow(
                "the chat template ends an answer with no special token, so a model could not stop"
            )
        self.end_id = end_id
        self.end = controls[end_id]
        self.tail = after_last.partition(self.end)[2]
        self.tail = shared_start([self.tail, after_earlier.partition(self.end)[2]])

        asked, prompted = (
            self.render(_turns("Probe1"), prompt=p).partition("Probe1")[2] for p in (False, True)
        )
        opening = shared_start([before_earlier, before_last] + [prompted] * (prompted != asked))
        self.filler = before_last.removeprefix(opening)
        # The opening starts with the end of the user's turn. Some templates make the header part of that end.
        headers = (
            opening.removeprefix(shared_start([opening, asked])),
            opening.removeprefix(self.end + self.tail),
        )
        self.header = next((header for header in headers if header.strip()), "")
        if not self.header or probe.count(self.header) != 2:
            raise InvalidRow("the chat template has no header that marks where an answer starts")
        self.header_ids, self.filler_ids, self.tail_ids = map(encode, (self.header, self.filler, self.tail))
