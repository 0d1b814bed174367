"""The C++ builders against plain NumPy versions."""

import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.data import _indices
from megatron_ext.data.batch.sampling import blend_order, epoch_order, hold_out, plan_microbatches
from tests.data.helpers import seeded

SEEDS = st.integers(0, 2**64 - 1)
SPAN = st.integers(1, 9)
CONVERSATION = st.lists(SPAN, min_size=2, max_size=6).map(
    lambda spans: [(n, i % 2) for i, n in enumerate(spans)]
)
PAIR = st.lists(SPAN, min_size=5, max_size=5).map(
    lambda spans: list(zip(spans, [0, 1, 0, 2, 3], strict=True))
)
DOCUMENTS = st.lists(CONVERSATION | PAIR, min_size=1, max_size=8)


def mix(x):
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def draws_below(bounds, seed, stream):
    state = mix(mix(np.array([seed], np.uint64)) + np.uint64(stream))
    words = mix(state + np.arange(1, len(bounds) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return [int(word) * bound >> 64 for word, bound in zip(words, bounds, strict=True)]


@seeded
@given(st.integers(0, 300), SEEDS, st.integers(0, 1000))
def test_shuffle(count, seed, epoch):
    expected = np.arange(count)
    for i, j in enumerate(draws_below(range(1, count + 1), seed, epoch)):
        expected[[i, j]] = expected[[j, i]]
    assert epoch_order(count, seed, epoch).tolist() == expected.tolist()


def test_shuffles_and_splits_are_uniform():
    orders = [tuple(epoch_order(3, seed, epoch)) for seed in range(-30, 30) for epoch in range(100)]
    splits = [tuple(hold_out(4, 2, seed)[0]) for seed in range(6000)]
    for outcomes in (orders, splits):
        counts = np.unique(outcomes, axis=0, return_counts=True)[1]
        assert len(counts) == 6 and np.abs(counts - 1000).max() < 4 * np.sqrt(6000 * 5 / 36)


@seeded
@given(st.integers(0, 200), st.floats(0, 1), SEEDS, SEEDS)
def test_split(count, share, seed, stream):
    picks, mask = int(count * share), np.zeros(count, bool)
    for i, draw in enumerate(draws_below(range(count, 0, -1), seed, stream)):
        mask[i] = draw < picks - mask.sum()
    picked, rest = _indices.split(count, picks, seed, stream)
    assert len(picked) == picks
    assert (picked.tolist(), rest.tolist()) == (np.flatnonzero(mask).tolist(), np.flatnonzero(~mask).tolist())


@seeded
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 50)), min_size=1, max_size=5), SEEDS)
def test_blend(sources, seed):
    sizes, quotas = np.array(sources).T
    taken, expected = np.zeros(len(quotas), np.int64), []
    for step in range(1, quotas.sum() + 1):
        source = np.argmax(quotas * step - taken * quotas.sum())
        expected.append((source, taken[source]))
        taken[source] += 1
    assert list(zip(*_indices.blend(quotas.tolist()), strict=True)) == expected

    uses = np.bincount(blend_order(sizes.tolist(), quotas.tolist(), seed), minlength=sizes.sum())
    for own, quota in zip(np.split(uses, np.cumsum(sizes)[:-1]), quotas, strict=True):
        assert own.sum() == quota and own.max() - own.min() <= 1


def first_fit_count(lengths, budget):
    loads = np.zeros(len(lengths), np.int64)
    for length in np.sort(lengths)[::-1]:
        loads[np.argmax((loads == 0) | (loads + length <= budget))] += length
    return np.count_nonzero(loads)


@seeded
@given(st.lists(st.integers(1, 120), max_size=40).map(np.array), st.integers(1, 5), st.integers(1, 300))
def test_microbatches_are_no_worse_than_greedy_packing(lengths, replicas, budget):
    lengths = lengths.astype(np.int64)
    plan, greedy = plan_microbatches(lengths, replicas, budget), np.zeros(replicas, np.int64)
    for length in np.sort(lengths)[::-1]:
        greedy[greedy.argmin()] += length
    assert len(plan) == replicas and sum(map(bool, plan)) == min(replicas, len(lengths))
    assert sorted(i for share in plan for group in share for i in group) == list(range(len(lengths)))
    for share in filter(None, plan):
        loads = [lengths[group].sum() for group in share]
        assert sum(loads) <= greedy.max() and loads == sorted(loads, reverse=True)
        assert all(load <= budget or len(group) == 1 for load, group in zip(loads, share, strict=True))
        assert len(share) <= first_fit_count(lengths[np.concatenate(share)], budget)


def test_microbatches_are_even_where_greedy_packing_is_not():
    lengths = np.array([3, 3, 2, 2, 2])
    assert [lengths[share[0]].sum() for share in plan_microbatches(lengths, 2, 100)] == [6, 6]
    assert [lengths[group].sum() for group in plan_microbatches(lengths, 1, 10)[0]] == [6, 6]


def written_index(path, documents, token_bytes=2):
    writer = _indices.IndexWriter(str(path), token_bytes)
    for document in documents:
        lengths, modes = np.array(document).T
        writer.append(lengths.astype(np.int32), modes.astype(np.int8), np.array([len(document)], np.int32))
    writer.finish()
    return np.fromfile(path, np.uint8)


@seeded
@given(DOCUMENTS, st.sampled_from([2, 4]), st.integers(1, 30))
def test_written_index_and_its_measure(tmp_path, documents, token_bytes, max_length):
    index = written_index(tmp_path / "a.idx", documents, token_bytes)
    lengths, modes = np.concatenate(documents).T
    code = {2: 8, 4: 4}[token_bytes]
    assert index.tobytes() == b"".join(
        [
            struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(documents) + 1),
            lengths.astype("<i4").tobytes(),
            ((np.cumsum(lengths) - lengths) * token_bytes).tobytes(),
            np.cumsum([0, *map(len, documents)]).tobytes(),
            modes.astype("i1").tobytes(),
        ]
    )
    assert _indices.check_index(index) == (
        code,
        len(lengths),
        len(documents),
        True,
        lengths.sum() * token_bytes,
    )
    for document, tokens, fit in zip(documents, *_indices.measure(index, max_length), strict=True):
        mode = np.repeat(*np.array(document).T[::-1])
        chosen, rejected, prompt = mode[mode < 2], mode[mode >= 2], document[0][0]
        if 1 not in chosen[:max_length]:
            assert (tokens, fit) == (0, 2)
        else:
            assert tokens == len(chosen[:max_length]) + len(rejected[: max_length - prompt])
            assert fit == (max(len(chosen), prompt + len(rejected)) > max_length)


def test_a_damaged_index_raises_and_never_crashes(tmp_path):
    whole = written_index(tmp_path / "a.idx", [[(3, 0), (2, 1)], [(1, 0), (2, 1), (2, 2)]])
    modes_start = len(whole) - 5
    for size in set(range(len(whole))) - {modes_start}:  # without its modes, it is a plain Megatron index
        with pytest.raises(ValueError, match="truncated"):
            _indices.check_index(whole[:size])
    for position in range(len(whole)):
        for flip in (0x01, 0x40, 0x80, 0xFF):
            damaged = whole.copy()
            damaged[position] ^= flip
            with contextlib.suppress(ValueError):
                _indices.measure(damaged, 4)
            with contextlib.suppress(ValueError):
                described = _indices.check_index(damaged)
                moves_an_edge_or_mode = position >= modes_start - 16
                assert described != _indices.check_index(whole) or moves_an_edge_or_mode


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (_indices.shuffle, (-1, 0, 0)),
        (_indices.split, (3, 4, 0, 0)),
        (_indices.blend, ([1, -1],)),
        (_indices.plan_microbatches, ([1], 0, 1)),
        (_indices.plan_microbatches, ([1], 1, 0)),
        (_indices.plan_microbatches, ([0], 1, 1)),
    ],
)
def test_bad_arguments_raise(function, arguments):
    with pytest.raises(ValueError):
        function(*arguments)
