"""Read a run's `samples.json`, and arrange the answers of one run or of several under their prompts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from megatron_ext.util.errors import InputError
from megatron_ext.util.files import read_json

_MOST_PROMPTS = 50  # in one section of a page


class _Prompted(BaseModel):
    prompt: str


class _Sample(_Prompted):
    before: str
    after: str


class _Judged(_Prompted):
    place: str
    solution: str | None = None
    answer: str
    reward: float | None = None


class _Validation(BaseModel):
    step: int = 0
    answers: list[_Judged] = []


class StoredAnswers(BaseModel):
    """Stored answers are the content of `samples.json`. The field names are the stored keys."""

    samples: list[_Sample] = []
    validation: _Validation = _Validation()


def read_answers(folder: Path) -> StoredAnswers:
    """Return a run's answers. Most runs have none, and a damaged file must not cost a run its report."""
    with suppress(InputError, ValueError):
        return StoredAnswers.model_validate(read_json(folder / "samples.json"))
    return StoredAnswers()


@dataclass(frozen=True)
class Cell:
    """A cell is one answer on a page. Its label may be the name of a run."""

    label: str
    text: str
    reward: float | None = None
    is_of_run: bool = False


@dataclass(frozen=True)
class Exchange:
    prompt: str
    cells: list[Cell]
    place: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    note: str
    exchanges: list[Exchange]


_Row = TypeVar("_Row", bound=_Prompted)


def _by_prompt(rows_of_runs: Mapping[str, Sequence[_Row]]) -> Iterator[tuple[_Row, dict[str, _Row]]]:
    """Yield each prompt's first row, and its row in every run that has it. Repeats are matched in their order."""
    matched = defaultdict[tuple[str, int], dict[str, _Row]](dict)
    for name, rows in rows_of_runs.items():
        seen = Counter[str]()
        for row in rows:
            seen[row.prompt] += 1
            matched[row.prompt, seen[row.prompt]][name] = row
    for by_run in matched.values():
        yield next(iter(by_run.values())), by_run


def _section(title: str, note: str, exchanges: list[Exchange]) -> Section:
    if len(exchanges) > _MOST_PROMPTS:
        note += f" These are {_MOST_PROMPTS} of the {len(exchanges):,} prompts in samples.json."
    return Section(title, note.strip(), exchanges[:_MOST_PROMPTS])


def _judged(row: _Judged, answers: list[Cell]) -> Exchange:
    solution = [Cell("Solution", row.solution)] if row.solution else []
    return Exchange(row.prompt, [*solution, *answers], row.place)


def answers_of_one(stored: StoredAnswers) -> dict[str, Section]:
    """Return the sections of a run's own page, by their ids."""
    samples = [
        Exchange(row.prompt, [Cell("Before", row.before), Cell("After", row.after)]) for row in stored.samples
    ]
    worst_first = sorted(stored.validation.answers, key=lambda row: (row.reward is None, row.reward))
    judged = [_judged(row, [Cell("Answer", row.answer, row.reward)]) for row in worst_first]
    note = f"The answers that were kept of step {stored.validation.step:,}, with the lowest reward first."
    return {
        "samples": _section("Sample answers", "", samples),
        "judged": _section("Answers in validation", note, judged),
    }


def _disagreement(exchange: Exchange) -> tuple[bool, bool, bool]:
    """Return whether the runs' rewards for a prompt differ, whether their answers do, and whether several have it."""
    answers = [cell for cell in exchange.cells if cell.is_of_run]
    rewards = {cell.reward for cell in answers}
    texts = {cell.text for cell in answers}
    return len(rewards) > 1, len(texts) > 1, len(answers) > 1


def answers_of_several(stored: Mapping[str, StoredAnswers]) -> dict[str, Section]:
    """Return the sections of a comparison, by their ids. `stored` has each run's answers under its name."""
    samples = []
    for first, rows in _by_prompt({name: run.samples for name, run in stored.items()}):
        cells = [Cell(name, row.after, is_of_run=True) for name, row in rows.items()]
        if all(row.before == first.before for row in rows.values()):
            cells.insert(0, Cell("Before training", first.before))
        samples.append(Exchange(first.prompt, cells))

    validations = {name: run.validation for name, run in stored.items() if run.validation.answers}
    judged = []
    for row, by_run in _by_prompt({name: run.answers for name, run in validations.items()}):
        cells = [Cell(name, own.answer, own.reward, is_of_run=True) for name, own in by_run.items()]
        judged.append(_judged(row, cells))
    judged.sort(key=_disagreement, reverse=True)
    steps = ", ".join(f"step {run.step:,} of {name}" for name, run in validations.items())
    note = f"The answers that were kept of {steps}. Prompts on which the runs disagree come first."
    return {
        "samples": _section("Sample answers", "", samples),
        "judged": _section("Answers in validation", note, judged),
    }
