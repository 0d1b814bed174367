"""Test `evaluate --rows` against plain Transformers."""

import json
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_ext import InputError, evaluate
from tests import oracles, tiny


@pytest.fixture
def rows_of(tmp_path):
    """`rows_of(options)` gives the metrics of `evaluate`, and the lines of its `--rows`."""

    def run(options):
        path = tmp_path / "out" / "rows.jsonl"
        metrics = evaluate(**options, rows=path)
        return metrics, [json.loads(line) for line in path.read_text().splitlines()]

    return run


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("other"), seed=1, num_hidden_layers=2)


def column(lines, name):
    return [line[name] for line in lines]


def close(values):
    return pytest.approx([float(value) for value in values], rel=1e-4, abs=1e-5)


@torch.no_grad()
def test_sft_rows_are_in_the_files_order_despite_a_split_and_a_dropped_row(job, rows_of, tmp_path):
    rows = list(tiny.rows("sft", 9))
    overlong = {"prompt": "stone " * 600, "response": "lamp"}
    first = tiny.write_rows(tmp_path / "b.jsonl", [*rows[:2], overlong, *rows[2:6]])
    second = tmp_path / "a.json"
    second.write_text(json.dumps(rows[6:], indent=1))
    options = job(tp=2, nproc=4, data=[first, second], eval_split=3, global_batch_size=4)
    metrics, lines = rows_of(options)

    places = [(str(first), row) for row in (1, 2, 4, 5, 6, 7)] + [(str(second), row) for row in (1, 2, 3)]
    assert [(line["file"], line["row"]) for line in lines] == places
    model, tokenizer = oracles.load(options["model"]), tiny.tokenizer()
    log_probs = [
        torch.cat(
            [oracles.answer_log_probs(model, tokenizer, own[:n], [own[n]]) for n in range(1, len(own), 2)]
        )
        for own in column(rows, "messages")
    ]
    assert column(lines, "tokens") == list(map(len, log_probs))
    assert column(lines, "loss") == close(-own.mean() for own in log_probs)
    assert all(line["exact"] is False for line in lines)
    held = [line for line in lines if line["validation"]]
    assert fmean(column(held, "loss"), column(held, "tokens")) == pytest.approx(metrics["eval_loss"])


@torch.no_grad()
def test_pairs(job, rows_of, other_model):
    options = job("dpo", reference_model=other_model)
    _, lines = rows_of(options)
    folder = options["model"]
    ours, theirs = (
        oracles.pair_sums(oracles.load(m), folder, options["data"]) for m in (folder, other_model)
    )
    chosen, rejected = (0.1 * (ours - theirs)).T
    assert column(lines, "loss") == close(-F.logsigmoid(chosen - rejected))
    assert column(lines, "margin") == close(chosen - rejected)
    assert column(lines, "rejected_log_prob") == close(ours[:, 1])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["kto", "distill", "pretrain", "dpo"])
def test_the_rows_of_other_tasks_add_up(job, rows_of, other_model, task):
    extra = {"kto": {"reference_model": other_model}, "distill": {"teacher": other_model}}
    metrics, lines = rows_of(job(task, max_length=32 if task == "pretrain" else None, **extra.get(task, {})))
    assert column(lines, "row") == list(range(1, len(lines) + 1))
    if task == "dpo":  # with no reference
        assert "chosen_log_prob" in lines[0] and lines[0].keys().isdisjoint({"loss", "margin"})
        return
    weights = None if task == "kto" else column(lines, "tokens")
    assert fmean(column(lines, "loss"), weights) == pytest.approx(metrics["loss"])
    if task == "kto":
        assert column(lines, "label") == column(tiny.rows("kto", 19), "label")
        good = [line["implicit_reward"] for line in lines if line["label"]]
        assert fmean(good) == pytest.approx(metrics["chosen_reward"])


@torch.no_grad()
@pytest.mark.parametrize(
    "kind", ["sft", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("kto", "dpo"))]
)
def test_a_reward_model_ranks_rows(job, rows_of, tiny_model, tiny_data, kind, tmp_path):
    tokenizer = tiny.tokenizer()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    metrics, lines = rows_of(job("reward", model=tmp_path / "model", data=tiny_data(kind), pp=2))

    chats = [
        row.get("messages") or row["prompt"] + (row.get("completion") or row["chosen"])
        for row in tiny.rows(kind, 19)
    ]
    expected = [model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits for chat in chats]
    name = "chosen_reward" if kind == "dpo" else "reward"
    assert column(lines, name) == close(expected)
    assert metrics[name] == pytest.approx(fmean(column(lines, name)))


def test_no_input_is_overwritten(job, tmp_path):
    (tmp_path / "folder").mkdir()
    data = tiny.write_data(tmp_path / "folder" / "data.jsonl", "sft", 3)
    content = data.read_bytes()
    (tmp_path / "link.jsonl").symlink_to(data)
    for options, message in [
        (job(data=data, rows=data), "would replace data"),
        (job(eval_data=f"{data}#2", rows=tmp_path / "link.jsonl"), "would replace data"),
        (job(data=data.parent, rows=data.with_name("new.jsonl")), "would become a part of the data"),
        (job(rows=job()["model"] / "config.json"), "ends in .jsonl"),
        (job(rows=data / "rows.jsonl"), "cannot write --rows"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(**options)
    assert data.read_bytes() == content
