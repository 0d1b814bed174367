"""Write and read files with a line for each row and its answers, as `generate --keep all` gives them."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from megatron_ext.data.prompts.rows import Answer, Answered, Prompts
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError, RunError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import json_line

_DRAWN_KEYS = ("message", "token_ids", "log_probs", "finish")  # of an answer, before any reward
_DECIMALS = 6  # of a log-prob; the rest is rounding error


def line_of(answered: Answered, prompt_ids: list[int]) -> JsonObject:
    answers = [
        {
            "message": message,
            "token_ids": answer.token_ids,
            "log_probs": [round(value, _DECIMALS) + 0.0 for value in answer.log_probs],  # never -0.0
            "finish": answer.finish,
        }
        for answer, message in zip(answered.answers, answered.messages, strict=True)
    ]
    return {"row": answered.row.number, "prompt_ids": prompt_ids, "answers": answers}


def answered_in(line: JsonObject, prompts: Prompts, index: int) -> Answered:
    answers = [Answer(each["token_ids"], each["log_probs"], each["finish"]) for each in line["answers"]]
    return Answered(prompts.row(index), answers, [each["message"] for each in line["answers"]])


def without_rewards(line: JsonObject) -> JsonObject:
    return line | {"answers": [{key: answer[key] for key in _DRAWN_KEYS} for answer in line["answers"]]}


def encoded(line: JsonObject) -> bytes:
    return json_line(line).encode() + b"\n"


@contextmanager
def keeping_answers(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into an error that says how to go on."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"could not write {path}: {error.strerror}. The answers so far are kept; add --resume to go on"
        ) from None


def _is_line_of(text: bytes, row: int, answers: int) -> bool:
    try:
        line = without_rewards(json.loads(text))
        return bool(line["row"] == row and len(line["answers"]) == answers and line["prompt_ids"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


@dataclass(frozen=True)
class AnswerLines:
    """`AnswerLines` is a file that only grows, and whose line n holds the answers to the data's prompt n."""

    path: Path

    def append(self, lines: Iterable[JsonObject]) -> None:
        with keeping_answers(self.path), self.path.open("ab") as file:
            file.writelines(map(encoded, lines))

    def read(self, start: int = 0) -> Iterator[JsonObject]:
        """Yield the lines from number `start`, which counts from 0. Lines that are appended meanwhile follow."""
        with self.path.open("rb") as file:
            for text in islice(file, start, None):
                progress.tick()
                yield json.loads(text)

    def recover(self, prompts: Prompts, answers: int) -> int:
        """Cut off a last line that a killed run left unfinished, check the others, and return their number."""
        if not self.path.exists():
            return 0
        count = 0
        size = 0
        with self.path.open("rb") as file, progress.track("Reading the earlier answers") as advance:
            for text in file:
                if not text.endswith(b"\n"):
                    os.truncate(self.path, size)
                    break
                if count == len(prompts) or not _is_line_of(text, prompts.row(count).number, answers):
                    raise InputError(
                        f"{self.path}:{count + 1}: this is not the line that `generate` wrote there",
                        "delete it and the lines after it, or start again with --overwrite",
                    )
                count += 1
                size += len(text)
                advance(1)
        return count
