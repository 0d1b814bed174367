"""Test the other tools' keys that choose the best step, or say how validation generates."""

import pytest

from tests.options.runs import SWIFT, load, refusal

VALIDATED = f"{SWIFT} --val_dataset v"


@pytest.mark.parametrize(
    ("keys", "metric"),
    [
        ("--greater_is_better false", "loss"),
        ("--metric_for_best_model eval_loss", "loss"),
        ("--metric_for_best_model seq_acc --greater_is_better true", "exact"),
        ("--metric_for_best_model eval_token_acc", "token_accuracy"),
        ("--rlhf_type dpo --metric_for_best_model eval_rewards/accuracies", "accuracy"),
        ("--rlhf_type rm --metric_for_best_model accuracy", "accuracy"),
    ],
)
def test_the_best_metric(keys, metric):
    assert load(f"{VALIDATED} {keys}").best_by == metric


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("--greater_is_better true", "the best step would be the worst"),
        ("--metric_for_best_model seq_acc --greater_is_better false", "the best step would be the worst"),
        ("--metric_for_best_model rouge-l", "use one of loss, token_acc"),
        ("--metric_for_best_model accuracy", "a mean over samples"),
        ("--predict_with_generate true", "add --reward"),
        ("--reward json --do_sample true", "greedy without one"),
        ("--num_beams 4", "remove it"),
    ],
)
def test_what_would_mean_something_else_is_refused(keys, message):
    assert message in refusal(f"{VALIDATED} {keys}")


def test_settings_of_generation_apply_only_if_the_run_generates():
    keys = f"{VALIDATED} --max_new_tokens 9 --temperature 0.5 --top_p 0.9 --top_k -1 --do_sample true"
    assert load(keys).model_dump() == load(VALIDATED).model_dump()
    sampling = load(f"{keys} --predict_with_generate true --reward json").sampling
    assert (sampling.max_new_tokens, sampling.temperature, sampling.top_p, sampling.top_k) == (
        9,
        0.5,
        0.9,
        None,
    )
