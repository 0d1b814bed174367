"""Rows and answers that are written out, so that rewards can be tested without a sampler."""

from dataclasses import dataclass
from types import SimpleNamespace

from megatron_ext.data.prompts.rows import Answer, Answered, PromptRow
from tests import tiny


def answered(*replies, number=1, prompt=None, tools=None, reference=None, finish="stop", **columns):
    """Each reply is a text, or an assistant turn with the text that it was parsed from under `written`."""
    tokenizer = tiny.tokenizer()
    turns = [
        {"role": "assistant"} | ({"content": each} if isinstance(each, str) else each) for each in replies
    ]
    answers = []
    for turn in turns:
        ids = tokenizer.encode(turn.pop("written", turn["content"]), add_special_tokens=False)
        ids += [tokenizer.eos_token_id] * (finish == "stop")
        answers.append(Answer(ids, [0.0] * len(ids), finish))
    prompt = prompt or [{"role": "user", "content": "the river"}]
    place = f"data.jsonl:{number}"
    row = PromptRow(number, place, prompt, tools, reference, columns, is_continued=isinstance(prompt, str))
    return Answered(row, answers, turns)


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass
class Rows:
    """The part of `Prompts` that rewards read."""

    answered: list

    def __len__(self):
        return len(self.answered)

    def __getitem__(self, index):
        return SimpleNamespace(media=())

    def row(self, index):
        return self.answered[index].row
