"""Turns a row in any dialect into a canonical record (docs/data.md)."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_ext.data.read.columns import Columns, Fields
from megatron_ext.data.records.attachments import attach_media
from megatron_ext.data.records.messages import (
    MEDIA_KINDS,
    Message,
    as_text,
    content_of,
    is_message,
    messages_of,
    transcript_of,
    without_call_ids,
)
from megatron_ext.data.records.reasoning import with_reasoning_inline
from megatron_ext.data.records.row_marks import (
    add_reasoning,
    check_row_weight,
    is_undesirable,
    refuse_rejected_inputs,
)
from megatron_ext.data.records.template_arguments import row_arguments
from megatron_ext.data.records.tool_calls import tools_of
from megatron_ext.data.report import InvalidRow, Note, UselessRow
from megatron_ext.data.samples import Task
from megatron_ext.util.text import quote

Record = dict[str, Any]
TURN_KEYS = ("messages", "prompt", "chosen", "rejected")  # a record's keys that hold turns
_UNDESIRABLE = "the answer is labelled as undesirable; --columns label= would keep it"
_QUESTIONS = ("messages", "prompt", "input", "history", "system", "rejected")
_WRAPPERS = ("data", "instances", "rows", "records", "examples", "items", "train")


def _turns(value: Any, role: str, what: str, default_weight: int = 1) -> list[Message]:
    """A column that holds either whole turns or the content of one turn by `role`."""
    first = value[0] if isinstance(value, list) and value else value
    if is_message(first) or value == []:
        return messages_of(value, what, default_weight)
    if isinstance(value, list) and not isinstance(first, dict):
        raise InvalidRow(f"{what} must be text or a list of messages, not {quote(value)}")
    if isinstance(value, list):  # of parts, which may be reasoning or calls, or carry marks
        return messages_of({"role": role, "content": value}, what)
    return [{"role": role, "content": content_of(value, what)}]


def _is_blank(message: Message) -> bool:
    content = message["content"]
    return (
        isinstance(content, str)
        and not content.strip()
        and not message.keys() - {"role", "content", "weight"}
    )


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def _unknown_shape(fields: Fields, needed: str, example: str) -> InvalidRow:
    found = ", ".join(fields.row) or "none"
    return InvalidRow(
        f"found no {needed} among the columns ({found:.200}); name yours, as in --columns {example}"
    )


def _with_system(messages: list[Message], fields: Fields) -> list[Message]:
    system = fields.get("system")
    if system is None or system == "":
        return messages
    turn = {"role": "system", "content": as_text(system, fields.name("system"))}
    if not messages or messages[0]["role"] != "system":
        return [turn, *messages]
    if messages[0] != turn:
        raise InvalidRow(f"{fields.name('system')} and the system turn differ; keep one of them")
    return messages


def _refuse_rival_answer(messages: list[Message], fields: Fields) -> None:
    answers = [fields.row[name] for name in fields.names["response"] if fields.row[name] not in (None, "")]
    if answers and not any(answer in ([messages[-1]], messages[-1]["content"]) for answer in answers):
        turns, prompt, response = (fields.names[name][0] for name in ("messages", "prompt", "response"))
        raise InvalidRow(
            f"`{turns}` and `{response}` hold different answers; choose with "
            f"--columns messages={turns} or --columns prompt={prompt} response={response}"
        )


@dataclass(frozen=True)
class Dialects:
    """Reads rows for one task. With `separated`, an SFT row may be plain text that holds a separator."""

    task: Task
    columns: Columns = field(default_factory=Columns)
    alpaca_join: str = "\n"
    separated: bool = False
    media_folder: Path | None = None  # where media paths start, if not in the data file's folder

    def rows_in(self, value: Any) -> list[Any]:
        """A JSON value is usually one row, but Pai groups rows in lists, and some exports wrap them."""
        if isinstance(value, dict):
            inner = [value[key] for key in _WRAPPERS if isinstance(value.get(key), list)]
            return (
                inner[0] if len(inner) == 1 and inner[0] and not self.columns.known_fields(value) else [value]
            )
        if isinstance(value, list) and value:
            return [{"messages": value}] if is_message(value[0]) else value
        return [value]

    def suggested_task(self, row: Any) -> Task | None:
        if not isinstance(row, dict):
            return None
        fields = self.columns.of(row)
        if "chosen" in fields or "rejected" in fields:
            return "dpo"
        if self._is_lone_answer(fields):
            return "pretrain"
        if "messages" in fields or "response" in fields or "prompt" in fields:
            return "sft"
        return ("sft" if self.separated else "pretrain") if "text" in fields else None

    def record(self, row: Any, folder: Path, note: Note = lambda _: None) -> Record:
        if not isinstance(row, dict):
            raise InvalidRow(f"a row must be a JSON object, not {quote(row)}")
        if isinstance(row.get("input"), dict) and "messages" in row["input"]:  # OpenAI's preference format
            row = {**row, "input": None, **row["input"]}
        fields = self.columns.of(row)
        check_row_weight(fields)
        if self.task == "pretrain" or (self.separated and self.task == "sft" and self._is_plain_text(fields)):
            if self.task == "sft" and is_undesirable(fields, note):
                raise UselessRow(_UNDESIRABLE)
            return self._text(fields)
        record = self._pair(fields) if self.task == "dpo" else self._conversation(fields)
        if is_undesirable(fields, note):
            if self.task == "dpo":
                raise InvalidRow(
                    f"{fields.name('label')} is false, which has no meaning for a pair; put the better answer in "
                    "chosen, and give --columns label="
                )
            raise UselessRow(_UNDESIRABLE)
        if "reasoning" in fields:
            add_reasoning(record, fields, self.columns, note)
        media = {kind: fields.get(kind) for kind in MEDIA_KINDS if kind in fields.names}
        turns = [message for turns in record.values() for message in turns]
        attach_media(turns, media, self.media_folder or folder)
        if "tools" in fields and (tools := tools_of(fields.get("tools"))):
            record["tools"] = tools
        if arguments := row_arguments(fields):
            record["chat_template_kwargs"] = arguments
        return record

    @staticmethod
    def _is_lone_answer(fields: Fields) -> bool:
        """ms-swift's older form of plain text. Any other column might be a prompt under another name."""
        filled = sum(value not in (None, "") for value in fields.row.values())
        return filled == 1 and fields.filled("response") == "response" and "prompt" not in fields

    @staticmethod
    def _is_plain_text(fields: Fields) -> bool:
        return "text" in fields and all(fields.get(name) is None for name in ("messages", "prompt", "input"))

    def _text(self, fields: Fields) -> Record:
        if "text" in fields:
            text = as_text(fields.get("text"), fields.name("text"))
        elif fields.filled("response") == "response" and not any(map(fields.filled, _QUESTIONS)):
            text = as_text(fields.get("response"), fields.name("response"))
        else:  # xtuner and ms-swift store plain text as a lone answer
            turns = messages_of(fields.get("messages") or [], fields.name("messages"))
            turns = [turn for turn in turns if not _is_blank(turn)]
            if [turn["role"] for turn in turns] != ["assistant"]:
                if task := self.suggested_task(fields.row):
                    raise InvalidRow(f"this is {task.upper()} data, with no `text`; use --task {task}")
                raise _unknown_shape(fields, "`text`", "text=body")
            if not is_trained(turns[0]):
                raise UselessRow("the text has weight 0")
            if "tool_calls" in turns[0]:
                raise InvalidRow("plain text cannot hold tool calls; use --task sft")
            as_text(turns[0]["content"], "the text")
            text = with_reasoning_inline(turns[0])["content"]
        if not text.strip():
            raise UselessRow("the text is empty")
        return {"text": text}

    def _question(self, fields: Fields) -> list[Message]:
        """`history`, then the prompt column joined to the input column."""
        prompt = fields.get("prompt")
        extra = fields.get("input")
        history = fields.get("history")
        # Beside a `completion`, TRL trains nothing in the prompt.
        weight = 0 if self.task == "sft" and fields.filled("response") == "completion" else 1
        messages = messages_of(history, fields.name("history")) if history else []
        if extra is not None and extra != "":
            if prompt is None or prompt == "":
                return messages + _turns(extra, "user", fields.name("input"))
            pieces = as_text(prompt, fields.name("prompt")), as_text(extra, fields.name("input"))
            prompt = self.alpaca_join.join(pieces)
        elif prompt is None:
            return messages
        elif isinstance(prompt, str) and (turns := transcript_of(prompt)) and _is_blank(turns[-1]):
            return messages + messages_of(turns[:-1], fields.name("prompt"), weight)
        return messages + _turns(prompt, "user", fields.name("prompt"), weight)

    def _conversation(self, fields: Fields) -> Record:
        turns = fields.get("messages")
        messages = [] if turns is None else messages_of(turns, fields.name("messages"))
        finished = bool(messages) and messages[-1]["role"] == "assistant"
        if not finished and "response" not in fields and fields.get("chosen") is not None:
            raise InvalidRow("this is preference data; use --task dpo, or --columns response=chosen")
        if turns is None:
            messages = self._question(fields)
            if not messages and self._is_plain_text(fields) and "response" not in fields:
                messages = transcript_of(as_text(fields.get("text"), fields.name("text"))) or []
                if not messages:
                    raise InvalidRow(
                        "this is plain text; use --task pretrain, or mark answers with --sep-token"
                    )
            elif not messages:
                if self._is_lone_answer(fields):
                    raise InvalidRow("this is plain text, an answer with no prompt; use --task pretrain")
                for name in ("messages", "prompt"):
                    if name in fields:
                        raise InvalidRow(f"{fields.name(name)} is null or empty")
                raise _unknown_shape(fields, "conversation or prompt", "prompt=title response=body")
            else:
                name = "response" if "response" in fields else "text"  # Pai also calls the answer `content`
                if name not in fields or (name == "text" and fields.names[name] != ["content"]):
                    raise _unknown_shape(fields, "answer", "response=body")
                answer = _turns(fields.get(name), "assistant", f"the answer ({fields.name(name)})")
                # It may repeat the prompt.
                messages = answer if messages[-1] in answer[:-1] else messages + answer
        elif not finished and fields.get("response") is not None:
            messages += _turns(fields.get("response"), "assistant", fields.name("response"))
        elif "prompt" in fields and "response" in fields:
            _refuse_rival_answer(messages, fields)

        if not any(message["role"] == "assistant" for message in messages):
            raise UselessRow("the conversation has no assistant turn")
        if not any(is_trained(message) and not _is_blank(message) for message in messages):
            raise UselessRow("every assistant turn is empty or has weight 0")
        return {"messages": _with_system(messages, fields)}

    def _side(self, value: Any, what: str) -> list[Message]:
        turns = (isinstance(value, str) and transcript_of(value)) or _turns(value, "assistant", what)
        if not turns or turns[-1]["role"] != "assistant":
            raise InvalidRow(f"{what} must end with an assistant turn")
        return turns

    def _pair(self, fields: Fields) -> Record:
        chosen = fields.get("chosen")
        rejected = fields.get("rejected")
        turns = fields.get("messages")
        if chosen is None and "chosen" not in fields:
            chosen = fields.get("response")
            if "rejected" not in fields:
                if isinstance(chosen, list) and len(chosen) == 2 and all(isinstance(x, str) for x in chosen):
                    chosen, rejected = chosen  # early LLaMA-Factory lists the better answer first
                elif (task := self.suggested_task(fields.row)) is not None:
                    raise InvalidRow(
                        f"this is {task.upper()} data, with no chosen and rejected; use --task {task}"
                    )
                else:
                    raise _unknown_shape(fields, "chosen and rejected answers", "chosen=good rejected=bad")
            elif chosen is None:
                chosen = turns
                turns = None  # ms-swift: `messages` ends with the chosen answer
                chosen = chosen and messages_of(chosen, fields.name("messages"))
        *chosen_context, better = self._side(chosen, f"the chosen answer ({fields.name('chosen')})")
        *rejected_context, worse = self._side(rejected, f"the rejected answer ({fields.name('rejected')})")
        if "chosen" not in fields and not rejected_context:
            # ms-swift's rejected answer replaces all that follows the last user turn.
            if chosen_context and chosen_context[-1]["role"] in ("tool", "assistant"):
                raise InvalidRow(
                    "the chosen side has several turns after the last user turn; the sides may differ only in "
                    "the last turn"
                )
            rejected_context = chosen_context
        refuse_rejected_inputs(fields)
        if list(map(without_call_ids, chosen_context)) != list(map(without_call_ids, rejected_context)):
            raise InvalidRow(
                "chosen and rejected do not share a prompt: they may differ only in the last turn"
            )

        prompt = chosen_context
        if not any(message["role"] == "user" for message in prompt[:2]) or prompt[0]["role"] == "assistant":
            prompt = (
                messages_of(turns, fields.name("messages")) if turns else self._question(fields)
            ) + prompt
            if prompt and prompt[-1] == better:
                prompt.pop()
        elif isinstance(fields.get("prompt"), list):
            stated = self._question(fields)
            if list(map(without_call_ids, stated)) != list(map(without_call_ids, prompt[: len(stated)])):
                raise InvalidRow(
                    f"{fields.name('prompt')} differs from the prompt inside chosen and rejected"
                )
        if not prompt:
            raise _unknown_shape(fields, "prompt", "prompt=title")
        if better == worse:
            raise UselessRow("chosen and rejected are identical")
        if not (is_trained(better) and is_trained(worse)):
            raise UselessRow("an answer has weight 0")
        return {"prompt": _with_system(prompt, fields), "chosen": [better], "rejected": [worse]}
