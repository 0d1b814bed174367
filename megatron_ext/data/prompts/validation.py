"""Open the prompts of exactly those rows that a job's validation data holds."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.batch.datasets import Conversations, Selection, chain
from megatron_ext.data.loading import TrainingData
from megatron_ext.data.origins import innermost
from megatron_ext.data.prompts.loading import PromptData, PromptLoader, PromptView, with_models_stops
from megatron_ext.data.samples import Dataset
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.options.data import DataOptions
from megatron_ext.util.digests import digest
from megatron_ext.util.errors import InputError


@dataclass(frozen=True)
class _Listed(Selection):
    """This selection lists its positions, and uses no seed."""

    positions: NDArray[np.int64]

    @property
    def fingerprint(self) -> str:
        return digest([self.source.fingerprint, self.positions.tolist()])

    @property
    def _positions(self) -> NDArray[np.int64]:
        return self.positions


def _samples_by_document(dataset: Dataset) -> dict[Path, dict[int, list[int]]]:
    """Return a dataset's indices by the prefix and the document that they read. A repeated row has several."""
    found: dict[Path, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in range(len(dataset)):
        part, position = innermost(dataset, index)
        if not isinstance(part, Conversations):
            raise InputError(
                "plain text is cut into windows, which have no prompts to answer",
                "use `generate` on the data",
            )
        found[part.prefix][part.document(position)].append(index)
    return found


def _kept_counts(
    sources: tuple[tuple[str, int], ...], is_kept: NDArray[np.bool_]
) -> tuple[tuple[str, int], ...]:
    counts = []
    start = 0
    for name, size in sources:
        counts.append((name, int(is_kept[start : start + size].sum())))
        start += size
    return tuple((name, count) for name, count in counts if count)


def held_out_prompts(
    data: TrainingData,
    options: DataOptions,
    model: TargetModel,
    timeout: float = 600.0,
    longest: int | None = None,
    *,
    of_train: bool = False,
) -> PromptData:
    """Return data whose `train` has the prompts of `data.held_out`, or with `of_train` those of `data.train`.

    They are in the same order, without any that fills the model's context. --max-length has chosen the rows, and
    does not apply again. A row's number is within its file.
    """
    origins = data.origins
    dataset = origins.trained if of_train else origins.validated
    assert dataset is not None
    loader = PromptLoader(options.without("max_length"), model, timeout, longest)
    parts: list[Dataset] = []
    positions = np.full(len(dataset), -1)
    for prefix, samples in _samples_by_document(dataset).items():
        documents = sorted(samples)
        source = origins.sources[prefix]
        if isinstance(source, Path):
            part = loader.some_documents(prefix, str(source), documents)
        else:
            part = loader.some_rows(source, [origins.row_of(prefix, document) for document in documents])
        for position, number in enumerate(part.positions.tolist(), sum(map(len, parts))):
            positions[samples[documents[number]]] = position
        parts.append(part)
    is_kept = positions >= 0
    if not is_kept.any():
        raise loader.nothing_left("the data" if of_train else "the validation data")
    prompts = PromptView(_Listed(chain(parts), 0, positions[is_kept]))
    summary = {"samples": len(prompts), "media_items": loader.media_items}
    return PromptData(
        prompts,
        None,
        with_models_stops([*data.stop_token_ids, *loader.stop_ids], model),
        data.tokenizer_use,
        summary,
        loader.stamps,
        sources=_kept_counts(data.sources if of_train else data.held_out_sources, is_kept),
        media_format=loader.media_format,
        has_only_turns=not loader.has_text,
        kept=np.flatnonzero(is_kept),
    )
