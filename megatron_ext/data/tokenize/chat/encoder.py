"""Render conversations through a chat template, and find the text of each assistant turn."""

import re
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, NamedTuple

from megatron_ext.data.records.parts import Message
from megatron_ext.data.records.reasoning import END_THINK, THINK
from megatron_ext.data.report import InvalidRow, TemplateFault
from megatron_ext.data.tokenize.chat.template import ChatTemplate, Tools, shared_start
from megatron_ext.data.tokenize.documents import Range
from megatron_ext.data.tokenize.locating import Locator
from megatron_ext.data.tokenize.tokenizer import Tokenizer
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

_INERT = "\ue000"  # a private-use character
_SHIELDED = "\ue001/think\ue001"
_STAND_IN = "\ue002answer\ue002"
EMPTY_BLOCK = re.compile(rf"\s*(?:{THINK})?\s*{END_THINK}\s*")
# Qwen's markup for grounding, which belongs in a row's text.
GROUNDING_MARKUP = {
    f"<|{name}_{edge}|>" for name in ("box", "object_ref", "quad") for edge in ("start", "end")
}


class Chat(NamedTuple):
    """A chat is a rendered conversation, with the place of each answer in its text."""

    text: str
    answers: list[Message]  # the assistant turns
    spans: list[Range]  # each answer's trained characters
    spells_control: bool  # whether the row's text may spell a control token


def _any_of(words: Iterable[str]) -> str:
    """Return a pattern that matches the shortest of `words`, in a time that does not grow with their number."""
    ordered = sorted(words)
    start = shared_start([ordered[0], ordered[-1]])
    if start == ordered[0]:
        return re.escape(start)
    groups = groupby((word[len(start) :] for word in ordered), lambda rest: rest[0])
    return f"{re.escape(start)}(?:{'|'.join(_any_of(group) for _, group in groups)})"


def _rewrite(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _rewrite(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_rewrite(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class ChatEncoder:
    """A chat encoder renders and tokenizes conversations with one template and its arguments.

    It finds a turn by the text that frames it, which no row can forge.
    """

    def __init__(self, tokenizer: Tokenizer, options: EncodingOptions, arguments: JsonObject) -> None:
        self.template = template = ChatTemplate(tokenizer, arguments)
        self._train_header = options.train_header
        # With thinking off, the prompt holds the empty block, so the model never writes it.
        self._masks_empty_block = options.mask_empty_think or END_THINK in template.prompted
        controls = set(template.controls.values()) - GROUNDING_MARKUP
        if not template.controls_in(template.header):  # a header of ordinary words can be spelled too
            controls.add(template.header.strip())
        self._controls = re.compile(_any_of(controls))
        probe = self.render(template.probe, None)
        self._locator = Locator(tokenizer, template, self._controls, probe.text, probe.spans)
        self.dividers = self._locator.dividers

    def _disarm(self, text: str) -> str:
        return self._controls.sub(lambda match: _INERT * len(match[0]), text)

    def _disarmed(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Return turns and tools in which the text of every control token is replaced by inert characters."""
        turns = [_rewrite(message, self._disarm) | {"role": message["role"]} for message in messages]
        return turns, _rewrite(tools, self._disarm)

    def spells_control(self, messages: list[Message], tools: Tools) -> bool:
        search = self._controls.search
        if tools or any(len(message) > 2 or search(str(message["content"])) for message in messages):
            return self._disarmed(messages, tools) != (messages, tools)
        return False

    def _render(self, messages: list[Message], tools: Tools, shield: bool) -> str:
        if not shield:
            return self.template.render(messages, tools)
        last = messages[-1] | {"content": messages[-1]["content"].replace(END_THINK, _SHIELDED)}
        return self.template.render([*messages[:-1], last], tools).replace(_SHIELDED, END_THINK)

    def render(
        self,
        messages: list[Message],
        tools: Tools,
        *,
        spells_control: bool | None = None,
        shield: bool = False,
    ) -> Chat:
        """Render turns and locate their answers. `spells_control`, if known, says whether the row has special tokens.

        With `shield`, the last turn's </think> is hidden from the template, so that it cannot cut the reasoning.
        """
        text = frame = self._render(messages, tools, shield)
        answers = [message for message in messages if message["role"] == "assistant"]
        if spells_control is None:
            spells_control = self.spells_control(messages, tools)
        if spells_control:
            messages, tools = self._disarmed(messages, tools)
            frame = self._render(messages, tools, shield)
            if len(frame) != len(text):
                raise InvalidRow("the row spells a special token that the chat template acts on; remove it")
        spans = self._by_headers(frame, messages)
        if len(spans) < len(answers):
            spans = self._without_headers(frame, messages, tools, shield)
        return Chat(text, answers, spans, spells_control)

    def _with_tail(self, frame: str, end: int) -> int:
        tail = self.template.tail
        return end + len(tail) if frame.startswith(tail, end) else end

    def _by_headers(self, frame: str, messages: list[Message]) -> list[Range]:
        """Find each answer's character range by its header and end token. Stop at the first that cannot be found so."""
        template = self.template
        spans: list[Range] = []
        results = 0  # just before this turn
        for index, message in enumerate(messages, 1):
            if message["role"] != "assistant":
                results = results + 1 if message["role"] == "tool" else 0
                continue
            end = template.end if index == len(messages) else template.earlier_end
            if "tool_calls" in message and template.call_end != template.end:
                end = template.call_end
            span = self._next_answer(frame, spans[-1][1] if spans else 0, message, results, end)
            if span is None:
                break
            spans.append(span)
            results = 0
        return spans

    def _next_answer(self, frame: str, done: int, answer: Message, results: int, ending: str) -> Range | None:
        template = self.template
        marks = [template.header]
        if results and template.result_end:
            marks = [template.result_end] * results
        start = done
        for mark in marks:
            first = frame.find(mark, start)
            if first < 0:
                return None
            start = first + len(mark)
        end = frame.find(ending, start)
        # Only where the last reply has an end of its own can an answer hold several messages, as GPT-OSS's does.
        if end < 0 or (template.earlier_end == template.end and frame.find(template.header, start, end) >= 0):
            return None
        end += len(ending)
        if self._train_header:
            return first if mark == template.header else start, self._with_tail(frame, end)
        return self._after_filler(frame, start, answer), end

    def _after_filler(self, frame: str, start: int, answer: Message) -> int:
        """Return where an answer's trained text starts, after template-inserted text or a masked empty think block."""
        filler = self.template.filler
        if filler.strip() and frame.startswith(filler, start):
            if not answer["content"].lstrip().startswith(filler.split()[0]):
                return start + len(filler)
            if self._masks_empty_block and END_THINK in filler:
                return start + len(filler)
        block = EMPTY_BLOCK.match(frame, start) if self._masks_empty_block else None
        return block.end() if block else start

    def _without_headers(
        self, frame: str, messages: list[Message], tools: Tools, shield: bool
    ) -> list[Range]:
        """Find answers' character ranges for templates whose assistant header is absent or varies in some turns.

        The text is compared with a render that has a dummy for each answer. Nothing but the answers may differ.
        """
        template = self.template
        stand_in = {"role": "assistant", "content": _STAND_IN}
        plain = [stand_in if message["role"] == "assistant" else message for message in messages]
        *between, rest = self._render(plain, tools, shield).split(_STAND_IN)
        spans: list[Range] = []
        done = 0
        for before in between:
            before = before.partition(template.end)[2] if spans else before
            start = done + len(shared_start([frame[done : done + len(before)], before]))
            end = frame.find(template.end, start)
            unmatched = before[start - done :].rstrip(" ")  # a call or reasoning may start another way
            if end < 0 or not (template.header + template.filler).endswith(unmatched):
                break
            # An answer after a tool's result may have no header to train.
            if self._train_header and template.header in before:
                start = min(start, done + before.rindex(template.header))
            done = end + len(template.end)
            spans.append((start, self._with_tail(frame, done) if self._train_header else done))
        if len(spans) != plain.count(stand_in) or frame[done:] != rest.partition(template.end)[2]:
            raise TemplateFault(
                f"the chat template does not end each assistant turn with {quote(template.end)}, or joins one to "
                f"another turn, so its tokens cannot be found; try {template.fuller_choice(with_tools=True)}"
            )
        return spans

    def expect(self, chat: Chat) -> None:
        """Queue a rendered conversation that will soon be tokenized, so that the tokenizer can take many at once."""
        if not chat.spells_control:
            self._locator.expect(chat.text)

    def tokenize(self, chat: Chat, pieces: list[Range] | None = None) -> tuple[list[int], list[Range]]:
        """Return a chat's ids, and for each answer the tokens that overlap its content or its end token.

        The tokens that overlap each of `pieces`, which are ranges of characters, follow those of the answers.
        """
        if pieces:
            return self._locator.tokenize(chat.text, chat.spans + pieces, by_offsets=True)
        return self._locator.tokenize(chat.text, chat.spans, by_offsets=chat.spells_control)
