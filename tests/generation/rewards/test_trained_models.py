"""The models of `train --task reward` judge answers in validation and after `generate`, as in Transformers."""

import json
from statistics import fmean

import pytest
import torch
import transformers

from megatron_ext import generate, train
from tests import oracles, tiny
from tests.conftest import read_metrics

pytestmark = pytest.mark.slow


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()


@torch.no_grad()
def test_an_adapter_and_a_checkpoint_judge_in_validation_and_leave_training_as_it_is(
    job, tiny_data, tmp_path
):
    judge = train(**job("reward", "qwen3", lora_rank=4, steps=2, lr=1e-2), output=tmp_path / "judge")
    held_out = tiny_data("sft", 5, seed=1)
    options = job(pp=2, eval_data=held_out, steps=4, eval_every=2, lr=1e-2, save_every=0)
    plain = train(**options, output=tmp_path / "plain")
    rewards = [judge / "adapter", judge / "checkpoints"]
    run = train(**options, reward=rewards, scoring_layout="tp=2", max_new_tokens=6, output=tmp_path / "run")
    assert oracles.same_weights(run, plain)

    policy, model = oracles.load(run / "model"), classifier(judge / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge / "model")
    stops = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    expected = []
    for row in tiny.rows("sft", 5, 1):
        prompt = row["messages"][:-1]
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        ids = policy.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=stops)
        reply = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        turns = [*prompt, {"role": "assistant", "content": reply}]
        expected.append(model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item())
    last = read_metrics(run)[-1]
    for name in ("adapter", "checkpoints"):
        assert last[f"eval_reward_{name}"] == pytest.approx(fmean(expected), abs=1e-4)


@torch.no_grad()
def test_a_multimodal_reward_model_sees_the_images_at_its_own_size(job, tmp_path):
    media = pytest.importorskip("tests.families.tiny", reason="needs the `media` extra")
    data = media.write_data(tmp_path, "dpo", ["image"], count=4)
    base = media.write_model(tmp_path / "base", "qwen3_5")
    options = job("reward", steps=1, max_pixels=6 * 32 * 32, global_batch_size=4) | {
        "model": base,
        "data": data,
    }
    judge = train(**options, output=tmp_path / "judge") / "model"
    policy = media.write_model(tmp_path / "policy", "qwen2_5_vl")
    output = tmp_path / "answers.jsonl"
    sampling = {"answers": 2, "max_new_tokens": 4, "dtype": "fp32", "threads": 1}
    generate(model=policy, data=data, output=output, reward=judge, nproc=2, scoring_layout="pp=2", **sampling)

    model, tokenizer = classifier(judge), transformers.AutoTokenizer.from_pretrained(judge)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(judge)
    placeholder = "<|image_pad|>"
    seen = 0
    for row, line in zip(data.read_text().splitlines(), output.read_text().splitlines(), strict=True):
        prompt = json.loads(row)["prompt"]
        parts = [part for turn in prompt if turn["role"] == "user" for part in turn["content"]]
        images = [media.Image.open(tmp_path / part["image"]) for part in parts if part["type"] == "image"]
        pixels = dict(processor(images, return_tensors="pt")) if images else {}
        seen += len(images)
        for answer in json.loads(line)["answers"]:
            reply = transformers.AutoTokenizer.from_pretrained(policy).decode(answer["token_ids"], True)
            turns = [*prompt, {"role": "assistant", "content": reply}]
            text, *rest = tokenizer.apply_chat_template(turns, tokenize=False).split(placeholder)
            for grid, after in zip(pixels.get("image_grid_thw", []), rest, strict=True):
                text += placeholder * (int(grid.prod()) // 4) + after
            ids = tokenizer(text, return_tensors="pt", add_special_tokens=False).input_ids
            is_image = (ids == tokenizer.convert_tokens_to_ids(placeholder)).int()
            expected = model(input_ids=ids, mm_token_type_ids=is_image, **pixels).logits.item()
            assert answer["reward"] == pytest.approx(expected, abs=1e-4)
    assert seen == 3
