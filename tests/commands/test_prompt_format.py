"""A run's result is asked in the form that it was trained on, by `evaluate`, `generate` and `chat` alike."""

import io
import json

import pytest
import torch

from megatron_ext import InputError, chat, evaluate, generate, preprocess, train
from megatron_ext.cli.main import main
from megatron_ext.options.base import flags
from tests import oracles, tiny
from tests.generation.commands import END, greedy, prompt_ids, read_lines

SYSTEM = [{"role": "system", "content": "Be brief."}]
QUESTION = [{"role": "user", "content": "the river"}]
ANSWER = [{"role": "assistant", "content": "seven quiet lamp"}]
ROWS = [{"messages": QUESTION + ANSWER}]
COMMON = {"dtype": "fp32", "nproc": 1, "threads": 1}
BOTH_WAYS = pytest.mark.parametrize(
    ("words", "opening"), [([], SYSTEM), (["system=null"], [])], ids=["on", "off"]
)


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory, fork_server):
    """`trained(**options)` is the exported model of a run of one step."""

    def export(**options):
        options = (
            COMMON | {"task": "sft", "model": tiny_model(), "data": ROWS, "global_batch_size": 1} | options
        )
        return train(**options, output=tmp_path_factory.mktemp("run")) / "model"

    return export


@pytest.fixture(scope="module")
def model(trained):
    return trained(system="Be brief.")


@pytest.fixture
def data(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", ROWS)


@torch.no_grad()
def loss_after(model, opening):
    log_probs = oracles.answer_log_probs(oracles.load(model), tiny.tokenizer(), opening + QUESTION, ANSWER)
    return pytest.approx(-log_probs.mean().item(), rel=1e-5)


@BOTH_WAYS
def test_evaluate_scores_under_the_runs_system_prompt(model, data, words, opening, capfd):
    options = COMMON | {"task": "sft", "model": model, "data": data}
    assert main(["evaluate", *words, *flags(options), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["loss"] == loss_after(model, opening)
    assert loss_after(model, SYSTEM).expected != loss_after(model, [])


def test_shards_and_documents_stay_as_they_are(model, data, tmp_path, capfd):
    preprocess(data, task="sft", tokenizer=model, output=tmp_path / "shards")
    found = evaluate(**COMMON, task="sft", model=model, data=tmp_path / "shards")
    assert found["loss"] == loss_after(model, [])
    capfd.readouterr()
    evaluate(**COMMON, task="pretrain", model=model, data=[{"text": "the river " * 8}], max_length=8)
    assert "Prompts get" not in capfd.readouterr().err


@BOTH_WAYS
def test_generate_asks_under_it_and_leaves_plain_text_alone(model, tmp_path, words, opening):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [*ROWS, {"text": "the river"}])
    options = COMMON | {"model": model, "data": data, "max_new_tokens": 1}
    assert main(["generate", *words, *flags(options), "--output", str(tmp_path / "answers.jsonl")]) == 0
    asked = [line["prompt_ids"] for line in read_lines(tmp_path / "answers.jsonl")]
    assert asked == [prompt_ids(opening + QUESTION), tiny.tokenizer().encode("the river")]
    # The cache now holds these rows under the same system prompt, which must not hide the refusal.
    with pytest.raises(InputError, match="--system has no effect on a row of plain text"):
        generate(**options, system="Be brief.", output=tmp_path / "refused.jsonl")


def test_chat_answers_under_it(model, monkeypatch, capfd):
    monkeypatch.setattr("sys.stdin", io.StringIO("the river\n"))
    turns = chat(**COMMON, model=model, temperature=0, max_new_tokens=4)
    expected = greedy(
        oracles.load(model), prompt_ids(SYSTEM + QUESTION), 4, tiny.tokenizer().convert_tokens_to_ids(END)
    )
    assert turns[-1]["content"] == tiny.tokenizer().decode(expected)
    assert "Prompts get --system 'Be brief.'" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chat_template_kwargs", "sep_token"])
def test_the_other_options_are_inherited_too(trained, tmp_path, name):
    template = tmp_path / "greeting.jinja"
    template.write_text("{{ greeting }}" + tiny.tokenizer().chat_template)
    formats = {
        "chat_template_kwargs": {"chat_template": str(template), "chat_template_kwargs": ["greeting=stone"]},
        "sep_token": {"sep_token": "<|im_start|>"},
    }
    options = COMMON | {"task": "sft", "model": trained(**formats[name]), "data": ROWS}
    inherited = evaluate(**options)["loss"]
    assert inherited == evaluate(**options, **{name: formats[name][name]})["loss"]
    assert inherited != evaluate(**options, **{name: None})["loss"]
