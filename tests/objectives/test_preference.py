"""Preference losses against TRL's trainer. SimPO and ORPO meet their papers' formulas in test_parity.py."""

import numpy as np
import pytest
import torch

from megatron_ext.options.job import JobOptions
from megatron_ext.training.objectives import Preference
from tests import oracles, tiny

trl = pytest.importorskip("trl", reason="needs TRL")

CASES = {
    "sigmoid": ({}, {}),
    "ipo": ({"loss": "ipo"}, {"loss_type": ["ipo"]}),
    "hinge": ({"loss": "hinge"}, {"loss_type": ["hinge"]}),
    "sft term": ({"sft_weight": 0.4}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.4]}),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients_equal_trl(tiny_model, tiny_data, tmp_path, name):
    from datasets import Dataset

    ours, theirs = CASES[name]
    folder, tokenizer, rows = tiny_model(), tiny.tokenizer(), list(tiny.rows("dpo", 6))
    policy, reference = oracles.load(tiny.write_model(tmp_path / "policy", seed=1)), oracles.load(folder)

    def text(row):  # without the template's last line break, which TRL would train
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
        return {"prompt": prompt} | {
            side: row[side][0]["content"] + "<|im_end|>" for side in ("chosen", "rejected")
        }

    stopping = type(tokenizer).from_pretrained(folder, eos_token="<|im_end|>")
    config = trl.DPOConfig(
        tmp_path, beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **theirs
    )
    trainer = trl.DPOTrainer(
        policy,
        reference,
        config,
        train_dataset=Dataset.from_list(list(map(text, rows))),
        processing_class=stopping,
    )
    expected = trainer.compute_loss(policy, trainer.data_collator(list(trainer.train_dataset)))

    sums, baseline = (oracles.pair_sums(model, folder, tiny_data("dpo", 6)) for model in (policy, reference))
    lengths = np.array(
        [[len(tokenizer.encode(text(row)[side])) for side in ("chosen", "rejected")] for row in rows]
    )
    options = JobOptions.parse({"task": "dpo", "model": "m", "data": "d", "beta": 0.3} | ours)
    loss = (
        Preference(options, lengths, baseline.detach().numpy())
        ._shares(sums, torch.from_numpy(lengths), baseline.detach())
        .sum()
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for found, true in zip(
        *(torch.autograd.grad(value, list(policy.parameters())) for value in (loss, expected)), strict=True
    ):
        assert (found - true).norm() <= 1e-4 * true.norm()
