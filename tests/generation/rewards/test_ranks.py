"""Rewards on real ranks: reward models against Transformers in layouts of their own, and failures on all ranks."""

import gc
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from megatron_ext.generation.rewards.plan import open_rewards
from megatron_ext.generation.rewards.scoring import Rewards
from megatron_ext.job.job import prepare_job
from megatron_ext.models.model import Model
from megatron_ext.options.job import JobOptions
from megatron_ext.options.rewards import RewardOptions
from megatron_ext.parallel.groups import joined_groups
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.parallel.status import AgreedStop
from megatron_ext.training.kernel_choice import select_kernels
from megatron_ext.util.errors import InputError
from tests import tiny
from tests.conftest import ON_CUDA
from tests.generation.rewards.rows import Rows, answered, call

# It ends with a special token, and has no place for calls.
TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<|im_end|>{% endfor %}"


def reward_model(folder, family, template=TEMPLATE, **settings):
    """Its tokenizer and its template are not the policy's."""
    tiny.write_model(folder / "base", family, seed=3, num_hidden_layers=3, **settings)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "base", num_labels=1)
    torch.nn.init.normal_(model.score.weight, std=0.2)
    model.save_pretrained(folder / family)
    tokenizer = tiny.chatml_tokenizer([" ".join(tiny.WORDS[5:])] * 4, 290)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder / family)
    return folder / family


def some_rows():
    rows = []
    for number, row in enumerate(tiny.rows("dpo", 33), 1):
        replies = row["chosen"][0]["content"], row["rejected"][0]["content"]
        rows.append(
            answered(*replies, number=number, prompt=row["prompt"], solution=replies[0], level=number)
        )
    turn = {"content": "", "tool_calls": [call("look")], "written": "<tool_call>look</tool_call>"}
    rows.append(answered(turn, "", number=34, tools=[{"name": "look"}], solution="a"))
    return [*rows, answered("stone", "", number=35, prompt="the river ", solution="stone")]


@torch.no_grad()
def by_transformers(folder, rows):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, experts_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    values = []
    for each in rows:
        for answer in each.answers:
            prompt = each.row.prompt
            reply = tiny.tokenizer().decode(answer.token_ids, skip_special_tokens=True)
            if isinstance(prompt, str):
                text = prompt + reply
            else:
                turns = [*prompt, {"role": "assistant", "content": reply}]
                text = tokenizer.apply_chat_template(turns, tokenize=False)
            values.append(
                model(**tokenizer(text, return_tensors="pt", add_special_tokens=False)).logits.item()
            )
    return values


def score_rank(cases, rows, folder, rank):
    job = cases[0][0]
    results = []
    with joined_groups(rank, job.layout, job.hardware, {}, 1) as groups:
        select_kernels(job, groups)
        for job, plan in cases:
            with Rewards(plan, job, groups) as rewards:
                try:
                    results.append(rewards.score(rows, step=5))
                except AgreedStop as error:
                    results.append(str(error))
            assert not any(type(each) is Model for each in gc.get_objects())
    Path(folder, str(rank.number)).write_bytes(pickle.dumps(results))


def case(job, rows, rewards, layout=None, **options):
    job = replace(job, options=job.options.changed(scoring_layout=layout and [layout]))
    return job, open_rewards(RewardOptions.parse({"reward": rewards, **options}), job, Rows(rows), 200)


def flat(scored, name):
    return [reward.values[name] for row in scored.rewards for reward in row]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=[ON_CUDA, pytest.mark.slow])])
def test_every_kind_of_reward_on_two_replicas(backend, job, tmp_path):
    def odd_levels(level, trainer_state, log_extra, log_metric):
        log_extra("seen", [[trainer_state.global_step, each] for each in level])
        log_metric("answers", len(level))
        return [each if each and each % 2 else None for each in level]

    def fails_late(level):
        return [1 / (each != 33) for each in level]

    policy = prepare_job(JobOptions.parse(job(nproc=2)))
    rows = some_rows()
    # Qwen3's config pads with the token that ends this template, so Transformers reads the one before it.
    dense, experts = (reward_model(tmp_path, family) for family in ("qwen3", "qwen3-moe"))
    broken = reward_model(tmp_path, "qwen2", rms_norm_eps=-1e9)
    cases = [
        case(policy, rows, [dense, "exact_match", odd_levels], "tp=2", reward_weights=[2, -1, 0.5]),
        case(policy, rows, [broken], "tp=2"),
        case(policy, rows, [dense, experts], "pp=2"),
        case(policy, rows, [experts], "ep=2"),
        case(policy, rows, [fails_late]),
        case(policy, rows, [odd_levels]),
    ]
    assert [plan.models["qwen3"].plan.layout.tp for _, plan in (cases[0], cases[2])] == [2, 1]
    run_ranks(f"{__name__}:score_rank", lambda: (2, (cases, rows, tmp_path)), 120, 2)
    first, second = (pickle.loads((tmp_path / rank).read_bytes()) for rank in "01")
    assert first == second
    mixed, not_finite, both, by_experts, failure, partly = first

    expected = {folder.name: by_transformers(folder, rows) for folder in (dense, experts)}
    for scored, name in ((mixed, "qwen3"), (both, "qwen3"), (both, "qwen3-moe"), (by_experts, "qwen3-moe")):
        np.testing.assert_allclose(flat(scored, name), expected[name], atol=1e-4, rtol=0)

    levels = [each.row.columns.get("level") for each in rows for _ in each.answers]
    odd = [level if level and level % 2 else None for level in levels]
    matches = [1, 0] * 33 + [0, 0, 1, 0]
    totals = 2 * np.array(expected["qwen3"]) - matches + 0.5 * np.array([level or 0 for level in odd])
    np.testing.assert_allclose(
        [each.total for row in mixed.rewards for each in row], totals, atol=2e-4, rtol=0
    )
    assert [each.total for row in partly.rewards for each in row] == odd
    assert [each.extra for row in mixed.rewards for each in row] == [{"seen": [5, level]} for level in levels]
    assert mixed.metrics == {"answers": (64 + 6) / 2}
    assert failure.startswith("the reward fails_late failed on data.jsonl:33: ")  # on the second replica
    assert "gives no finite reward for answer 1 to data.jsonl:1" in not_finite


def test_a_reward_model_that_cannot_serve_is_refused(job, tiny_model, tmp_path):
    policy = prepare_job(JobOptions.parse(job()))
    rows = [answered("a")]
    usable = reward_model(tmp_path, "qwen2")
    image = [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]
    refusals = [
        (rows, tiny_model(), None, "it is a language model"),
        ([replace(rows[0], row=replace(rows[0].row, prompt="from shards"))], usable, None, "it has no turns"),
        (rows, usable, "tp=2", "cannot score with --scoring-layout tp=2 on 1 rank"),
        ([answered("a", prompt=image)], usable, None, "data.jsonl:1: it has image input"),
        (rows, reward_model(tmp_path, "mistral", None), None, "has no chat template"),
        (
            rows,
            reward_model(tmp_path, "qwen3", max_position_embeddings=64),
            None,
            r"use --max-new-tokens \d\d$",
        ),
    ]
    for given, folder, layout, message in refusals:
        with pytest.raises(InputError, match=f"^--reward {folder}: .*{message}"):
            case(policy, given, [folder], layout)
