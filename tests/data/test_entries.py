"""Each data entry's share of the samples, its cap, and the system prompt."""

import json
from collections import Counter

import pytest

from megatron_ext import InputError, preprocess
from megatron_ext.options.data import DataOptions
from tests.data.helpers import (
    as_json,
    assert_consistent,
    chat,
    load_for,
    numbered,
    places,
    read,
    templated,
    user,
    write_megatron,
    write_rows,
)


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


def test_a_cap_reads_nothing_after_it(prepare, tmp_path):
    (tmp_path / "all").mkdir()
    numbered(tmp_path / "all" / "a.jsonl", 2)
    second = numbered(tmp_path / "all" / "b.jsonl", 2)
    second.write_text(second.read_text() + "{broken\n")
    (tmp_path / "all" / "c.jsonl").write_bytes(b"PK\x03\x04")
    data = prepare(tmp_path / "all", eval_data=numbered(tmp_path / "v.jsonl", 9), max_samples=3)
    assert places(data.train) == ["a.jsonl:1", "a.jsonl:2", "b.jsonl:1"]
    assert len(data.held_out) == 3
    write_rows(second, [chat("another", "row")])
    assert prepare(tmp_path / "all", max_samples=3).train.fingerprint != data.train.fingerprint


def test_a_cap_counts_the_rows_inside_a_wrapper(tmp_path):
    rows = [chat("q", str(number)) for number in range(5)]
    (tmp_path / "rows.json").write_text(json.dumps({"data": rows}))
    assert read(tmp_path / "rows.json", max_samples=2) == rows[:2]


@pytest.mark.parametrize("task", ["sft", "pretrain"])
def test_capped_shards_give_the_samples_of_the_first_rows(prepare, shards_of, tmp_path, task):
    rows = [chat("q", "~" * size) if task == "sft" else {"text": "~" * size} for size in range(1, 13)]
    shards_of(rows[:4], "part-a", task)
    shards_of(rows[4:9], "part-b", task)
    shards_of(rows[9:], "part-c", task)
    options = {"task": task, "max_length": 22 if task == "sft" else 4}
    expected = prepare([tmp_path / "part-a", shards_of(rows[4:7], "first", task)], **options)
    capped = [prepare(tmp_path / "part-*.idx", max_samples=count, **options) for count in (7, 8, 12, None)]
    assert list(map(as_json, capped[0].train)) == list(map(as_json, expected.train))
    assert capped[0].summary["cut"] == expected.summary["cut"]
    assert_consistent(capped[0].train)
    assert len({data.train.fingerprint for data in capped}) == 3
    assert capped[2].train.fingerprint == capped[3].train.fingerprint


def test_a_cap_on_megatron_text(prepare, tmp_path):
    prefix = write_megatron(tmp_path / "text", [[5, 6, 7, 0], [8, 9, 0], [10, 11, 12, 0]])
    data = prepare(f"{prefix}#2", "pretrain", max_length=3)
    assert [window.ids.tolist() for window in data.train] == [[5, 6, 7], [0, 8, 9]]


def test_a_count_for_one_entry(prepare, tmp_path, capsys):
    a = numbered(tmp_path / "a.jsonl", 4)
    literal = numbered(tmp_path / "a.jsonl#1", 3)
    assert places(prepare([f"{a}#2", literal]).train) == [
        "a.jsonl:1",
        "a.jsonl:2",
        *places(prepare(literal).train),
    ]
    assert "its first 2 rows, not a random choice" in capsys.readouterr().err
    data = prepare(f"{a}#10", eval_split=1)
    assert "has only 4 rows; they are repeated to make 10" in capsys.readouterr().err
    assert (len(data.train), len(set(places(data.train))), len(data.held_out)) == (9, 3, 1)
    assert not set(places(data.train)) & set(places(data.held_out))
    assert len(prepare(literal, eval_data=f"{a}#10").held_out) == len(read(f"{a}#10")) == 4
    warnings = capsys.readouterr().err
    assert "validation uses each once" in warnings and "is used once here" in warnings
    with pytest.raises(InputError, match="asks for no rows"):
        prepare(f"{a}#0")


def test_a_split_by_number(prepare, tmp_path):
    source = numbered(tmp_path / "a.jsonl", 20)
    counted, shared = (prepare(source, eval_split=size) for size in (5, 0.25))
    assert len(counted.held_out) == 5 and counted.train.fingerprint == shared.train.fingerprint
    for size, message in (2.5, "or a whole number"), (20, "leaves none"), (1e30, "leaves none"):
        with pytest.raises(InputError, match=message):
            prepare(source, eval_split=size)


def test_the_system_prompt_is_for_rows_without_one(prepare, small, tmp_path):
    given, own = ({"role": "system", "content": text} for text in ("given", "own"))
    turns = chat("q", "a")["messages"]
    rows = [{"messages": turns}, {"messages": [own, *turns]}, {"messages": turns, "system": "own"}]
    data = prepare(write_rows(tmp_path / "rows.jsonl", rows), system="given")
    expected = [templated(small.tokenizer, [first, *turns]) for first in (given, own, own)]
    assert [sample.ids.tolist() for sample in data.train] == expected
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}])
    assert read(pairs, system="given")[0]["prompt"] == [given, user("q")]


def test_a_system_prompt_with_no_effect_is_refused(prepare, shards_of, tmp_path):
    text = write_rows(tmp_path / "text.jsonl", [{"text": "q<|sep|>a"}])
    for data, options in (
        (text, {"task": "pretrain"}),
        (text, {"sep_token": "<|sep|>"}),
        (shards_of([chat("q", "a")]), {}),
    ):
        with pytest.raises(InputError, match="--system has no effect"):
            prepare(data, system="given", **options)


def test_a_random_count_is_drawn_by_the_seed(prepare, small, tmp_path):
    a = numbered(tmp_path / "a.jsonl", 40)
    drawn, again, other = (places(prepare(f"{a}#random:6", seed=seed).train) for seed in (1, 1, 2))
    assert len(set(drawn)) == 6 and drawn == again != other
    assert drawn != places(prepare(f"{a}#6").train)
    assert set(places(prepare(f"{a}#random:6", max_samples=9).train)) < set(places(prepare(f"{a}#9").train))
    assert sorted(Counter(places(prepare(f"{a}#random:85").train)).values()) == [2] * 35 + [3] * 5
    assert places(prepare(a, eval_data=f"{a}#random:6", seed=1).held_out) == drawn
    with pytest.raises(InputError, match="give `train` the shards as PREFIX#random:6"):
        preprocess(f"{a}#random:6", task="sft", tokenizer=small.folder, output=tmp_path / "shards")
    preprocess(a, task="sft", tokenizer=small.folder, output=tmp_path / "shards")
    assert places(prepare(f"{tmp_path / 'shards'}#random:6", seed=1).train) == drawn


def test_an_absurd_count_is_refused_by_its_option(prepare, tmp_path):
    a = write_rows(tmp_path / "a.jsonl", [{"instruction": "q", "output": "a"}] * 4)
    for count in ("1000000000000", "random:1000000000000", "1" + "0" * 25):
        with pytest.raises(InputError, match=r"--data .* limit is 100,000,000; lower the count after #"):
            prepare(f"{a}#{count}")
    entries = {"own": {"file_name": "a.jsonl", "num_samples": 10**12}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(entries))
    with pytest.raises(InputError, match=r"--data own .* lower its num_samples in --dataset-info"):
        prepare("own", dataset_info=tmp_path)


@pytest.mark.parametrize("option", [{"system": "given"}, {"train_turns": "last"}])
def test_shards_take_a_system_prompt_or_a_choice_of_turns_only_if_made_so(
    prepare, small, shards_of, tmp_path, option
):
    rows = [chat("q", "a")]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    plain = shards_of(rows, "plain")
    made_so = shards_of(rows, "made_so", **option)
    assert prepare(made_so, **option).train.fingerprint == prepare(file, **option).train.fingerprint
    assert len(prepare([plain, file], **option).train) == 2
    refusal = f"has no effect on {plain}, whose shards do not record"
    for data in ({"data": [made_so, plain]}, {"data": plain, "eval_data": file}):
        with pytest.raises(InputError, match=refusal):
            prepare(**data, **option)
    with pytest.raises(InputError, match=refusal):  # as another tool's key
        load_for(small.folder, DataOptions.parse({"data": plain, **option}, lenient=option))


def test_data_under_different_templates_is_refused(prepare, small, shards_of, tmp_path):
    rows = [chat("q", "a")]
    llama = shards_of(rows, "llama", chat_template="llama3")
    file = write_rows(tmp_path / "rows.jsonl", rows)
    for data in (
        {"data": [shards_of(rows), llama]},
        {"data": [file, llama]},
        {"data": file, "eval_data": llama},
    ):
        with pytest.raises(InputError, match=f"and {llama} was tokenized with different chat templates"):
            prepare(**data)
    assert len(prepare([file, llama], chat_template="llama3").train) == 2
    # Another tool's template is not dropped for the shards' sake, since the file would then lose it.
    options = DataOptions.parse(
        {"data": [shards_of(rows), file], "chat_template": "llama3"}, ["chat_template"]
    )
    with pytest.raises(InputError, match="tokenized with different chat templates"):
        load_for(small.folder, options)
