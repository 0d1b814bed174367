"""Read conversations, with or without a KTO label, and documents of plain text."""

from pathlib import Path

from megatron_ext.data.read.columns import Fields
from megatron_ext.data.records.dialects import RecordReader, is_lone_answer, unknown_shape, with_system
from megatron_ext.data.records.labels import is_undesirable, kto_label
from megatron_ext.data.records.loss_weights import refuse_weighted_turns, set_weight, train_only_last_round
from megatron_ext.data.records.media.attachments import listed_media, place_media, share_row_settings
from megatron_ext.data.records.messages import messages_of, transcript_of, turns_of
from megatron_ext.data.records.parts import (
    MEDIA_KINDS,
    Message,
    Record,
    as_text,
    content_of,
    is_blank,
    is_trained,
    join_parts,
    loss_weight_of,
    parts_of,
)
from megatron_ext.data.records.reasoning import with_reasoning_inline
from megatron_ext.data.records.template_arguments import row_arguments
from megatron_ext.data.report import InvalidRow, Note, UselessRow
from megatron_ext.util.text import quote

_QUESTIONS = ("messages", "prompt", "input", "history", "system", "rejected")


def _text_record(text: str) -> Record:
    if not text.strip():
        raise UselessRow("the text is empty")
    return {"text": text}


def _without_media(fields: Fields) -> str:
    """Return advice on ignoring a row's media columns, which may only say where a corpus's text came from."""
    kinds = " ".join(f"{kind}=" for kind in MEDIA_KINDS if kind in fields)
    return f". --columns {kinds} trains the text alone" if kinds else ""


def is_plain_text(fields: Fields) -> bool:
    return "text" in fields and all(fields.get(name) is None for name in ("messages", "prompt", "input"))


def without_prompt(fields: Fields) -> list[Message]:
    """Parse a row with no messages or prompt column as an hh-rlhf transcript, or else refuse it with advice."""
    if is_plain_text(fields) and "response" not in fields:
        if messages := transcript_of(as_text(fields.get("text"), fields.name("text"))):
            return messages
        raise InvalidRow("this is plain text; use --task pretrain, or mark answers with --sep-token")
    if is_lone_answer(fields):
        raise InvalidRow("this is plain text, an answer with no prompt; use --task pretrain")
    for name in ("messages", "prompt"):
        if name in fields:
            raise InvalidRow(f"{fields.name(name)} is null or empty")
    raise unknown_shape(fields, "conversation or prompt", "prompt=title response=body")


def _answered(prompt: list[Message], fields: Fields) -> list[Message]:
    name = "response" if "response" in fields else "text"  # Pai also calls the answer `content`
    if name not in fields or (name == "text" and fields.names[name] != ["content"]):
        raise unknown_shape(fields, "answer", "response=body")
    answer = turns_of(fields.get(name), "assistant", f"the answer ({fields.name(name)})")
    return answer if prompt[-1] in answer[:-1] else prompt + answer  # it may repeat the prompt


def _refuse_rival_answer(messages: list[Message], fields: Fields) -> None:
    answers = [fields.row[name] for name in fields.names["response"] if fields.row[name] not in (None, "")]
    if answers and not any(answer in ([messages[-1]], messages[-1]["content"]) for answer in answers):
        turns, prompt, response = (fields.names[name][0] for name in ("messages", "prompt", "response"))
        raise InvalidRow(
            f"`{turns}` and `{response}` hold different answers; choose with "
            f"--columns messages={turns} or --columns prompt={prompt} response={response}"
        )


class ConversationReader(RecordReader):
    """A conversation reader gives `{"messages": [...]}`, or `{"text": ...}` for plain text under --sep-token."""

    takes_loss_weights = True

    def _read(self, fields: Fields, folder: Path, note: Note) -> Record:
        is_separated = self.options.sep_token is not None and is_plain_text(fields)
        record = None if is_separated else self._conversation(fields)
        if is_undesirable(fields):
            raise UselessRow(
                "the answer is labelled as undesirable; --task kto learns from it, and --columns label= trains it"
            )
        if record is None:
            if self.options.given("system"):
                raise InvalidRow("--system has no effect on a row of plain text; remove the option")
            if listed_media(fields):
                raise InvalidRow(
                    f"the row has media, and --sep-token reads text only{_without_media(fields)}"
                )
            return _text_record(as_text(fields.get("text"), fields.name("text")))
        return self._completed(record, fields, folder, note)

    def _prompt_weight(self, fields: Fields) -> int:
        """Return the loss weight of assistant turns in a prompt column. As in TRL, a `completion` column makes it 0."""
        if self.options.train_on_prompt:
            return 1
        return 0 if fields.filled("response") == "completion" else 1

    def _conversation(self, fields: Fields) -> Record:
        turns = fields.get("messages")
        messages = [] if turns is None else messages_of(turns, fields.name("messages"))
        finished = bool(messages) and messages[-1]["role"] == "assistant"
        if not finished and "response" not in fields and fields.get("chosen") is not None:
            raise InvalidRow("this is preference data; use --task dpo, or --columns response=chosen")
        if turns is None:
            prompt = self._question(fields, self._prompt_weight(fields))
            messages = _answered(prompt, fields) if prompt else without_prompt(fields)
        elif not finished and fields.get("response") is not None:
            messages += turns_of(fields.get("response"), "assistant", fields.name("response"))
        elif "prompt" in fields and "response" in fields:
            _refuse_rival_answer(messages, fields)

        if not any(message["role"] == "assistant" for message in messages):
            raise UselessRow("the conversation has no assistant turn")
        if not any(is_trained(message) and not is_blank(message) for message in messages):
            raise UselessRow("every assistant turn is empty or has weight 0")
        return {"messages": with_system(messages, fields)}


class LabelledReader(ConversationReader):
    """This reader turns KTO rows into `{"messages": [...], "label": bool}`. Only the last round's answers train."""

    takes_loss_weights = False

    def _prompt_weight(self, fields: Fields) -> int:
        return 0

    def _read(self, fields: Fields, folder: Path, note: Note) -> Record:
        if "label" not in fields:
            if "chosen" in fields or "rejected" in fields:
                raise InvalidRow(
                    "this is preference data; use --task dpo, or give each answer a row and a `label`"
                )
            raise unknown_shape(fields, "label", "label=thumbs_up")
        label = kto_label(fields)
        record = self._conversation(fields)
        messages = record["messages"]
        refuse_weighted_turns(record)
        train_only_last_round(messages)
        return self._completed(record, fields, folder, note) | {"label": label}


class TextReader(RecordReader):
    """A text reader gives `{"text": ...}`, with a list of parts if the text holds media."""

    takes_loss_weights = True

    def _document(self, fields: Fields) -> Record:
        if "text" in fields:
            return {"text": content_of(fields.get("text"), fields.name("text"))}
        if fields.filled("response") == "response" and not any(map(fields.filled, _QUESTIONS)):
            return {"text": content_of(fields.get("response"), fields.name("response"))}
        # xtuner and ms-swift store plain text as a lone answer.
        turns = messages_of(fields.get("messages") or [], fields.name("messages"), is_document=True)
        turns = [turn for turn in turns if not is_blank(turn)]
        if [turn["role"] for turn in turns] != ["assistant"]:
            if task := self.suggested_task(fields.row):
                raise InvalidRow(f"this is {task.upper()} data, with no `text`; use --task {task}")
            raise unknown_shape(fields, "`text`", "text=body")
        if not is_trained(turns[0]):
            raise UselessRow("the text has weight 0")
        if "tool_calls" in turns[0]:
            raise InvalidRow("plain text cannot hold tool calls; use --task sft")
        thought = with_reasoning_inline(turns[0] | {"content": ""})
        document = {"text": join_parts(parts_of(thought) + parts_of(turns[0]))}
        set_weight(document, loss_weight_of(turns[0]))
        return document

    def _read(self, fields: Fields, folder: Path, note: Note) -> Record:
        document = self._document(fields)
        turn = {"role": "user", "content": document["text"]}  # a turn that may hold media
        record: Record = {"messages": [turn]}
        try:
            about_media = place_media(record, fields, self.options, folder)
        except InvalidRow as problem:
            raise InvalidRow(f"{problem}{_without_media(fields)}") from None
        if isinstance(turn["content"], str):
            return document | _text_record(turn["content"])
        record["chat_template_kwargs"] = row_arguments(fields)
        share_row_settings(record, fields)
        if left := record.get("chat_template_kwargs"):
            raise InvalidRow(f"plain text has no chat template to read {quote(next(iter(left)))}; remove it")
        return document | {"text": turn["content"]} | about_media
