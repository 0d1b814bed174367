"""Make prompts from rows that are in memory, as those of `chat` and `--sample-prompts` are."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.batch.datasets import Recipe
from megatron_ext.data.prompts.encoding import PromptEncoder
from megatron_ext.data.prompts.loading import TRAINING_OPTIONS, room_for, with_models_stops
from megatron_ext.data.prompts.rows import PromptRow
from megatron_ext.data.read.columns import Columns
from megatron_ext.data.report import InvalidRow, UselessRow
from megatron_ext.data.samples import Sample
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError


@dataclass(frozen=True)
class ListedPrompts:
    """This dataset holds a few prompts, with their tokens."""

    samples: tuple[Sample, ...]
    rows: tuple[PromptRow, ...]

    @property
    def fingerprint(self) -> str:
        return digest(
            [[sample.ids.tolist(), [item.digest for item in sample.media]] for sample in self.samples]
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.array([self.samples[index].length for index in indices], np.int64)

    def locate(self, index: int) -> str:
        return self.rows[index].place

    def row(self, index: int) -> PromptRow:
        return self.rows[index]


@dataclass(frozen=True)
class PromptMaker(Recipe):
    """A prompt maker tokenizes rows as a job's data files are tokenized. `longest` is as in `room_for`."""

    options: EncodingOptions
    model: TargetModel
    longest: int | None = None

    @cached_property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self.options.without(*TRAINING_OPTIONS), self.model)

    @cached_property
    def _standard_encoder(self) -> PromptEncoder:
        """Return the encoder of strings and turns, to which the names of the user's columns do not apply."""
        encoder = PromptEncoder(self._encoder.options, self.model)
        encoder.reader.columns = Columns()
        return encoder

    @property
    def _takes_turns(self) -> bool:
        return bool(self.options.sep_token is not None or self.model.tokenizer.chat_template)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        stops = self._standard_encoder.encoder(of_text=not self._takes_turns).stop_ids
        return with_models_stops(stops, self.model)

    def _prompt(self, row: object, folder: Path, plain: bool) -> tuple[Sample, PromptRow]:
        encoder = self._encoder if isinstance(row, dict) else self._standard_encoder
        if isinstance(row, str):
            try:
                row.encode()
            except UnicodeEncodeError:
                raise InvalidRow("the text is not valid UTF-8") from None
            is_turn = self._takes_turns and not plain
            row = [{"role": "user", "content": row}] if is_turn else {"text": row}
        if isinstance(row, list):
            row = {"messages": row}
        record = encoder.reader.record(deepcopy(row), folder)
        document, described = encoder.encode(record, folder, lambda _: None)
        self.model.check_embedded(max(document.ids), "the prompt")
        ids = np.array(document.ids, np.int64)
        return Sample(ids, np.zeros(len(ids), np.bool_), document.media), described

    def prompts(
        self, rows: Iterable[object], name: str = "prompt", folder: Path = Path(), *, plain: bool = False
    ) -> ListedPrompts:
        """Return the prompts of `rows`, which messages call `name` with a number. Media paths start in `folder`.

        A row is an object in any dialect, a list of turns, or a string. A string is a user's turn, or text to
        continue if it is `plain` or the model has no chat template.
        """
        room = room_for(self.options, self.model, self.longest)
        samples = []
        described = []
        for number, row in enumerate(rows, 1):
            place = f"{name} {number}"
            try:
                sample, found = self._prompt(row, self.options.media_folder or folder, plain)
            except (InvalidRow, UselessRow) as problem:
                raise InputError(f"{place}: {problem}") from None
            if sample.length >= room.tokens:
                raise room.refusal(place, sample.length)
            samples.append(sample)
            described.append(replace(found, number=number, place=place))
        return ListedPrompts(tuple(samples), tuple(described))
