"""Renders a conversation, and holds the template to it: each answer is in the text, or the user is told."""

from collections.abc import Iterator
from contextlib import suppress

from megatron_ext.data.records.coverage import Piece, has_words, lost_context, lost_pieces
from megatron_ext.data.records.parts import Message, is_trained
from megatron_ext.data.records.reasoning import (
    END_THINK,
    inline_reasoning,
    split_thought,
    with_reasoning_inline,
)
from megatron_ext.data.report import InvalidRow, Note
from megatron_ext.data.tokenize.chat import Chat, ChatEncoder, Tools

_INLINED = (
    "the chat template has no place for reasoning, so it is trained as a <think> block before the reply"
)
_SHIELDED = "the chat template would delete the last answer's reasoning; it is put back, and trained"
_LOSSES: dict[Piece, str] = {
    "reasoning": "the chat template leaves out the reasoning of answers before the last, so only their replies are "
    "trained; to train it, give each answer a row that ends with it",
    "text": "the chat template changes or leaves out some of an answer's text, such as text beside a tool call",
    "calls": "the chat template omits tool calls, so those turns are untrained; try --chat-template chatml",
}


def _respellings(answer: Message) -> Iterator[tuple[Message, bool, str | None]]:
    """Other ways to hand a template the same answer: the turn, whether to shield it, and what to tell the user."""
    yield answer, False, None
    thought, reply = split_thought(answer["content"])
    if "reasoning_content" in answer and thought:
        return  # two places hold reasoning, and a template reads one
    reasoning = answer.get("reasoning_content") or inline_reasoning(answer["content"])
    apart = {key: value for key, value in answer.items() if key != "reasoning_content"}
    apart["content"] = reply.lstrip("\n") if thought else reply
    for key in ("reasoning_content", "thinking", "reasoning"):
        yield apart | {key: reasoning}, False, None
    inline = with_reasoning_inline(apart | {"reasoning_content": reasoning})
    yield inline, False, _INLINED
    yield inline, True, _SHIELDED


def _keeping_reasoning(chats: ChatEncoder, messages: list[Message], tools: Tools, note: Note) -> Chat:
    """A render that ends with the last answer, since a template takes any answer before a user's turn for history."""
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    answer = messages[last]
    for turn, shield, remark in _respellings(answer):
        with suppress(InvalidRow):
            chat = chats.render([*messages[:last], turn], tools, shield=shield)
            start, end = chat.spans[-1]
            template = chats.template
            with_header = chat.text[max(0, start - len(template.header + template.filler)) : end]
            # A template may have closed a think block of its own before ours.
            doubled = remark and with_header.count(END_THINK) > turn["content"].count(END_THINK)
            if not doubled and "reasoning" not in lost_pieces(answer, chat.text[start:end]):
                if remark:
                    note(remark)
                return chat._replace(answers=[*chat.answers[:-1], answer])
    raise InvalidRow(
        "the chat template leaves the last answer's reasoning out of what is trained; remove it, or choose a "
        "--chat-template that keeps it"
    )


def _losses(chat: Chat, only_last: bool) -> list[set[Piece] | None]:
    """What is lost of each answer. None for one that is only context."""
    losses: list[set[Piece] | None] = []
    for number, (answer, (start, end)) in enumerate(zip(chat.answers, chat.spans, strict=True), 1):
        trained = is_trained(answer) and (number == len(chat.answers) or not only_last)
        losses.append(lost_pieces(answer, chat.text[start:end]) if trained else None)
    return losses


def render_checked(
    chats: ChatEncoder, messages: list[Message], tools: Tools, note: Note, *, only_last: bool
) -> tuple[Chat, list[bool]]:
    """Also says which answers are trained. With `only_last`, as in a pair, the earlier answers are context."""
    chat = chats.render(messages, tools)
    if role := lost_context(messages, chat.text):
        note(f"the chat template changes or leaves out a {role} turn")
    names = (tool["function"]["name"] for tool in tools or [])
    if tools and not (chats.template.shows_tools and all(has_words(chat.text, name) for name in names)):
        note("the chat template leaves out `tools`; --chat-template chatml shows them")
    losses = _losses(chat, only_last)
    if "reasoning" in (losses[-1] or ()):
        chat = _keeping_reasoning(chats, messages, tools, note)
        losses = _losses(chat, only_last)
    if "calls" in (losses[-1] or ()):
        raise InvalidRow(
            "the chat template leaves the last answer's tool calls out of what is trained; try --chat-template chatml"
        )
    for lost in filter(None, losses):
        for piece in sorted(lost):
            if piece == "calls" or "calls" not in lost:  # without its calls, none of the turn is trained
                note(_LOSSES[piece])
    for answer, (start, end), own in zip(chat.answers, chat.spans, losses, strict=True):
        if own is None and "tool_calls" in answer and "calls" in lost_pieces(answer, chat.text[start:end]):
            note("the chat template omits tool calls from the context; try --chat-template chatml")
    return chat, [lost is not None and "calls" not in lost for lost in losses]
