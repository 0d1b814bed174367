"""Test `exact` against Transformers' greedy decoding, and the choice of the best step by `--best-by`."""

import json
import shutil

import pytest
import transformers

from megatron_ext import InputError, evaluate, train
from megatron_ext.runs.best_step import ValidationHistory
from tests import oracles, tiny
from tests.conftest import read_metrics
from tests.training.helpers import saved


def decodes_exactly(model, tokenizer, prompt, answer):
    """Return whether greedy decoding writes this ChatML answer, with its end token."""
    inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    whole = tokenizer.apply_chat_template([*prompt, answer])["input_ids"][:-1]
    return model.generate(**inputs, max_length=len(whole), do_sample=False)[0].tolist() == whole


def curve(run, key):
    return {row["step"]: row[key] for row in read_metrics(run) if key in row}


def test_a_history_follows_its_metrics_direction():
    values = {0: 0.5, 2: 0.25, 4: 0.75, 6: None, 8: 0.75, 10: 0.5}
    rising = ValidationHistory(values, "exact/a.jsonl")
    assert (rising.ranked(), rising.since_best(), rising.beats_start()) == ([4, 8, 10, 2], 3, True)
    assert (rising.better_than(10, values), rising.better_than(8, values)) == (4, None)
    assert ValidationHistory(values, "cut_short").ranked() == [2, 10, 4, 8]


def test_exact_is_greedy_decoding_and_chooses_the_best_step(job, tmp_path):
    rows = [*tiny.rows("sft", 5, seed=4, words=(1, 2, 3)), *tiny.rows("sft", 5, seed=5, words=(12,))]
    learnt = tiny.write_rows(tmp_path / "learnt.jsonl", rows[:5])
    unseen = tiny.write_rows(tmp_path / "unseen.jsonl", rows[5:])
    options = job(data=learnt, eval_data=[learnt, unseen], lr=5e-3, lr_schedule="constant", eval_every=3)
    options |= {"save_every": 3, "keep_checkpoints": 1, "output": tmp_path / "run"}
    run = train(**options, steps=15, keep_best=True, best_by="eval_exact")

    exact, losses = curve(run, "eval_exact"), curve(run, "eval_loss")
    best = max(exact, key=exact.get)
    assert best != min(losses, key=losses.get)
    assert json.loads((run / "run.json").read_text())["exported_step"] == best and best in saved(run)
    model, tokenizer = oracles.load(run / "model"), transformers.AutoTokenizer.from_pretrained(run / "model")
    expected = [
        all(decodes_exactly(model, tokenizer, turns[:n], turns[n]) for n in range(1, len(turns), 2))
        for turns in (row["messages"] for row in rows)
    ]
    assert 0 < exact[best] == sum(expected) / 10 < 1
    assert curve(run, f"eval_exact/{learnt}")[best] == sum(expected[:5]) / 5

    # A pair counts by its chosen side.
    questions = [row["messages"][:2] for row in rows]
    other = {"role": "assistant", "content": "no"}
    pairs = [{"prompt": [turn], "chosen": [answer], "rejected": [other]} for turn, answer in questions]
    found = evaluate(**job("dpo", model=run / "model", data=tiny.write_rows(tmp_path / "pairs.jsonl", pairs)))
    assert 0 < found["exact"] == sum(decodes_exactly(model, tokenizer, [q], a) for q, a in questions) / 10

    # A resumed run keeps the metric and its history, even without the log.
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "metrics.jsonl").unlink()
    train(**options | {"output": copy}, steps=16, resume=True)
    stored = json.loads((copy / "checkpoints/iter_0000016/training.json").read_text())
    assert stored["best_by"] == "exact" and dict(stored["validation"])[12] == exact[12]

    # Another metric is read from the log, and the step that was best until then is kept.
    train(**options, steps=40, resume=True, best_by="loss", early_stop=1)
    assert max(curve(run, "loss")) == 15 and best in saved(run)


def test_a_metric_that_the_run_lacks_is_refused(job, tiny_data, tmp_path):
    two = [tiny_data("sft", 5, seed=1), tiny_data("sft", 3, seed=2)]
    for options, message in [
        (job(eval_split=2, best_by="bleu"), "use one of loss, .*exact"),
        (job(best_by="exact"), "no effect without --eval-data"),
        (job(eval_split=2, best_by="margin"), "has no margin; use one of loss, token_accuracy, exact$"),
        (job(eval_split=2, best_by="reward"), "give --reward, or"),
        (job(eval_split=2, best_by="reward_math", reward="json"), "cut_short, reward_json$"),
        (job("reward", eval_split=2, best_by="exact"), "use one of loss, accuracy, margin$"),
        (job(eval_split=2, best_by="exact/a"), "only one entry"),
        (job(eval_data=two, best_by="exact/a"), f"no such entry; use one of {two[0]}"),
    ]:
        with pytest.raises(InputError, match=message):
            train(**options, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()
