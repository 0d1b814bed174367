"""Reads a prompt with a chosen and a rejected answer."""

from pathlib import Path

from megatron_ext.data.read.columns import Fields
from megatron_ext.data.records.dialects import RecordReader, unknown_shape, with_system
from megatron_ext.data.records.marks import is_undesirable, refuse_rejected_inputs
from megatron_ext.data.records.messages import messages_of, transcript_of, turns_of, without_call_ids
from megatron_ext.data.records.parts import Message, Record, is_trained
from megatron_ext.data.report import InvalidRow, Note, UselessRow


class PairReader(RecordReader):
    """Gives `{"prompt": [...], "chosen": [turn], "rejected": [turn]}`."""

    def _read(self, fields: Fields, folder: Path, note: Note) -> Record:
        record = self._pair(fields)
        if is_undesirable(fields, note):
            raise InvalidRow(
                f"{fields.name('label')} is false, which has no meaning for a pair; put the better answer in "
                "chosen, and give --columns label="
            )
        return self._completed(record, fields, folder, note)

    def _side(self, value: object, what: str) -> list[Message]:
        turns = (isinstance(value, str) and transcript_of(value)) or turns_of(value, "assistant", what)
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

        prompt = self._whole_prompt(chosen_context, turns, better, fields)
        if better == worse:
            raise UselessRow("chosen and rejected are identical")
        if not (is_trained(better) and is_trained(worse)):
            raise UselessRow("an answer has weight 0")
        return {"prompt": with_system(prompt, fields), "chosen": [better], "rejected": [worse]}

    def _whole_prompt(
        self, prompt: list[Message], turns: object, better: Message, fields: Fields
    ) -> list[Message]:
        """`prompt` is what the sides hold before their answers. The rest is in `turns` or in the prompt's columns."""
        if not any(message["role"] == "user" for message in prompt[:2]) or prompt[0]["role"] == "assistant":
            question = messages_of(turns, fields.name("messages")) if turns else self._question(fields)
            prompt = question + prompt
            if prompt and prompt[-1] == better:
                prompt.pop()
        elif isinstance(fields.get("prompt"), list):
            stated = self._question(fields)
            if list(map(without_call_ids, stated)) != list(map(without_call_ids, prompt[: len(stated)])):
                raise InvalidRow(
                    f"{fields.name('prompt')} differs from the prompt inside chosen and rejected"
                )
        if not prompt:
            raise unknown_shape(fields, "prompt", "prompt=title")
        return prompt
