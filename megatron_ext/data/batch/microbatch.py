"""The mask builder: turns samples into tokens, positions, targets, and who may attend to whom.

Both forms feed the model only what a target needs, unless asked: nothing after an answer's last trained token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.media.modalities import Ints, Media, Positions, Tower
from megatron_ext.data.samples import Pair, Sample, answers_of

Form = Literal["packed", "stacked"]
_SHORTEST_PREFIX = 8  # tokens; anything shorter is only the template's first header


@dataclass(frozen=True)
class TowerBatch:
    """What one tower encodes. A pair's media are here once, in either form."""

    items: tuple[Media, ...]
    identities: Ints  # [rows]: as `Microbatch.identities`
    # [placeholders] each: the token s * B + b, and which of the tower's features replaces it
    places: Ints
    features: Ints
    # Each item's pixels or spectrogram. Only ranks that hold the tower's first block fill it.
    inputs: list[NDArray[np.number]] = field(default_factory=list)


@dataclass(frozen=True)
class Microbatch:
    """B rows of S tokens. Packed, B is 1 and a pair is `prompt | chosen | rejected`.

    Packed samples may likewise share a prefix, such as a system prompt, with a sample before them.
    Stacked, there is a row per answer, all chosen over all rejected, padded on the right.
    """

    tokens: Ints  # [B, S]
    positions: Positions  # [B, S]; with media on a rotary grid, [3, B, S] for time, height and width
    # [B, S]: names a token within its step, the same in either form and any microbatch
    identities: Ints
    # Packed only, [segments, 4]: start, length, prefix start, prefix length. A segment's tokens see the
    # whole prefix, and each other causally.
    segments: Ints | None
    # [targets] each: the token s * B + b whose hidden state predicts a target, answer by answer
    sources: Ints
    targets: Ints
    answer_lengths: Ints  # [samples, 1 or 2]: the number of targets, chosen then rejected
    slots: Ints  # [samples]: places in the global batch
    answer_tokens: tuple[Ints, ...]  # for each answer in turn: the s * B + b of its conversation's tokens
    towers: dict[Tower, TowerBatch] = field(default_factory=dict)  # those that have something to encode

    @property
    def token_counts(self) -> Ints:
        """[S * B]: how many conversations each token is part of. Padding is part of none."""
        return np.bincount(np.concatenate(self.answer_tokens), minlength=self.tokens.size)

    def attention_mask(self) -> NDArray[np.bool_]:
        """[B, 1, S, S], True where a query (row) sees a key. A read-only view, whatever B is."""
        rows, length = self.tokens.shape
        if self.segments is None:
            mask = np.tri(length, dtype=bool)  # padding is on the right, so no real token sees it
        else:
            mask = np.zeros((length, length), dtype=bool)
            for start, size, prefix_start, prefix_size in self.segments:
                mask[start : start + size, start : start + size] = np.tri(size, dtype=bool)
                mask[start : start + size, prefix_start : prefix_start + prefix_size] = True
        return np.broadcast_to(mask, (rows, 1, length, length))


@dataclass(frozen=True)
class _Answer:
    tokens: Ints  # the conversation up to the token that predicts its last target
    positions: Positions  # [tokens], or [axes, tokens]
    identities: Ints
    sources: Ints
    targets: Ints
    shared: int  # leading tokens that an earlier answer already holds
    media: tuple[Media, ...]


def _answers(sample: Sample | Pair, slot: int, every_token: bool) -> list[_Answer]:
    answers = []
    for side, conversation in enumerate(answers_of(sample)):
        trained = np.flatnonzero(conversation.trained)
        shared = sample.prompt_length if side and isinstance(sample, Pair) else 0
        tokens = conversation.ids if every_token else conversation.ids[: trained[-1]]
        identities = np.arange(len(tokens)) + (slot << 32)
        identities[shared:] += side << 31
        targets = conversation.ids[trained]
        media = tuple(item for item in conversation.media if item.start < len(tokens))
        positions = media[0].format.positions(tokens, media) if media else np.arange(len(tokens))
        answers.append(_Answer(tokens, positions, identities, trained - 1, targets, shared, media))
    return answers


def _share_prefixes(samples: list[_Answer]) -> list[_Answer]:
    """Each sample shares the prefix that it has in common with the last one that is held whole."""
    result = samples[:1]
    whole = samples[0]
    for sample in samples[1:]:
        size = 0 if sample.media or whole.media else min(len(sample.tokens), len(whole.tokens))
        common = int(np.argmin(np.r_[sample.tokens[:size] == whole.tokens[:size], False]))
        if common < _SHORTEST_PREFIX:
            whole = sample
            common = 0
        result.append(replace(sample, shared=common))
    return result


def _lay_out(answers: list[list[_Answer]], form: Form) -> tuple[list[tuple[int, int, int]], Ints | None]:
    """Each answer's (row, column of its token 0, tokens left out), and the segments of the packed form."""
    if form == "stacked":
        sides = range(len(answers[0]))
        return [(side * len(answers) + index, 0, 0) for index in range(len(answers)) for side in sides], None
    places = []
    segments = []
    prefix_start = 0
    end = 0
    for answer in (answer for sample in answers for answer in sample):
        prefix_start = prefix_start if answer.shared else end
        places.append((0, end - answer.shared, answer.shared))
        if own := len(answer.tokens) - answer.shared:
            segments.append((end, own, prefix_start, answer.shared))
            end += own
    return places, np.array(segments, dtype=np.int64)


def _tower_batch(
    tower: Tower, by_sample: list[list[_Answer]], places: list[tuple[int, int, int]], rows: int
) -> TowerBatch | None:
    items: list[Media] = []
    identities = []
    spots = []
    features = []
    done = 0
    answer_places = iter(places)
    for sample in by_sample:
        own = [next(answer_places) for _ in sample]
        first = sample[0]
        if not (media := [item for item in first.media if item.rows(tower)]):
            continue
        spans = ((item, first.tokens[item.start : item.start + item.length]) for item in media)
        by_item = [item.start + np.flatnonzero(ids == item.placeholder(tower)) for item, ids in spans]
        columns = np.hstack(by_item)
        for row, column, skipped in own:
            if not skipped:
                spots.append((column + columns) * rows + row)
                features.append(done + np.arange(len(columns)))
        identities.append(first.identities[0] + np.arange(sum(item.rows(tower) for item in media)))
        items += media
        done += len(columns)
    if not items:
        return None
    return TowerBatch(tuple(items), np.hstack(identities), np.hstack(spots), np.hstack(features))


def build_microbatch(
    samples: Sequence[Sample | Pair],
    slots: Sequence[int] | Ints,
    form: Form = "packed",
    multiple: int = 1,
    share_prefixes: bool = False,
    every_token: bool = False,
) -> Microbatch:
    """`multiple` divides S, for CP and sequence parallelism; the padding it adds is never a source."""
    by_sample = [
        _answers(sample, int(slot), every_token) for sample, slot in zip(samples, slots, strict=True)
    ]
    if share_prefixes and form == "packed" and isinstance(samples[0], Sample):
        # Sorted, samples that start alike are neighbours.
        order = sorted(range(len(samples)), key=lambda index: by_sample[index][0].tokens.tobytes())
        by_sample = [[answer] for answer in _share_prefixes([by_sample[index][0] for index in order])]
        slots = np.asarray(slots)[order]
    places, segments = _lay_out(by_sample, form)
    answers = [answer for sample in by_sample for answer in sample]
    used = max(column + len(answer.tokens) for answer, (_, column, _) in zip(answers, places, strict=True))
    rows = 1 if form == "packed" else len(answers)
    length = used + -used % multiple
    if segments is not None and length > used:
        segments = np.vstack([segments, [used, length - used, used, 0]])

    axes = max(answer.positions.shape[:-1] for answer in answers)  # text is alike on each
    tokens, identities = np.zeros((2, rows, length), dtype=np.int64)
    positions = np.zeros(
        (*axes, rows, length), dtype=np.result_type(*{answer.positions.dtype for answer in answers})
    )
    answer_tokens = []
    prompt_column = 0
    for answer, (row, column, skipped) in zip(answers, places, strict=True):
        own = slice(column + skipped, column + len(answer.tokens))
        tokens[row, own] = answer.tokens[skipped:]
        positions[..., row, own] = answer.positions[..., skipped:]
        identities[row, own] = answer.identities[skipped:]
        prompt_column = prompt_column if skipped else column
        columns = np.r_[prompt_column : prompt_column + skipped, own][: len(answer.tokens)]
        answer_tokens.append(columns * rows + row)
    sources = [own[answer.sources] for answer, own in zip(answers, answer_tokens, strict=True)]
    towers = {tower: _tower_batch(tower, by_sample, places, rows) for tower in get_args(Tower)}
    return Microbatch(
        tokens=tokens,
        positions=positions,
        identities=identities,
        segments=segments,
        sources=np.concatenate(sources),
        targets=np.concatenate([answer.targets for answer in answers]).astype(np.int64),
        answer_lengths=np.array([[len(answer.targets) for answer in sample] for sample in by_sample]),
        slots=np.asarray(slots, dtype=np.int64),
        answer_tokens=tuple(answer_tokens),
        towers={tower: batch for tower, batch in towers.items() if batch},
    )
