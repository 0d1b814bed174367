"""The kinds of record that data can hold. An objective declares which one it trains on."""

from dataclasses import dataclass

from megatron_ext.data.samples import Task


@dataclass(frozen=True)
class RecordKind:
    task: Task  # names this kind in stored shards, in messages, and in `preprocess --task`
    unit: str  # what a count of them is called
    answers: int  # scored in each sample


CONVERSATION = RecordKind("sft", "samples", answers=1)
PAIR = RecordKind("dpo", "pairs", answers=2)
TEXT = RecordKind("pretrain", "samples", answers=1)
KINDS = {kind.task: kind for kind in (CONVERSATION, PAIR, TEXT)}
