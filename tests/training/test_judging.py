"""Test rewards on generated answers, and `--sample-prompts`, against Transformers' greedy decoding."""

import json
from statistics import fmean

import pytest
import transformers

from megatron_ext import InputError, RunError, evaluate, generate, train
from tests import oracles, ranks, tiny
from tests.conftest import ON_CUDA, read_metrics
from tests.training.helpers import saved

NEW_TOKENS = 6
REWARDS = """
from pathlib import Path

def ids(completion_ids, trainer_state, log_metric, **_):
    if trainer_state.global_step == 2 and Path(__file__).with_name("broken").exists():
        raise ValueError("planted")
    log_metric("step", trainer_state.global_step)
    return [sum(own) / 100 for own in completion_ids]
"""


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return f"{tmp_path / 'rewards.py'}:ids"


def greedy(folder, prompts, **template):
    """Return the tokens and the text of Transformers' greedy answer to each prompt."""
    model, tokenizer = oracles.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    stops = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    tokens = []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt", **template
        )
        written = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=stops)
        tokens.append(written[0, inputs["input_ids"].shape[1] :].tolist())
    return tokens, [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]


def prompts_of(*files):
    return [json.loads(line)["messages"][:-1] for file in files for line in file.read_text().splitlines()]


def mean_reward(tokens):
    return pytest.approx(fmean(sum(own) / 100 for own in tokens))


def test_validation_and_samples_at_pp2_dp2_leave_training_as_it_is(job, tiny_data, reward, tmp_path):
    files = [tiny_data("sft", 5, seed=1), tiny_data("sft", 3, seed=2)]
    options = job(pp=2, nproc=4, eval_data=files, steps=4, eval_every=2, lr=1e-2, save_every=0)
    options |= {"lora_rank": 4, "lora_dropout": 0.1, "end_token": "template"}
    plain = train(**options, output=tmp_path / "plain")
    judged = {"reward": [reward, "exact_match"], "reward_weights": [2, 1], "max_new_tokens": NEW_TOKENS}
    run = train(**options, **judged, sample_prompts=["the lamp", f"{files[0]}#2"], output=tmp_path / "run")
    assert oracles.same_weights(run, plain)

    before, texts_before = greedy(options["model"], prompts_of(*files))
    after, texts_after = greedy(run / "model", prompts_of(*files))
    assert before != after
    assert json.loads((run / "baseline.json").read_text())["eval_reward_ids"] == mean_reward(before)
    last = read_metrics(run)[-1]
    assert last["eval_reward_ids"] == mean_reward(after)
    assert last[f"eval_reward_ids/{files[1]}"] == mean_reward(after[5:])
    assert last["eval_reward"] == pytest.approx(2 * last["eval_reward_ids"] + last["eval_reward_exact_match"])
    assert last["eval_generated_length"] == fmean(map(len, after))
    end = tiny.tokenizer().convert_tokens_to_ids("<|im_end|>")
    assert last["eval_cut_short"] == fmean(own[-1] != end for own in after)
    assert last["eval_logged_step"] == 4
    assert f"eval_reward {last['eval_reward']:.3f}" in (run / "train.log").read_text()

    stored = json.loads((run / "samples.json").read_text())
    assert stored["validation"]["step"] == 4
    assert [each["answer"].strip() for each in stored["validation"]["answers"]] == texts_after
    assert [each["before"].strip() for each in stored["samples"][1:]] == texts_before[:2]
    assert [each["after"].strip() for each in stored["samples"][1:]] == texts_after[:2]
    assert stored["samples"][0]["prompt"] == "the lamp"


def test_a_reward_that_fails_leaves_a_run_that_resumes_and_exports_its_best_step(job, reward, tmp_path):
    options = job(eval_split=4, steps=4, eval_every=1, lr=1e-2, save_every=0, output=tmp_path / "run")
    options |= {"reward": reward, "max_new_tokens": NEW_TOKENS, "sample_prompts": "stone", "system": "river"}
    (tmp_path / "broken").touch()
    with pytest.raises(RunError, match=r"(?s)data.jsonl:\d+.*planted.*--resume goes on from step 2"):
        train(**options, keep_best=True, best_by="reward")
    (tmp_path / "broken").unlink()
    with pytest.raises(InputError, match=r"rewards and sampling .* --allow-changed-data"):
        train(**options | {"max_new_tokens": 3}, resume=True)
    with pytest.raises(InputError, match=r"with which the run began: .* give --reward"):
        train(**options | {"reward": None}, resume=True)

    run = train(**options, resume=True)
    rewards = {row["step"]: row["eval_reward"] for row in read_metrics(run)}
    best = max(rewards, key=rewards.get)
    assert list(rewards) == [1, 2, 3, 4] and best < 4 and saved(run)[0] == best
    prompt = [[{"role": "system", "content": "river"}, {"role": "user", "content": "stone"}]]
    (sample,) = json.loads((run / "samples.json").read_text())["samples"]
    assert [sample["before"].strip()] == greedy(options["model"], prompt)[1]
    assert [sample["after"].strip()] == greedy(run / "model", prompt)[1]


@pytest.mark.slow
def test_a_signal_during_generation_loses_nothing(job, reward, tmp_path, monkeypatch):
    options = job(
        eval_split=4, steps=2, eval_every=1, reward=reward, max_new_tokens=40, output=tmp_path / "run"
    )
    with monkeypatch.context() as patch, pytest.raises(RunError, match="after step 1, which is saved"):
        ranks.plant(patch, "fault", rank=0, kind="SIGTERM", phase="generation", step=1)
        train(**options)
    assert ["eval_reward" in row for row in read_metrics(train(**options, resume=True))] == [True, True]


def test_sampled_validations_use_the_same_draws(job, tiny_data, reward, tmp_path):
    data = tiny_data("dpo", 5, seed=1)
    sampled = {"reward": reward, "max_new_tokens": NEW_TOKENS, "temperature": 1.0, "answers": 3, "top_k": 20}
    run = train(**job("dpo", eval_data=data, steps=1, lr=1e-12), **sampled, output=tmp_path / "run")
    found = evaluate(**job("dpo", data=data), **sampled, rows=tmp_path / "rows.jsonl")
    start = json.loads((run / "baseline.json").read_text())
    assert start["eval_reward"] == read_metrics(run)[0]["eval_reward"] == found["reward"]
    lines = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert fmean(line["reward"] for line in lines) == pytest.approx(found["reward"])
    assert all(len({answer["reward"] for answer in line["answers"]}) > 1 for line in lines)


@pytest.mark.slow
@ON_CUDA
def test_a_reward_model_judges_a_distilled_mixture_at_ep2(job, tiny_model, tiny_data, tmp_path):
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1).eval()
    for part in (judge, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "judge")
    data = tiny_data("sft", 3, seed=2)
    options = job("distill", "qwen3-moe", ep=2, teacher=tiny_model(), temperature=2, eval_data=data)
    options |= {"steps": 2, "global_batch_size": 2, "save_every": 0}
    run = train(**options, reward=tmp_path / "judge", max_new_tokens=NEW_TOKENS, output=tmp_path / "run")
    assert oracles.same_weights(run, train(**options, output=tmp_path / "plain"))

    kept = json.loads((run / "samples.json").read_text())["validation"]["answers"]
    assert [each["answer"].strip() for each in kept] == greedy(run / "model", prompts_of(data))[1]
    rewards = []
    for prompt, each in zip(prompts_of(data), kept, strict=True):
        chat = [*prompt, {"role": "assistant", "content": each["answer"]}]
        rewards.append(judge(**tiny.tokenizer().apply_chat_template(chat, return_tensors="pt")).logits.item())
    assert read_metrics(run)[-1]["eval_reward_judge"] == pytest.approx(fmean(rewards), rel=1e-4)


@pytest.mark.slow
def test_sample_prompts_with_media_are_answered_as_by_generate(job, tmp_path):
    pytest.importorskip("av", reason="needs the `media` extra")
    from tests.families import tiny as multimodal

    model = multimodal.write_model(tmp_path / "model", "qwen2_5_vl")
    data = multimodal.write_data(tmp_path, "sft", ("image",), 3)
    row = json.loads(data.read_text().splitlines()[1])
    options = job(model=model, pp=2, steps=1, media_folder=tmp_path, max_new_tokens=NEW_TOKENS)
    run = train(**options, sample_prompts=[data, row], output=tmp_path / "run")  # it trains on text alone

    settings = {name: options[name] for name in ("dtype", "max_new_tokens", "threads")}
    generate(model=run / "model", data=data, temperature=0, output=tmp_path / "answers.jsonl", **settings)
    lines = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    expected = [line["answers"][0]["message"]["content"] for line in lines]
    samples = json.loads((run / "samples.json").read_text())["samples"]
    assert [sample["after"] for sample in samples] == [*expected, expected[1]]
    assert "<image>" in samples[1]["prompt"]


def test_refusals(job, tiny_data, tmp_path):
    judged = {"eval_split": 2, "reward": "json"}
    for options, message in [
        (job(reward="json"), "--reward has no effect without --eval-data"),
        (job(max_new_tokens=5), "no effect without --reward or --sample-prompts"),
        (job(temperature=0.5), "--temperature has no effect"),
        (job(**judged, answers=2), "on greedy answers"),
        (job(**judged, top_k=2), "on greedy answers"),
        (job(sample_prompts="a", temperature=1, answers=2), "--answers has no effect without --reward"),
        (job("pretrain", **judged), "no prompt to answer"),
        (job("reward", **judged), "writes no text"),
        (job("distill", teacher="t", temperature=0), "give a number above 0"),
        (job(eval_split=2, reward="final_number"), r"data.jsonl:\d+: --reward final_number cannot judge"),
        (job(eval_split=2, reward=f"{tmp_path}/absent.py:f"), "absent.py"),
        (job(**judged, cache_tokens=16), "--cache-tokens is 16"),
        (job(sample_prompts="absent.jsonl"), "absent.jsonl: no such file"),
        (job(sample_prompts="stone " * 600), "no room"),
        (job(sample_prompts={"messages": 3}), "--sample-prompts"),
    ]:
        with pytest.raises(InputError, match=message):
            train(**options, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()
