"""Read a prompt with a chosen and a rejected answer."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import takewhile
from pathlib import Path

from megatron_ext.data.read.columns import Fields
from megatron_ext.data.records.dialects import RecordReader, unknown_shape, with_system
from megatron_ext.data.records.labels import is_undesirable
from megatron_ext.data.records.messages import messages_of, transcript_of, turns_of, without_call_ids
from megatron_ext.data.records.parts import (
    MEDIA_KINDS,
    Message,
    Record,
    after_last_question,
    is_trained,
    media_in,
)
from megatron_ext.data.records.schemas import as_tools, functions_of
from megatron_ext.data.report import InvalidRow, Note, UselessRow


def _has_margin(fields: Fields) -> bool:
    return fields.peek("margin") not in (None, "", 0, "0")


def _refuse_rejected_inputs(fields: Fields) -> None:
    """Refuse a rejected side whose media or tools differ from the chosen side's, as ms-swift allows."""

    def listed(kind: str, value: object) -> Sequence[object]:
        if kind == "tools":
            return as_tools(functions_of(value))
        return value if isinstance(value, list) else [value]

    for kind in (*MEDIA_KINDS, "tools"):
        rejected = fields.get(f"rejected_{kind}")
        if rejected not in (None, "", []) and listed(kind, rejected) != listed(kind, fields.get(kind)):
            raise InvalidRow(
                f"chosen and rejected do not share a prompt: {fields.name(f'rejected_{kind}')} differs from "
                f"{fields.name(kind)}"
            )


class PairReader(RecordReader):
    """A pair reader gives lists of `prompt`, `chosen` and `rejected` turns. A side starts and ends with an answer."""

    def _read(self, fields: Fields, folder: Path, note: Note) -> Record:
        record = self._pair(fields)
        if record["chosen"] == record["rejected"] and not fields.peek("rejected_objects"):
            raise UselessRow("chosen and rejected are identical")
        if not (is_trained(record["chosen"][-1]) and is_trained(record["rejected"][-1])):
            raise UselessRow("an answer has weight 0")
        if is_undesirable(fields):
            raise InvalidRow(
                f"{fields.name('label')} is false, which has no meaning for a pair; put the better answer in "
                "chosen, and give --columns label="
            )
        if _has_margin(fields):
            note("`margin` is not read: DPO has no use for it, and a reward model takes one --reward-margin")
        record = self._completed(record, fields, folder, note)
        if media_in(record["chosen"] + record["rejected"]):
            raise InvalidRow(
                "a side holds media, and a pair may have them only in its prompt; move or remove them"
            )
        return record

    def _side(self, value: object, what: str) -> list[Message]:
        turns = transcript_of(value) if isinstance(value, str) else None
        if turns is None:
            turns = turns_of(value, "assistant", what)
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
                elif task := self.suggested_task(fields.row):
                    raise InvalidRow(
                        f"this is {task.upper()} data, with no chosen and rejected; use --task {task}"
                    )
                else:
                    raise unknown_shape(fields, "chosen and rejected answers", "chosen=good rejected=bad")
            elif chosen is None:
                # In ms-swift, `messages` ends with the chosen answer.
                chosen = messages_of(turns, fields.name("messages")) if turns else turns
                turns = None
        better = self._side(chosen, f"the chosen answer ({fields.name('chosen')})")
        worse = self._side(rejected, f"the rejected answer ({fields.name('rejected')})")
        if "chosen" not in fields and not after_last_question(worse):
            worse = deepcopy(better[: after_last_question(better)]) + worse  # as ms-swift replaces them
        _refuse_rejected_inputs(fields)
        shared = self._shared_turns(better, worse)
        prompt = self._whole_prompt(better[:shared], turns, better[shared:], fields)
        return {"prompt": with_system(prompt, fields), "chosen": better[shared:], "rejected": worse[shared:]}

    def _shared_turns(self, better: list[Message], worse: list[Message]) -> int:
        """Count the turns that come before the first answers in which the two sides differ."""
        alike = (
            without_call_ids(a) == without_call_ids(b) for a, b in zip(better[:-1], worse[:-1], strict=False)
        )
        shared = sum(takewhile(bool, alike))
        if {better[shared]["role"], worse[shared]["role"]} != {"assistant"}:
            raise InvalidRow("chosen and rejected do not share a prompt: they must first differ in an answer")
        if max(len(better), len(worse)) > shared + 1 and self.options.train_turns == "rendered":
            raise InvalidRow("a side has several turns, which --train-turns rendered cannot train; use all")
        return shared

    def _whole_prompt(
        self, prompt: list[Message], turns: object, better: list[Message], fields: Fields
    ) -> list[Message]:
        """Complete a preference pair's shared `prompt`, if it lacks its question, from `turns` or prompt columns."""
        if not any(message["role"] == "user" for message in prompt[:2]) or prompt[0]["role"] == "assistant":
            question = messages_of(turns, fields.name("messages")) if turns else self._question(fields)
            prompt = question + prompt
            if prompt[-len(better) :] == better:
                del prompt[-len(better) :]
        elif isinstance(fields.get("prompt"), list):
            stated = self._question(fields)
            if list(map(without_call_ids, stated)) != list(map(without_call_ids, prompt[: len(stated)])):
                raise InvalidRow(
                    f"{fields.name('prompt')} differs from the prompt inside chosen and rejected"
                )
        if not prompt:
            raise unknown_shape(fields, "prompt", "prompt=title")
        return prompt


class RewardPairReader(PairReader):
    """A reward model's pair reader refuses a `margin`, which TRL and ms-swift subtract from the reward gap."""

    def _read(self, fields: Fields, folder: Path, note: Note) -> Record:
        if _has_margin(fields):
            raise InvalidRow(
                f"{fields.name('margin')} gives the pair a margin of its own, which is not implemented; give "
                "--columns margin= to ignore it, and --reward-margin for one margin for all"
            )
        return super()._read(fields, folder, note)
