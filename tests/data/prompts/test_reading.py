"""Test that rows become the prompts that serving builds, with their references and columns."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from megatron_ext.data.prompts.listed import PromptMaker
from megatron_ext.data.prompts.validation import held_out_prompts
from megatron_ext.options.data import DataOptions, EncodingOptions
from megatron_ext.util.errors import InputError
from tests.data.helpers import (
    assert_consistent,
    assistant,
    chat,
    numbered,
    places,
    published_template,
    user,
    write_megatron,
    write_rows,
)
from tests.data.prompts.helpers import (
    TOOL,
    before_last_answer,
    call,
    ids_of,
    open_prompts,
    rows_of,
    served,
    target,
)
from tests.data.records.test_cases import ALL

TEXT_CASES = [
    case for case in ALL if "records" in case["expect"] and "path" not in json.dumps(case["expect"])
]


@pytest.fixture
def opened(small, tmp_path):
    return lambda rows, **values: open_prompts(small.folder, write_rows(tmp_path / "a.jsonl", rows), **values)


def test_every_dialect_gives_the_prompt_that_serving_builds(small):
    assert len(TEXT_CASES) > 30
    tokenizer = small.tokenizer
    for case in TEXT_CASES:
        prompts = open_prompts(small.folder, case["path"]).train
        expected = []
        for record in case["expect"]["records"]:
            if "text" in record:
                expected.append(tokenizer(record["text"])["input_ids"])
            else:
                turns = record.get("prompt") or record["messages"][:-1]
                expected.append(served(tokenizer, turns, record.get("tools")))
        assert ids_of(prompts) == expected, case["file"]
        assert not any(sample.trained.any() for sample in prompts)


RESULT = {"role": "tool", "content": "sunny"}
CALLED = [user("q"), assistant("", tool_calls=[call(city="Oslo")]), RESULT]
SAME_SIDES = {"chosen": "a", "rejected": "a"}
# Each row, with its prompt, its reference's text and its columns.
SHAPES = [
    ({"prompt": "q", "id": 7}, [user("q")], None, {"id": 7}),
    ({"prompt": [user("q")], "answer": 4}, [user("q")], "4", {"answer": 4, "solution": "4"}),
    ({"instruction": "q", "input": "x"}, [user("q\nx")], None, {}),
    ({"instruction": "q", "output": ""}, [user("q")], None, {"output": ""}),
    ({"messages": CALLED}, CALLED, None, {}),
    (chat("q", "a", "r"), chat("q", "a", "r")["messages"], None, {}),
    (chat("q", "<think>hm</think>\n\na"), [user("q")], "a", {"solution": "a"}),
    (chat("q", "a") | {"solution": [1]}, [user("q")], "a", {"solution": [1]}),
    (chat("q", "a") | {"solution": None}, [user("q")], "a", {"solution": "a"}),
    ({"problem": "q", "solution": "so 4", "answer": "4"}, [user("q")], "so 4", {"solution": "so 4", "answer": "4"}),
    ({"prompt": "q", "target": {"x": 1}}, [user("q")], None, {"target": {"x": 1}, "solution": {"x": 1}}),
    ({"prompt": "q", "answer": ["a", "b"]}, [user("q")], None, {"answer": ["a", "b"], "solution": ["a", "b"]}),
    ({"prompt": "q", "output": ["a", "b"]}, [user("q")], "a", {"output": ["a", "b"], "solution": "a"}),
    ({"text": "2 + 2 =", "answer": 4}, "2 + 2 =", None, {"answer": 4, "solution": 4}),
    ({"prompt": "q", "weight": 0, "loss_mask": [1]}, [user("q")], None, {"weight": 0, "loss_mask": [1]}),
    ({"prompt": "q"} | SAME_SIDES, [user("q")], "a", SAME_SIDES | {"solution": "a"}),
    ({"prompt": "q", "completion": "a", "label": False}, [user("q")], None, {"completion": "a", "label": False}),
    (chat("q", "a") | {"label": True}, [user("q")], "a", {"label": True, "solution": "a"}),
    ({"text": "Once upon", "url": "x"}, "Once upon", None, {"url": "x"}),
]  # fmt: skip


def test_last_answer_is_the_reference_and_other_columns_are_kept(opened, capsys):
    data = opened([row for row, *_ in SHAPES])
    for row, (_, prompt, reference, columns) in zip(rows_of(data.train), SHAPES, strict=True):
        assert (row.prompt, row.reference and row.reference["content"], row.columns) == (
            prompt,
            reference,
            columns,
        )
    assert not data.has_only_turns and "unread_keys" not in data.summary
    assert "arning" not in capsys.readouterr().err
    assert_consistent(data.train)
    assert rows_of(pickle.loads(pickle.dumps(data)).train) == rows_of(data.train)


def test_an_answer_in_doubt_is_no_solution(opened, capsys):
    rows = [{"prompt": "q", "output": "a", "answer": "b"}, chat("", "a") | {"label": 0}]
    assert [row.columns.get("solution") for row in rows_of(opened(rows).train)] == [None, None]
    warnings = capsys.readouterr().err
    assert "--columns response=answer" in warnings and "--columns label=" in warnings
    assert "1 row: a user turn is empty" in warnings
    chosen = opened(rows, columns=["response=answer", "label="]).train
    assert [row.columns["solution"] for row in rows_of(chosen)] == ["b", "a"]


def test_options_and_row_settings_reach_the_template(opened, with_template):
    template = published_template("qwen3")
    history = [user("q"), assistant("a", reasoning_content="hm"), user("r")]
    rows = [{"messages": history, "tools": [TOOL]}, {"ask": "q", "enable_thinking": True}]
    values = {"chat_template_kwargs": "enable_thinking=false", "system": "Be brief.", "columns": "prompt=ask"}
    data = opened(rows, chat_template=template, **values)
    system = {"role": "system", "content": "Be brief."}
    tokenizer = with_template(template)
    assert ids_of(data.train) == [
        served(tokenizer, [system, *history], [TOOL], enable_thinking=False),
        served(tokenizer, [system, user("q")], enable_thinking=True),
    ]
    assert data.has_only_turns and data.stop_token_ids == (tokenizer.convert_tokens_to_ids("<|im_end|>"),)
    with pytest.raises(InputError, match=r"a\.jsonl:1: the chat template leaves out `tools`"):
        opened(rows[:1], chat_template="plain")


def test_stop_tokens_include_the_models_own(small, tmp_path):
    small.tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text('{"eos_token_id": [0, 3]}')
    source = write_rows(tmp_path / "a.jsonl", [{"prompt": "q"}])
    assert open_prompts(tmp_path / "model", source).stop_token_ids == (2, 0, 3)


def test_rows_are_numbered_through_all_entries_with_those_left_out(small, tmp_path, capsys):
    first = tmp_path / "first.jsonl"
    first.write_text(
        '{"prompt": "a"}\n\n{"prompt": \n' + json.dumps({"prompt": "long " * 50}) + '\n{"prompt": "b"}\n'
    )
    second = tmp_path / "second.json"
    second.write_text(json.dumps([[{"prompt": "c"}, {"prompt": "d"}], [{"prompt": "e"}, {"prompt": "f"}]]))
    with pytest.raises(InputError, match=r"first\.jsonl:3: incomplete JSON"):
        open_prompts(small.folder, first)
    data = open_prompts(small.folder, [first, f"{second}#3"], skip_invalid=True, max_length=40)
    assert [(row.number, row.prompt[0]["content"]) for row in rows_of(data.train)] == [
        (1, "a"), (4, "b"), (5, "c"), (6, "d"), (7, "e"),
    ]  # fmt: skip
    assert places(data.train)[:2] == ["first.jsonl:1", "first.jsonl:5"]
    assert (data.summary["dropped"], data.summary["skipped"]) == (1, 1)
    assert (
        "dropped 1 row: the prompt leaves no room for an answer in --max-length 40" in capsys.readouterr().err
    )
    assert_consistent(data.train)


def test_prompt_must_leave_room_for_one_token(opened):
    rows = [{"prompt": "q"}]
    length = opened(rows).train[0].length
    assert opened(rows, max_length=length + 1, overlong="error").train[0].length == length
    with pytest.raises(
        InputError, match=rf"a\.jsonl:1: .* no room .* it has {length} tokens; raise --max-length"
    ):
        opened(rows, max_length=length, overlong="error")
    with pytest.raises(InputError, match=r"no prompt of .* is left"):
        opened(rows, max_length=length)


def test_fingerprint_follows_the_columns_and_a_damaged_cache_is_rebuilt(opened):
    rows = [{"prompt": "q", "solution": "4"}]
    prompts = opened(rows).train
    assert opened([{"prompt": "q", "solution": "5"}]).train.fingerprint != prompts.fingerprint
    stored = prompts.dataset.prefix.with_name("rows.jsonl")
    stored.write_text(stored.read_text().replace("4", "6"))
    again = opened(rows).train
    assert again.fingerprint == prompts.fingerprint and again.row(0).columns == {"solution": "4"}


def test_entry_of_dataset_info_needs_no_answers(small, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"instruction": "q", "level": 2}])
    entry = {"file_name": "a.jsonl"}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    (row,) = rows_of(open_prompts(small.folder, "mine", dataset_info=tmp_path).train)
    assert (row.prompt, row.columns) == ([user("q")], {"level": 2})


@pytest.mark.parametrize(
    "values", [{}, {"train_header": True}, {"loss_scale": "react"}, {"sep_token": "<|sep|>"}]
)
def test_shards_give_the_prompts_of_their_rows(small, shards_of, opened, values):
    rows = [chat("q", "a", "r", "Action: x\nObservation: y\nFinal Answer: b"), chat("s", "c")]
    from_rows = opened(rows, **values).train
    data = open_prompts(small.folder, shards_of(rows, **values))
    assert ids_of(data.train) == ids_of(from_rows) and not data.has_only_turns
    assert [row.columns for row in rows_of(data.train)] == [row.columns for row in rows_of(from_rows)]


def test_shards_of_pairs_and_of_text_and_those_without_a_prompt(small, shards_of, tmp_path):
    tokenizer = small.tokenizer
    pairs = shards_of([{"prompt": "q", "chosen": "a", "rejected": "b"}], "pairs", task="dpo")
    texts = shards_of([{"text": "one two"}, {"text": "three"}], "texts", task="pretrain")
    foreign = write_megatron(tmp_path / "foreign", [[20, 21, 0], [22, 0]])
    prompts = open_prompts(small.folder, [pairs, f"{texts}#1", foreign]).train
    assert ids_of(prompts) == [
        served(tokenizer, [user("q")]),
        tokenizer("one two")["input_ids"],
        [20, 21],
        [22],
    ]
    assert [(row.number, row.columns.get("solution")) for row in rows_of(prompts)] == [
        (1, "a"), (2, None), (3, None), (4, None),
    ]  # fmt: skip
    with pytest.raises(InputError, match="--train-on-prompt, so nothing marks"):
        open_prompts(small.folder, shards_of([chat("q", "a")], train_on_prompt=True))


def test_pais_shards_serve_generation_and_validation(small, prepare, tmp_path):
    rows = [[3, 20 + number, 3, 40 + number, 0, 0, 0] for number in range(4)]  # 3 separates, and 0 pads
    values = {"data": write_megatron(tmp_path / "pai", rows), "shard_layout": "sep"}
    prompts = open_prompts(small.folder, **values).train
    assert ids_of(prompts) == [row[:3] for row in rows]
    assert prompts.row(1).columns == {"solution": small.tokenizer.decode([41])}
    data = prepare(**values, eval_split=2)
    options = DataOptions.parse(values)
    found = held_out_prompts(data, options, target(small.folder, options)).train
    assert ids_of(found) == [rows[data.origins.held_out(index).row - 1][:3] for index in range(2)]
    assert ids_of(found) == list(map(before_last_answer, data.held_out))


def _labelled(number):
    return {"prompt": f"q{number}", "completion": f"a{number}", "label": number % 2 == 0}


@pytest.mark.parametrize(
    "task, row",
    [
        ("sft", lambda number: chat(f"q{number}", f"a{number}")),
        ("dpo", lambda number: {"prompt": f"q{number}", "chosen": f"a{number}", "rejected": "no"}),
        ("kto", _labelled),
    ],
)
def test_validation_prompts_are_those_of_the_held_out_rows(small, prepare, shards_of, tmp_path, task, row):
    rows = [row(number) for number in range(1, 13)]
    grouped = tmp_path / "grouped.json"  # all on one line, and the first row is malformed
    grouped.write_text(json.dumps([[{"x": 1}, *rows[1:6]], rows[6:]]))
    (tmp_path / "two").mkdir()
    for name in "ab":
        write_rows(tmp_path / "two" / f"{name}.jsonl", rows)
    entries = [grouped, tmp_path / "two", f"{shards_of(rows, task=task)}#random:8"]
    values = {"data": entries, "eval_split": 0.5, "skip_invalid": True}
    data = pickle.loads(pickle.dumps(prepare(task=task, seed=3, **values)))
    options = DataOptions.parse(values)
    for of_train, dataset, origin in (
        (False, data.held_out, data.origins.held_out),
        (True, data.train, data.origins.train),
    ):
        found = held_out_prompts(data, options, target(small.folder, options), of_train=of_train)
        assert ids_of(found.train) == list(map(before_last_answer, dataset))
        assert found.sources == (data.sources if of_train else data.held_out_sources)
        origins = list(map(origin, range(len(dataset))))
        assert {Path(file).name for file, _ in origins} == {"grouped.json", "a.jsonl", "b.jsonl", "shards"}
        for (_, number), ids, prompt in zip(origins, ids_of(found.train), rows_of(found.train), strict=True):
            assert prompt.number == number and ids == served(small.tokenizer, [user(f"q{number}")])
            is_bad = task == "kto" and number % 2
            assert prompt.columns.get("solution") == (None if is_bad else f"a{number}")


def test_validation_answers_a_cut_conversation_unless_it_fills_the_context(small, prepare, tmp_path):
    rows = [chat("q", "a", "long " * 30, "b"), chat("q", "a"), chat("q", "a", "long " * 90, "b")]
    values = {"data": numbered(tmp_path / "t.jsonl", 2), "eval_data": write_rows(tmp_path / "v.jsonl", rows)}
    options = DataOptions.parse(values | {"max_length": 40})
    data = prepare(**values, max_length=40)
    longest = len(served(small.tokenizer, rows[2]["messages"][:-1]))
    found = held_out_prompts(data, options, target(small.folder, options), longest=longest)
    assert len(data.held_out) == 3 and places(found.train) == ["v.jsonl:1", "v.jsonl:2"]
    assert found.sources == ((str(values["eval_data"]), 2),)
    assert found.kept.tolist() == [0, 1] and found.train.lengths(np.arange(1)) > 40


def test_windows_of_text_have_origins_and_no_prompts(small, prepare, tmp_path):
    values = {"data": write_rows(tmp_path / "a.jsonl", [{"text": "word " * 40}]), "max_length": 8}
    data = prepare(task="pretrain", **values)
    assert data.origins.train(2) == (str(values["data"]), 3)
    options = DataOptions.parse(values)
    with pytest.raises(InputError, match="no prompts to answer"):
        held_out_prompts(data, options, target(small.folder, options), of_train=True)


def test_rows_in_memory(small):
    options = EncodingOptions.parse({"columns": ["prompt=ask", "response=said"], "max_length": 60})
    maker = PromptMaker(options, target(small.folder, options))
    turns = chat("q", "a", "r")["messages"]
    prompts = pickle.loads(pickle.dumps(maker.prompts(["q", turns, {"ask": "q", "said": "a"}])))
    asked = served(small.tokenizer, [user("q")])
    assert ids_of(prompts) == [asked, served(small.tokenizer, turns), asked]
    assert (prompts.row(2).place, prompts.row(2).columns["solution"]) == ("prompt 3", "a")
    assert ids_of(maker.prompts(["q"], plain=True)) == [small.tokenizer("q")["input_ids"]]
    assert maker.stop_ids == (2,) and len(pickle.dumps(maker)) < 3000
    for row, problem in (("long " * 60, "no room"), ([{"role": "x"}], "unknown role"), ("\udcff", "UTF-8")):
        with pytest.raises(InputError, match=f"prompt 2: .*{problem}"):
            maker.prompts(["q", row])
