"""Test `generate` and `chat` on rows with media."""

import io

import pytest

from megatron_ext import InputError, chat, generate, inspect, preprocess, train
from tests.families import tiny
from tests.generation.commands import read_lines


@pytest.mark.slow
def test_prompts_have_the_runs_media_limits_and_chat_gives_the_same_answer(job, tmp_path, monkeypatch):
    limit = {"max_pixels": 4 * 28 * 28}
    run = job("sft", "thinker", steps=1, lora_rank=2, **limit)
    adapter = train(**run, output=tmp_path / "run") / "adapter"
    media = [tiny.write_item(tmp_path, kind, 5) for kind in ("image", "audio")]
    question = {"role": "user", "content": [*media, {"type": "text", "text": "the river"}]}
    asked = tiny.write_rows(tmp_path / "asked.jsonl", [{"messages": [question]}])
    options = {"model": adapter, "temperature": 0, "max_new_tokens": 8}
    generate(**options, data=[run["data"], asked], output=tmp_path / "answers.jsonl", pp=2)
    *lines, last = read_lines(tmp_path / "answers.jsonl")
    preprocess(
        run["data"], task="sft", tokenizer=run["model"], output=tmp_path / "s", train_turns="last", **limit
    )
    samples = inspect(tmp_path / "s")
    for line, sample in zip(lines, samples, strict=True):
        start = next(place for place, label in enumerate(sample["labels"]) if label != -100)
        assert line["prompt_ids"] == sample["input_ids"][:start]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("/image 5.png\n/audio 5.wav\nthe river\nand the lamp\n"))
    turns = chat(**options, tp=2)
    assert [part["type"] for part in turns[0]["content"]] == ["image", "audio", "text"]
    assert turns[1] == last["answers"][0]["message"] and turns[2]["content"] == "and the lamp"
    monkeypatch.setattr("sys.stdin", io.StringIO("/image absent.png\n"))
    with pytest.raises(InputError, match=r"absent\.png"):
        chat(**options)
