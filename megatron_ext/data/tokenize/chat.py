"""Tokenizes conversations through a chat template, and finds each assistant turn's tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from operator import itemgetter
from typing import Any, NamedTuple

from megatron_ext.data.records.parts import Message
from megatron_ext.data.records.reasoning import END_THINK
from megatron_ext.data.report import InvalidRow
from megatron_ext.data.tokenize.documents import Range
from megatron_ext.data.tokenize.tokenizer import Tokenizer, encode, special_tokens
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

_CONTROL_SPELLING = re.compile(r"<[|｜][^|｜<>\s]+[|｜]>")
_CHOOSE = "choose another with --chat-template (chatml, llama3, plain, or a Jinja file)"
Tools = list[JsonObject] | None

_INERT = "\ue000"  # a private-use character
_SHIELDED = "\ue001/think\ue001"
_STAND_IN = "\ue002answer\ue002"


def _shared_start(texts: list[str]) -> str:
    columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in columns)


def _turns(*contents: str) -> list[Message]:
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


class ChatTemplate:
    """An assistant turn renders as `header`, perhaps `filler`, the content, `end` and `tail`.

    The filler is what the template itself puts before an answer, such as Qwen3's empty thinking block.
    """

    def __init__(self, tokenizer: Tokenizer, arguments: JsonObject) -> None:
        from transformers.utils import chat_template_utils

        if not tokenizer.chat_template:
            raise InputError(
                "this model has no chat template, as is usual for base models; "
                "pass --chat-template chatml, llama3, plain, or a Jinja file"
            )
        self._render = chat_template_utils.render_jinja_template
        self._variables = tokenizer.special_tokens_map | arguments
        try:
            self.text: str = tokenizer.get_chat_template()
            self._text_with_tools = tokenizer.get_chat_template(tools=[{}])
            self._learn_frame(tokenizer)
        except InputError:
            raise
        except (InvalidRow, ValueError) as error:
            raise InputError(f"{error}; {_CHOOSE}") from None

    def render(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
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
        controls = special_tokens(tokenizer)
        for spelling in _CONTROL_SPELLING.findall(probe):
            if (token := tokenizer.backend_tokenizer.token_to_id(spelling)) not in self.ids:
                raise InvalidRow(f"the chat template uses {spelling}, which is not a token of this tokenizer")
            controls[token] = spelling
        end_id = next((token for token in encode(tokenizer, after_last).ids if token in controls), None)
        if end_id is None or controls[end_id] not in after_earlier:
            raise InvalidRow(
                "the chat template ends an answer with no special token, so a model could not stop"
            )
        self.controls = controls
        self.end_id = end_id
        self.end = controls[end_id]
        self.tail = _shared_start([text.partition(self.end)[2] for text in (after_last, after_earlier)])

        asked = self.render(_turns("Probe1")).partition("Probe1")[2]
        prompted = self.render(_turns("Probe1"), prompt=True).partition("Probe1")[2]
        lead_in = _shared_start([before_earlier, before_last] + [prompted] * (prompted != asked))
        self.filler = before_last.removeprefix(lead_in)
        # The lead-in starts with the end of the user's turn. Some templates make the header part of that end.
        user_ends = _shared_start([lead_in, asked]), self.end + self.tail
        headers = map(lead_in.removeprefix, user_ends)
        self.header = next((header for header in headers if header.strip()), "")
        if not self.header or probe.count(self.header) != 2:
            raise InvalidRow("the chat template has no header that marks where an answer starts")


class Chat(NamedTuple):
    text: str
    frame: str  # the same, with any control token that the row itself spells made inert
    answers: list[Message]  # the assistant turns
    spans: list[Range]  # of each one, the characters that are trained


def _rewrite(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _rewrite(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_rewrite(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class ChatEncoder:
    """Owns a template and its arguments. A turn is found by the text that frames it, which no row can forge."""

    def __init__(self, tokenizer: Tokenizer, train_header: bool, arguments: JsonObject) -> None:
        self.template = ChatTemplate(tokenizer, arguments)
        self._tokenizer = tokenizer
        self._train_header = train_header
        spellings = sorted(set(self.template.controls.values()))
        self._spelled = re.compile("|".join(map(re.escape, spellings)))
        if not self._spelled.search(self.template.header):  # a header of ordinary words can be spelled too
            self._spelled = re.compile("|".join(map(re.escape, [*spellings, self.template.header.strip()])))

    def _disarm(self, text: str) -> str:
        return self._spelled.sub(lambda match: _INERT * len(match[0]), text)

    def _render(self, messages: list[Message], tools: Tools, shield: bool) -> str:
        if not shield:
            return self.template.render(messages, tools)
        last = messages[-1] | {"content": messages[-1]["content"].replace(END_THINK, _SHIELDED)}
        return self.template.render([*messages[:-1], last], tools).replace(_SHIELDED, END_THINK)

    def render(self, messages: list[Message], tools: Tools, *, shield: bool = False) -> Chat:
        """With `shield`, the template does not see where the last turn's think block ends, and so cannot cut it."""
        text = frame = self._render(messages, tools, shield)
        search = self._spelled.search
        disarmed = (messages, tools)
        if tools or any(len(message) > 2 or search(str(message["content"])) for message in messages):
            turns = [_rewrite(message, self._disarm) | {"role": message["role"]} for message in messages]
            disarmed = turns, _rewrite(tools, self._disarm)
            if disarmed != (messages, tools):
                frame = self._render(*disarmed, shield)
            if len(frame) != len(text):
                raise InvalidRow("the row spells a special token that the chat template acts on; remove it")
        answers = [message for message in messages if message["role"] == "assistant"]
        spans: list[Range] = []
        while len(spans) < len(answers) and (span := self._after_header(frame, spans, answers[len(spans)])):
            spans.append(span)
        if len(spans) < len(answers):
            spans = self._without_headers(frame, *disarmed, shield)
        return Chat(text, frame, answers, spans)

    def _with_tail(self, frame: str, end: int) -> int:
        tail = self.template.tail
        return end + len(tail) if frame.startswith(tail, end) else end

    def _after_header(self, frame: str, earlier: list[Range], answer: Message) -> Range | None:
        template = self.template
        first = frame.find(template.header, earlier[-1][1] if earlier else 0)
        start = first + len(template.header)
        end = frame.find(template.end, start)
        if first < 0 or end < 0 or template.header in frame[start:end]:
            return None
        end += len(template.end)
        if self._train_header:
            return first, self._with_tail(frame, end)
        if template.filler.strip() and frame.startswith(template.filler, start):
            is_answers_own = answer["content"].lstrip().startswith(template.filler.split()[0])
            start += 0 if is_answers_own else len(template.filler)
        return start, end

    def _without_headers(
        self, frame: str, messages: list[Message], tools: Tools, shield: bool
    ) -> list[Range]:
        """Some templates write no header after a tool's result, or another one before reasoning.

        The answers are then what differs from a render that has a stand-in for each. Nothing else may differ.
        """
        template = self.template
        stand_in = {"role": "assistant", "content": _STAND_IN}
        plain = [stand_in if message["role"] == "assistant" else message for message in messages]
        *between, rest = self._render(plain, tools, shield).split(_STAND_IN)
        spans: list[Range] = []
        done = 0
        for before in between:
            before = before.partition(template.end)[2] if spans else before
            start = done + len(_shared_start([frame[done : done + len(before)], before]))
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
            raise InvalidRow(
                f"the chat template does not end each assistant turn with {quote(template.end)}, or joins one to "
                "another turn, so its tokens cannot be found; try another --chat-template"
            )
        return spans

    def tokenize(self, chat: Chat) -> tuple[list[int], list[Range]]:
        """The ids, and for each assistant turn the tokens that overlap its content or its end-of-turn token."""
        encoding = encode(self._tokenizer, chat.text)
        offsets = encoding.offsets  # each token's first character, and the one after its last
        ranges = []
        for start, end in chat.spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            # Some tokenizers give a lone space no width. Before a control token, it is not the turn's.
            while first and offsets[first - 1][0] >= start and not self._spelled.match(chat.frame, start):
                first -= 1
            ranges.append((first, bisect_left(offsets, end, key=itemgetter(0))))
        return encoding.ids, ranges
