"""Test that drawn tokens become the turn that the template would have rendered so, and then rows to train."""

import json
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.data.prompts.answers import AnswerParser
from megatron_ext.data.prompts.listed import PromptMaker
from megatron_ext.data.prompts.rows import Answer, Answered
from megatron_ext.data.prompts.training_rows import pair_row, sft_row
from megatron_ext.data.samples import answers_of
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.errors import InputError
from tests.data.helpers import (
    ROOT,
    assistant,
    chat,
    published_template,
    seeded,
    sentencepiece_model,
    user,
    write_rows,
)
from tests.data.prompts.helpers import TOOL, before_last_answer, call, ids_of, open_prompts, target
from tests.data.tokenize.byte_tokenizer import tokenizer_for
from tests.families import tiny

OURS = {
    "chatml": ROOT / "megatron_ext/data/tokenize/templates/chatml.jinja",
    "listed_calls": Path(__file__).with_name("listed_calls.jinja"),
}
# What each template can show: reasoning, text beside a call, and several calls.
TEMPLATES = {
    "chatml": (False, True, True),
    "qwen2_5": (False, True, True),
    "qwen3": (True, True, True),
    "qwen3_thinking_2507": (True, True, True),
    "qwen3_5_think": (True, True, True),
    "qwen3_6": (True, True, True),
    "qwen3_coder": (False, True, True),
    "llama3_1": (False, False, False),
    "listed_calls": (False, False, True),
    "mistral_medium_3_5": (False, True, True),
}


class Model:
    """A model with a token for each byte, which answers `q` with a tool at hand."""

    def __init__(self, name):
        self.tokenizer = tokenizer_for(OURS.get(name) or published_template(name))
        self.tokenizer.add_tokens(["<think>", "</think>"])
        model = TargetModel(Path("missing"), None, None, None)
        vars(model)["tokenizer"] = self.tokenizer
        maker = PromptMaker(EncodingOptions(), model)
        self.stop_ids = maker.stop_ids
        self.parser = AnswerParser(maker.options, model, self.stop_ids)
        self.prompts = maker.prompts([{"prompt": "q", "tools": [TOOL]}, "q"])

    def parsed(self, ids, index=0):
        return self.parser.answered(self.prompts, index, [Answer(ids, [], "stop")]).messages[0]

    def read(self, text, index=0):
        return self.parsed(self.tokenizer.encode(text, add_special_tokens=False), index)

    def written(self, turn):
        """The tokens that follow the prompt when Transformers renders the turn, up to the end token."""
        ids = self.tokenizer.apply_chat_template([user("q"), turn], tools=[TOOL], return_dict=False)
        prompt = self.prompts[0].ids.tolist()
        assert ids[: len(prompt)] == prompt
        end = next(place for place in range(len(prompt), len(ids)) if ids[place] in self.stop_ids)
        return ids[len(prompt) : end + 1]


model_with = cache(Model)
texts = st.text('ab 7é漢🙂\n"\\{}[]<>:,', max_size=12)
trimmed = texts.map(str.strip)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "city": texts | st.sampled_from(["7", "true", "null", "[1]"]),
        "days": st.integers(-9, 99),
        "exact": st.booleans(),
        "hours": st.lists(st.integers(0, 9) | texts, max_size=2),
        "near": st.dictionaries(st.sampled_from("xy"), st.none() | st.floats(0, 9) | texts),
    },
)


@pytest.mark.parametrize("name", TEMPLATES)
@settings(seeded, max_examples=30)
@given(content=trimmed, thought=trimmed, calls=st.lists(arguments, max_size=3))
def test_rendered_turn_is_parsed_back(name, content, thought, calls):
    reasons, takes_both, takes_several = TEMPLATES[name]
    turn = assistant(content if takes_both or not calls else "")
    if reasons and thought:
        turn["reasoning_content"] = thought
    if calls:
        with_id = {"id": "abcdef123"} if name == "listed_calls" else {}
        turn["tool_calls"] = [call(**each) | with_id for each in (calls if takes_several else calls[:1])]
    model = model_with(name)
    if turn != assistant(""):  # which Mistral's templates refuse
        parsed = model.parsed(model.written(turn))
        assert json.dumps(parsed, sort_keys=True) == json.dumps(turn, sort_keys=True)  # so 1 is not true


GOOD = '<tool_call>\n{"name": "weather", "arguments": {"days": 2}}\n</tool_call>'
XML = "<tool_call>\n<function=weather>\n<parameter=days>\n2\n{}</function>\n</tool_call>"


@pytest.mark.parametrize(
    "name, text",
    [
        ("qwen2_5", GOOD[:-5]),
        ("qwen2_5", GOOD.replace("2}", "2")),
        ("qwen2_5", GOOD.replace("2", "NaN")),
        ("qwen2_5", GOOD.replace("2", "1e999")),
        ("qwen2_5", GOOD.replace("2", '"\\ud83d"')),
        pytest.param("qwen2_5", GOOD.replace("2", "[" * 2000 + "]" * 2000), id="deep"),
        ("qwen2_5", GOOD.replace('{"days": 2}', "[2]")),
        ("qwen2_5", GOOD.replace("arguments", "args")),
        ("qwen2_5", XML.format("</parameter>\n")),
        ("qwen3_coder", GOOD),
        ("qwen3_coder", XML.format("")),
        ("qwen3_coder", XML.format("<parameter=city>\nOslo\n</parameter>\n")),
        ("llama3_1", '{"name": "weather", "parameters": {}} is what I would call'),
        ("listed_calls", '[{"name": "weather", "arguments": {}}]'),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
    ],
)
def test_malformed_call_stays_text(name, text):
    assert model_with(name).read(text) == assistant(text)


def test_calls_among_other_text():
    model = model_with("qwen2_5")
    assert model.read(f"{GOOD}\n{GOOD[:30]}") == assistant(GOOD[:30], tool_calls=[call(days=2)])
    squeezed = GOOD.replace("\n", "")
    assert model.read(f"a\n{GOOD} b {squeezed}c") == assistant("a\nb\nc", tool_calls=[call(days=2)] * 2)
    inside = f"<think>{GOOD}</think>a"
    assert model.read(inside) == assistant("a", reasoning_content=GOOD)
    bare = '{"name": "weather", "parameters": {}}'
    assert model_with("llama3_1").read(bare, index=1) == assistant(bare)  # no tool was offered


def test_unfinished_reasoning_is_no_reply():
    assert model_with("qwen3").read("<think>\nso") == assistant("", reasoning_content="so")
    assert model_with("qwen3_5_think").read("so") == assistant("", reasoning_content="so")
    assert model_with("qwen3_5_nothink").read("so") == assistant("so")


@seeded
@given(st.lists(st.integers(0, 280), max_size=30))
def test_any_ids_stream_to_the_text_that_they_decode_to(ids):
    model = model_with("chatml")
    stream = model.parser.stream()
    streamed = "".join(map(stream.add, ids)) + stream.finish()
    known = [token for token in ids if token < len(model.tokenizer)]
    assert streamed == model.tokenizer.decode(known, skip_special_tokens=True)
    json.dumps(model.parsed(ids), ensure_ascii=False).encode()


def test_sentencepiece_keeps_its_spaces_and_whole_characters(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    options = EncodingOptions()
    model = target(tmp_path, options)
    prompts = PromptMaker(options, model).prompts(["the rows"])
    whole = model.tokenizer.encode("the rows of 漢字 the file 🙂", add_special_tokens=False)
    ids = whole[len(model.tokenizer.encode("the rows", add_special_tokens=False)) :]
    parser = AnswerParser(options, model, [2])
    (message,) = parser.answered(prompts, 0, [Answer([*ids, 2], [], "stop")]).messages
    assert message == assistant(" of 漢字 the file 🙂")
    pieces = list(map(parser.stream(prompts[0].ids).add, ids))
    assert "".join(pieces) == message["content"] and "漢" in pieces


def _check_round_trip(prepare, folder, prompts, answers, output, **values):
    """Write both kinds of row for each prompt, and check that training reads them after the same tokens."""
    answered = [Answered(prompts.row(index), [], answers) for index in range(len(prompts))]
    output.mkdir()
    for task, rows in (
        ("sft", [sft_row(each, 0) for each in answered]),
        ("dpo", [pair_row(each, 0, 1) for each in answered]),
    ):
        path = write_rows(output / f"{task}.jsonl", rows)
        data = prepare(path, task=task, model=folder, **values)
        assert "unread_keys" not in data.summary and len(data.train) == len(prompts)
        for sample, prompt in zip(data.train, prompts, strict=True):
            whole = answers_of(sample)[0]
            assert whole.ids[: prompt.length].tolist() == prompt.ids.tolist() and whole.media == prompt.media
            assert not whole.trained[: prompt.length].any() and not whole.branches
        again = open_prompts(folder, path, **values).train
        assert ids_of(again) == ids_of(prompts) and again.row(0).reference == answers[0]


def test_rows_that_are_written_train_after_the_same_prompt(small, prepare, tmp_path):
    history = [user("q"), assistant("", tool_calls=[call(days=1)]), {"role": "tool", "content": "sun"}]
    rows = [{"messages": history, "tools": [TOOL], "label": 3}, chat("q", "a", "r", "b"), {"prompt": "q"}]
    template = published_template("qwen3")
    values = {"system": "Be brief.", "chat_template_kwargs": "enable_thinking=false"}
    source = write_rows(tmp_path / "a.jsonl", rows)
    prompts = open_prompts(small.folder, source, chat_template=template, **values).train
    answers = [assistant("Yes", tool_calls=[call(city="Oslo")]), assistant("No")]
    _check_round_trip(prepare, small.folder, prompts, answers, tmp_path / "out", chat_template=template)

    text = open_prompts(small.folder, write_rows(source, [{"text": "Once"}])).train
    with pytest.raises(InputError, match=r"a\.jsonl:1 is plain text"):
        sft_row(Answered(text.row(0), [], answers), 0)


@pytest.mark.parametrize("family", ["omni", "qwen3_vl", "llava"])
def test_media_prompts_are_the_context_of_training(prepare, tmp_path, family):
    folder = tiny.write_model(tmp_path / "model", family)
    source = tiny.write_data(tmp_path, "sft", tiny.KINDS[family], count=5)
    trained = prepare(source, model=folder).train
    data = open_prompts(folder, source)
    assert data.has_media and [sample.media for sample in data.train] == [sample.media for sample in trained]
    for ids, sample in zip(ids_of(data.train), trained, strict=True):
        context = before_last_answer(sample)
        # LLaVA's generation prompt leaves the space before the answer to the model.
        assert ids == context or (family == "llava" and ids == context[:-1])
    _check_round_trip(prepare, folder, data.train, [assistant("yes"), assistant("no")], tmp_path / "out")


def test_soundtracks_shards_and_plain_text_keep_their_media(prepare, shards_of, tmp_path):
    folder = tiny.write_model(tmp_path / "model", "thinker")
    video, sound, image = (tiny.write_item(tmp_path, kind, 1) for kind in ("video", "audio", "image"))
    parts = [{"type": "text", "text": "the"}, video | {"use_audio_in_video": True}, sound]
    rows = [{"messages": [user([*parts, {"type": "text", "text": "lamp"}]), assistant("yes")]}]
    prompts = open_prompts(folder, write_rows(tmp_path / "a.jsonl", rows)).train
    (item,) = prompts[0].media
    assert item.sound_file.path == str(tmp_path / sound["audio"])
    _check_round_trip(prepare, folder, prompts, [assistant("yes"), assistant("no")], tmp_path / "out")
    stored = open_prompts(folder, shards_of(rows, tokenizer=folder)).train
    assert ids_of(stored) == ids_of(prompts) and stored[0].media == prompts[0].media

    texts = [{"text": "the <image> lamp", "images": [image["image"]]}]
    continued = open_prompts(folder, write_rows(tmp_path / "a.jsonl", texts)).train
    (window,) = prepare(tmp_path / "a.jsonl", task="pretrain", model=folder).train
    assert ids_of(continued) == [window.ids[:-1].tolist()] and continued[0].media == window.media


def test_boxes_are_converted_once(prepare, tmp_path):
    folder = tiny.write_model(tmp_path / "model", "qwen2_5_vl")
    tiny.picture(280, 280, 0).save(tmp_path / "a.png")
    box = '{"bbox_2d": [70, 70, 140, 280]}'
    source = write_rows(tmp_path / "a.jsonl", [chat(f"<image>Is it {box}?", box) | {"images": ["a.png"]}])
    prompts = open_prompts(folder, source).train
    assert ids_of(prompts) == list(map(before_last_answer, prepare(source, model=folder).train))
    seen = '{"bbox_2d": [28, 28, 56, 112]}'  # the model sees 112 x 112 pixels
    assert prompts.row(0).columns == {"solution": seen}
    _check_round_trip(prepare, folder, prompts, [assistant(seen), assistant("no")], tmp_path / "out")
