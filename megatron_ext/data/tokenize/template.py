"""Renders a chat template, and learns from probe conversations how it frames an assistant turn."""

import re
from functools import cached_property
from itertools import takewhile

from megatron_ext.data.read.json_rows import JsonObject
from megatron_ext.data.records.parts import Message
from megatron_ext.data.report import InvalidRow
from megatron_ext.data.tokenize.tokenizer import Tokenizer, encode, special_tokens
from megatron_ext.util.errors import InputError

_CONTROL_SPELLING = re.compile(r"<[|｜][^|｜<>\s]+[|｜]>")
_CHOOSE = "choose another with --chat-template (chatml, llama3, plain, or a Jinja file)"


def shared_start(texts: list[str]) -> str:
    columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in columns)


def _turns(*contents: str) -> list[Message]:
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


class ChatTemplate:
    """An assistant turn renders as `header`, perhaps `filler`, the content, `end` and `tail`.

    The filler is what the template itself puts before an answer, such as Qwen3's empty thinking block.
    """

    def __init__(self, tokenizer: Tokenizer, arguments: JsonObject | None = None) -> None:
        from transformers.utils import chat_template_utils

        if not tokenizer.chat_template:
            raise InputError(
                "this model has no chat template, as is usual for base models; "
                "pass --chat-template chatml, llama3, plain, or a Jinja file"
            )
        self._render = chat_template_utils.render_jinja_template
        self._variables = tokenizer.special_tokens_map | (arguments or {})
        try:
            self.text: str = tokenizer.get_chat_template()
            self._text_with_tools = tokenizer.get_chat_template(tools=[{}])
            self._learn_frame(tokenizer)
        except InputError:
            raise
        except (InvalidRow, ValueError) as error:
            raise InputError(f"{error}; {_CHOOSE}") from None

    def render(
        self, messages: list[Message], tools: list[JsonObject] | None = None, *, prompt: bool = False
    ) -> str:
        """The text that `apply_chat_template` tokenizes. The template runs in Jinja's sandbox."""
        text = self._text_with_tools if tools else self.text
        try:
            return self._render(
                [messages], tools=tools, chat_template=text, add_generation_prompt=prompt, **self._variables
            )[0][0]
        except Exception as error:  # a template can raise anything
            raise InvalidRow(f"the chat template failed ({type(error).__name__}: {error})") from None

    @cached_property
    def shows_tools(self) -> bool:
        """By a probe, since a row may well name its tools in its own turns."""
        tool = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools: list[JsonObject] = [{"type": "function", "function": tool}]
        try:
            return "probe_tool" in self.render(_turns("Question", "Answer"), tools)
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

        self.ids = encode(tokenizer, "".join(pieces)).ids
        self.controls = controls = special_tokens(tokenizer)
        for spelling in _CONTROL_SPELLING.findall(probe):
            if (token := tokenizer.backend_tokenizer.token_to_id(spelling)) not in self.ids:
                raise InvalidRow(f"the chat template uses {spelling}, which is not a token of this tokenizer")
            controls[token] = spelling
        end_id = next((token for token in encode(tokenizer, after_last).ids if token in controls), None)
        if end_id is None or controls[end_id] not in after_earlier:
            raise InvalidRow(
                "the chat template ends an answer with no special token, so a model could not stop"
            )
        self.end_id = end_id
        self.end = controls[end_id]
        self.tail = shared_start([text.partition(self.end)[2] for text in (after_last, after_earlier)])

        asked = self.render(_turns("Probe1")).partition("Probe1")[2]
        prompted = self.render(_turns("Probe1"), prompt=True).partition("Probe1")[2]
        lead_in = shared_start([before_earlier, before_last] + [prompted] * (prompted != asked))
        self.filler = before_last.removeprefix(lead_in)
        # The lead-in starts with the end of the user's turn. Some templates make the header part of that end.
        headers = (
            lead_in.removeprefix(shared_start([lead_in, asked])),
            lead_in.removeprefix(self.end + self.tail),
        )
        self.header = next((header for header in headers if header.strip()), "")
        if not self.header or probe.count(self.header) != 2:
            raise InvalidRow("the chat template has no header that marks where an answer starts")
