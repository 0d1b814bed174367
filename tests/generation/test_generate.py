"""Test what `generate` writes, against Transformers and against `train`'s reading of it."""

import json
import re
from statistics import fmean

import pytest
import torch
import transformers
import yaml

from megatron_ext import InputError, generate, preprocess, train
from megatron_ext.cli.main import main
from megatron_ext.generation.answering.keeping import Choice, choose
from megatron_ext.options.base import flags
from megatron_ext.options.commands.generate import GenerateOptions
from tests import tiny
from tests.conftest import ON_CUDA
from tests.generation.commands import END, assert_same_answers, greedy, prompt_ids, read_lines, write_speaker

WORDS = [f" {word}" for word in tiny.WORDS[:4]]


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return write_speaker(tmp_path_factory.mktemp("speaker"), [*WORDS, END])


@pytest.fixture
def options(speaker, tiny_data, fork_server, tmp_path):
    return {
        "model": speaker,
        "data": tiny_data("sft"),
        "output": tmp_path / "answers.jsonl",
        "max_new_tokens": 6,
    }


@pytest.fixture
def length(tmp_path):
    """Return a reward in a file of its own, so that its process need not import this one."""
    code = tmp_path / "reward.py"
    code.write_text("def length(completions, **_):\n    return [len(c[0]['content']) for c in completions]\n")
    return f"{code}:length"


def trained_samples(path, task, model, **options):
    return preprocess(path, task=task, tokenizer=model, output=path.with_suffix(""), **options)["samples"]


@ON_CUDA
def test_the_lines_hold_what_transformers_gives(options, backend_options, capsys):
    options |= backend_options | {"dtype": "fp32"}
    options |= {"answers": 3, "temperature": 0.7, "nproc": 4, "pp": 2, "max_sequences": 7}
    assert main(["generate", *flags(options), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    lines = read_lines(options["output"])
    model = transformers.AutoModelForCausalLM.from_pretrained(options["model"])
    end = tiny.tokenizer().convert_tokens_to_ids(END)
    assert [line["row"] for line in lines] == list(range(1, 20))
    for line, row in zip(lines, read_lines(options["data"]), strict=True):
        assert list(line) == ["row", "prompt_ids", "answers"] and len(line["answers"]) == 3
        assert line["prompt_ids"] == prompt_ids(row["messages"][:-1])
        for answer in line["answers"]:
            ids = answer["token_ids"]
            logits = model(torch.tensor([line["prompt_ids"] + ids])).logits[0, -len(ids) - 1 : -1]
            expected = (logits / 0.7).log_softmax(1)[range(len(ids)), ids]
            assert answer["log_probs"] == pytest.approx(expected.tolist(), abs=1e-4)
            assert answer["finish"] == ("stop" if ids[-1] == end else "length")
            text = tiny.tokenizer().decode(ids, skip_special_tokens=True)
            assert answer["message"]["content"].strip() == text.strip()
    answers = [answer for line in lines for answer in line["answers"]]
    cut = fmean(answer["finish"] == "length" for answer in answers)
    assert 0 < cut < 1 and summary["cut_short"] == pytest.approx(cut)
    assert (summary["answers"], summary["written"]) == (57, 19) and summary["tokens_per_second"] > 0
    assert summary["tokens"] == sum(len(answer["token_ids"]) for answer in answers)

    alone = options | {"output": options["output"].with_name("alone.jsonl"), "nproc": 1, "pp": 1}
    generate(**alone | {"max_sequences": 256})
    assert_same_answers(read_lines(alone["output"]), lines)


def test_best_rows_and_pairs_are_what_train_reads(options, length, tmp_path):
    options |= {"answers": 3, "reward": [length, "exact_match"], "reward_weights": [0.5, 1]}
    summary = generate(**options)
    lines = read_lines(options["output"])
    answers = [answer for line in lines for answer in line["answers"]]
    for answer in answers:
        assert answer["rewards"]["length"] == len(answer["message"]["content"])
        assert answer["reward"] == answer["rewards"]["length"] / 2 + answer["rewards"]["exact_match"]
    assert summary["reward"] == pytest.approx(fmean(answer["reward"] for answer in answers))
    assert summary["reward_length"] == pytest.approx(fmean(each["rewards"]["length"] for each in answers))

    pairs = []
    for line, row in zip(lines, read_lines(options["data"]), strict=True):
        finished = [answer for answer in line["answers"] if answer["finish"] == "stop" and answer["reward"]]
        best = max(finished, key=lambda answer: answer["reward"], default=None)
        worst = min(line["answers"], key=lambda answer: (answer["reward"], answer["finish"] != "stop"))
        if best and worst["reward"] < best["reward"]:
            pairs.append((row["messages"][:-1], [best["message"]], [worst["message"]]))
    output = tmp_path / "pairs.jsonl"
    summary = generate(**options | {"keep": "pairs", "output": output})
    assert [(row["prompt"], row["chosen"], row["rejected"]) for row in read_lines(output)] == pairs
    assert 0 < summary["written"] == len(pairs) == 19 - sum(summary["left_out"].values()) < 19
    assert trained_samples(output, "dpo", options["model"]) == len(pairs)

    output = tmp_path / "best.jsonl"
    summary = generate(**options | {"keep": "best", "output": output})
    assert trained_samples(output, "sft", options["model"]) == summary["written"] >= len(pairs)
    assert sorted(path.name for path in (tmp_path / ".best.jsonl.generate").iterdir()) == ["record.json"]


def test_an_answer_that_train_would_refuse_is_left_out(options, length, tmp_path):
    model = write_speaker(tmp_path / "model", [" river", END])
    template = tmp_path / "picky.jinja"
    rule = "{% if messages[-1].role == 'assistant' and 'river river' in messages[-1].content %}"
    template.write_text(
        rule + "{{ raise_exception('a stammer') }}{% endif %}" + tiny.tokenizer().chat_template
    )
    options |= {"model": model, "chat_template": template, "data": [{"prompt": "stone"}] * 40}
    summary = generate(**options, reward=length, keep="best")
    assert summary["written"] and summary["left_out"]["untrainable"]
    assert trained_samples(options["output"], "sft", model, chat_template=template) == summary["written"]


def test_only_right_answers_are_the_best_under_a_built_in_reward(options):
    rows = [{"prompt": "the lamp", "solution": solution} for solution in ("river", "never said")]
    options |= {"data": rows, "answers": 200, "max_new_tokens": 2, "reward": "exact_match", "keep": "best"}
    assert generate(**options)["left_out"] == {"no_right_answer": 1}
    assert [row["messages"][-1]["content"].strip() for row in read_lines(options["output"])] == ["river"]
    assert generate(**options, min_reward=0, overwrite=True)["written"] == 2


def answer(reward, finish="stop", text=None):
    return {"reward": reward, "finish": finish, "message": {"content": text or f"{reward} {finish}"}}


@pytest.mark.parametrize(
    "answers, least, expected",
    [
        ([answer(9, "length"), answer(1), answer(0)], None, Choice(1, 2)),
        ([answer(0, "length"), answer(1), answer(0)], None, Choice(1, 2)),
        ([answer(0, "length"), answer(1), answer(None)], None, Choice(1, 0)),
        ([answer(9, "length"), answer(1)], None, Choice(left_out="no_preference")),
        ([answer(1, text="same"), answer(0, text="same")], None, Choice(left_out="no_preference")),
        ([answer(1, "length"), answer(None)], None, Choice(left_out="no_finished_answer")),
        ([answer(0.5), answer(0)], 1, Choice(left_out="below_min_reward")),
        ([answer(1), answer(0)], 1, Choice(0, 1)),
    ],
)
def test_the_choice_of_a_pair(answers, least, expected):
    assert choose(answers, least, is_pair=True) == expected


def test_an_adapter_and_a_checkpoint_answer_with_the_runs_file(job, tmp_path, capsys):
    peft = pytest.importorskip("peft")
    run = job(lora_rank=4, lr=0.02, steps=2, system="Be brief.", output=tmp_path / "run")
    config = tmp_path / "run.yaml"
    config.write_text(yaml.safe_dump(json.loads(json.dumps(run, default=str))))
    train(config)
    base = transformers.AutoModelForCausalLM.from_pretrained(run["model"])
    model = peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter")
    questions = ["the river", "seven quiet lamp"]
    options = {"data": [{"prompt": [{"role": "user", "content": text}]} for text in questions]}
    options |= {
        "temperature": 0,
        "max_new_tokens": 5,
        "output": tmp_path / "answers.jsonl",
        "overwrite": True,
    }
    for weights in (
        {"adapter": tmp_path / "run/adapter"},
        {"model": tmp_path / "run/checkpoints/iter_0000002"},
    ):
        generate(config, **options, **weights)
        for line, text in zip(read_lines(options["output"]), questions, strict=True):
            asked = prompt_ids(
                [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
            )
            assert line["prompt_ids"] == asked
            expected = greedy(model, asked, 5, tiny.tokenizer().convert_tokens_to_ids(END))
            assert line["answers"][0]["token_ids"] == expected
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(InputError, match="--cache-tokens"):
        generate(**options, model=tmp_path / "run/adapter", cache_tokens=1)
    assert "Prompts get --system 'Be brief.'" in capsys.readouterr().err
    with_the_file = [line["prompt_ids"] for line in read_lines(options["output"])]
    generate(**options, model=tmp_path / "run/adapter")
    assert [line["prompt_ids"] for line in read_lines(options["output"])] == with_the_file


def test_a_runs_file_gives_neither_the_output_nor_its_losss_settings(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(
        "task: distill\nteacher: t\nmodel: m\ndata: d\ntemperature: 2\noutput: run\noverwrite: true\n"
    )
    with pytest.raises(InputError, match="--output is required"):
        GenerateOptions.load(config, {})
    options = GenerateOptions.load(config, {"output": "answers.jsonl"})
    assert (options.temperature, options.overwrite, options.model) == (1.0, False, "m")


def test_another_tools_file_gives_its_prompt_format(options, tmp_path):
    config = tmp_path / "factory.yaml"
    keys = {"model_name_or_path": str(options.pop("model")), "stage": "sft", "finetuning_type": "lora"}
    keys |= {"template": "qwen", "learning_rate": 1e-4, "output_dir": "run", "cutoff_len": 8}
    config.write_text(yaml.safe_dump(keys))
    generate(config, **options)
    assert "You are Qwen" in tiny.tokenizer().decode(read_lines(options["output"])[0]["prompt_ids"])


@pytest.mark.parametrize(
    "words, message",
    [
        ("--keep best", "--keep best ranks .* add --reward"),
        ("--keep pairs --reward json", "--keep pairs needs two answers"),
        ("--answers 2 --temperature 0", "would all be the same with --temperature 0"),
        ("--answers 2 --top-k 1", "would all be the same with --top-k 1"),
        ("--temperature 0 --top-p 0.5", "--top-p has no effect"),
        ("--min-reward 1", "--min-reward has no effect"),
        ("--resume --overwrite", "contradict"),
        ("--lr 1e-5", "--lr has no effect"),
        ("--task sft", "--task has no effect"),
        ("--train-on-prompt", "--train-on-prompt has no effect"),
        ("--scoring-layout tp=2", "--scoring-layout has no effect"),
        ("--sequence-parallel", "--sequence-parallel has no effect"),
        ("--temprature 1", "did you mean 'temperature'"),
        ("--max-length 12", r"data.jsonl:\d+.* tokens"),
        ("--cache-tokens 16", "--cache-tokens"),
        ("--reward exact", "no built-in reward"),
        ("--output {data}", "already exists"),
        ("--output {data} --overwrite", "is part of --data"),
        ("--data {folder}", "is part of --data"),
        ("--output {folder}", "is not a regular file"),
    ],
)
def test_refusals_leave_nothing(options, tmp_path, capsys, words, message):
    words = words.format(data=options["data"], folder=tmp_path).split()
    before = options["data"].read_bytes()
    kept = {name: value for name, value in options.items() if f"--{name}" not in words}
    assert main(["generate", *flags(kept), *words]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert {path.name for path in tmp_path.iterdir()} <= {"cache"}
    assert (
        list(options["data"].parent.iterdir()) == [options["data"]] and options["data"].read_bytes() == before
    )


@pytest.mark.slow
def test_a_reward_model_scores_in_its_own_layout(options, job, tmp_path):
    judge = train(**job("reward", steps=1, output=tmp_path / "judge")) / "model"
    generate(**options, answers=2, max_samples=5, reward=judge, tp=2, scoring_layout="pp=2")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    for line, row in zip(read_lines(options["output"]), read_lines(options["data"])[:5], strict=True):
        for each in line["answers"]:
            turns = [*row["messages"][:-1], each["message"]]
            ids = tokenizer.apply_chat_template(turns, return_dict=True, return_tensors="pt")["input_ids"]
            assert each["reward"] == pytest.approx(model(ids).logits.item(), abs=1e-4)
