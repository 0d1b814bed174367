"""List the kinds of record that data can hold. An objective declares which one it trains on."""

from dataclasses import dataclass, replace

from megatron_ext.data.records.conversations import ConversationReader, LabelledReader, TextReader
from megatron_ext.data.records.dialects import RecordReader
from megatron_ext.data.records.pairs import PairReader, RewardPairReader
from megatron_ext.options.data import Task
from megatron_ext.util.errors import InputError


@dataclass(frozen=True)
class RecordKind:
    """A record kind tells the data pipeline how to read, count and batch one task's data."""

    task: Task  # names this kind in stored shards, in messages, and in `preprocess --task`
    unit: str  # the plural noun for its samples in messages
    reader: type[RecordReader]
    answers: int  # how many are scored in each sample
    windowed: bool = False  # records have no turns; they are laid end to end, and cut into full windows
    asked_by: str | None = None  # the --task that asks for this kind, if that is not `task`
    reads_any: bool = False  # whether records of every other kind can be read as this one

    def require(self, found: "RecordKind", name: object, advice: str = "") -> None:
        if found.task != self.task and not self.reads_any:
            asked = self.asked_by or self.task
            raise InputError(
                f"{name} holds {found.task} data, and --task is {asked}; change one of them{advice}"
            )


CONVERSATION = RecordKind("sft", "samples", ConversationReader, answers=1)
PAIR = RecordKind("dpo", "pairs", PairReader, answers=2)
REWARD_PAIR = replace(PAIR, reader=RewardPairReader, asked_by="reward")  # the same shards serve
TEXT = RecordKind("pretrain", "samples", TextReader, answers=1, windowed=True)
LABELLED = RecordKind("kto", "samples", LabelledReader, answers=1)
KINDS = {kind.task: kind for kind in (CONVERSATION, PAIR, TEXT, LABELLED)}
