"""Hand a template reasoning and calls in the form that it reads, whichever form the row had.

Each form is found by rendering a probe. Nothing here knows any particular template.
"""

import json
import re
from collections.abc import Callable
from itertools import product

from megatron_ext.data.records.parts import Message
from megatron_ext.data.records.reasoning import (
    END_THINK,
    THINK,
    split_thought,
    with_reasoning_inline,
)
from megatron_ext.data.report import InvalidRow
from megatron_ext.util.files import JsonObject

_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_FIELDS = ("reasoning_content", "thinking", "reasoning")
QUESTION: Message = {"role": "user", "content": "Probe1"}
REPLY: Message = {"role": "assistant", "content": "Probe2"}
_ID = "probe1234"  # Mistral's templates want nine characters
RESULT: Message = {"role": "tool", "content": "Probe3", "tool_call_id": _ID, "name": "probe_tool"}
ARGUMENT = "Probe4"
_THOUGHT = "Probe5"
_FUNCTION = {"name": "probe_tool", "arguments": {"key": ARGUMENT}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": _ID, "function": _FUNCTION}],
}


def block_in(content: str) -> tuple[str, str] | None:
    """Return the reasoning and the reply, if `content` starts with a think block.

    A model's output lacks the opening tag if its prompt had that tag. Tags after other text are only text.
    """
    thought, reply = split_thought(content)
    before, opened, inside = thought.partition(THINK)
    if END_THINK not in content or (opened and before.strip()):
        return None
    return (inside if opened else thought).strip("\n"), reply.lstrip("\n")


def _with_text_arguments(call: JsonObject) -> JsonObject:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}


class TurnFormat:
    """A turn format says where one template expects an answer's reasoning, and how it expects calls.

    `render` returns the template's text for some turns, or "" if the template fails on them.
    """

    def __init__(self, render: Callable[[list[Message]], str], source: str) -> None:
        self._field: str | None = None
        self._text_arguments = False
        self._null_content = False
        self._learn_calls(render)
        self._learn_reasoning(render, source)

    def _learn_calls(self, render: Callable[[list[Message]], str]) -> None:
        for null_content, text_arguments in product((False, True), repeat=2):
            self._null_content, self._text_arguments = null_content, text_arguments
            text = render(self.for_template([QUESTION, CALL]))
            if ARGUMENT in text and repr(_FUNCTION["arguments"]) not in text:
                return
        self._null_content = self._text_arguments = False

    def _learn_reasoning(self, render: Callable[[list[Message]], str], source: str) -> None:
        def shown(*messages: Message) -> str:
            return render(self.for_template(list(messages)))

        for field in _FIELDS:
            if any(_THOUGHT in shown(QUESTION, answer | {field: _THOUGHT}) for answer in (REPLY, CALL)):
                self._field = field
                break
        # If the template writes a think block itself, one in the text would be a second.
        self._writes_block = END_THINK in shown(QUESTION, REPLY)
        self._takes_field = self._field is not None or self._writes_block
        self._knows_tags = "think>" in _COMMENT.sub("", source)

        apart = REPLY | {"reasoning_content": _THOUGHT}
        inline = with_reasoning_inline(apart)
        unopened = inline | {"content": inline["content"].removeprefix(f"{THINK}\n")}
        texts = {shown(QUESTION, answer, QUESTION, answer) for answer in (apart, inline, unopened)}
        self._splits = len(texts) == 1 and _THOUGHT in texts.pop()  # it takes a block out of the text itself

    def settled(self, messages: list[Message]) -> list[Message]:
        """Return the turns with each answer's reasoning where the template looks: in its text or its field.

        A template with no notion of reasoning gets them as they are, since a block is only text to it.
        """
        if not self._takes_field and not self._knows_tags:
            return messages
        settle = self._in_field if self._takes_field else self._in_text
        return [settle(message) if message["role"] == "assistant" else message for message in messages]

    def _in_field(self, answer: Message) -> Message:
        content = answer["content"]
        opens = content.lstrip().startswith(THINK)
        if END_THINK not in content:
            if opens and self._writes_block:
                raise InvalidRow(f"an answer starts with {THINK} and has no {END_THINK}; close its reasoning")
            return answer
        if "reasoning_content" in answer:
            if opens:
                raise InvalidRow(
                    f"an answer has a {THINK} block and other reasoning beside it; keep one of them"
                )
            return answer
        block = block_in(content)
        thought, reply = block or ("", content)
        if self._splits and block and content.count(END_THINK) == 1 and THINK not in thought:
            return answer
        if thought.strip():
            return answer | {"content": reply, "reasoning_content": thought}
        if END_THINK in reply:  # a template that finds the field leaves the text alone
            return answer | {"content": reply, "reasoning_content": ""}
        return answer | {"content": reply}

    def _in_text(self, answer: Message) -> Message:
        content = answer["content"]
        if "reasoning_content" in answer:
            return answer if END_THINK in content else with_reasoning_inline(answer)
        block = block_in(content)
        if not block or content.lstrip().startswith(THINK):
            return answer
        thought, reply = block
        return with_reasoning_inline(answer | {"reasoning_content": thought, "content": reply})

    def for_template(self, messages: list[Message]) -> list[Message]:
        """Return the turns with the keys and types that the template reads, which are no longer canonical."""
        if self._field in (None, _FIELDS[0]) and not self._text_arguments and not self._null_content:
            return messages
        return list(map(self._turn_for_template, messages))

    def _turn_for_template(self, message: Message) -> Message:
        turn = dict(message)
        if self._field and "reasoning_content" in turn:
            turn[self._field] = turn["reasoning_content"]
        if "tool_calls" in turn and self._text_arguments:
            turn["tool_calls"] = list(map(_with_text_arguments, turn["tool_calls"]))
        if "tool_calls" in turn and self._null_content and not turn["content"]:
            turn["content"] = None
        return turn
