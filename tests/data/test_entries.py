"""Each data entry's share of the samples, its cap, and the system prompt."""

from tests.data.test_loading import numbered, places


def test_entries_are_named_with_their_sizes(prepare, tmp_path):
    a, b, c = (
        str(numbered(tmp_path / f"{name}.jsonl", n)) for name, n in zip("abc", (2, 18, 3), strict=True)
    )
    data = prepare([a, b], eval_data=[c, a])
    assert (data.sources, data.held_out_sources) == (((a, 2), (b, 18)), ((c, 3), (a, 2)))
    data = prepare([a, b], eval_split=0.1)
    assert (data.sources, data.held_out_sources) == (((a, 2), (b, 16)), ((b, 2),))
    assert all(place.startswith("b.jsonl") for place in places(data.held_out))
    data = prepare([a, b], data_weights=[1, 1])
    assert (data.sources, data.held_out_sources) == ((), ())
