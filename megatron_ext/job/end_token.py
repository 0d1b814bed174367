"""Choose the token at which a run's answers end.

A base model has never seen its chat template's end of turn. That token's row of the head is untrained, and often equal
to other unused rows, so only a run that trains the head can teach it. Servers would not stop at it for an adapter
either, since they take the base model's settings. Such a run predicts the model's own end token in its place.
"""

from pathlib import Path
from typing import NamedTuple

from megatron_ext.data.loading import TrainingData
from megatron_ext.data.tokenize.tokenizer import load_tokenizer
from megatron_ext.hub.configs import read_settings, stop_ids
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.models.spec import EMBEDDING, HEAD, ModelSpec
from megatron_ext.options.job import JobOptions
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import json_bytes
from megatron_ext.weights.formats.hf.model_files import ModelFiles

_GENERATION = "generation_config.json"
_RECORD = "answer_end_token_id"  # in that file: the token that was trained in place of the template's


class EndSwap(NamedTuple):
    """An `EndSwap` trains the model's own end token in place of the template's. Inputs keep that, as in serving."""

    template: int  # the token that ends a turn in the text
    model: int  # the token that the model is to predict there


def recorded_end(folder: Path, spec: ModelSpec) -> int | None:
    """Return the token at which a run taught the model in this folder to end answers, if it recorded one."""
    recorded = read_settings(folder, _GENERATION).get(_RECORD)
    return recorded if isinstance(recorded, int) and 0 <= recorded < spec.decoder.vocab_size else None


def _end_to_train(options: JobOptions, policy: ModelPlan, template: int) -> int:
    """Return the id of the token that the policy is trained to end answers with, given the chat template's."""
    latest_folder = policy.adapter_folder or policy.folder
    recorded = recorded_end(latest_folder, policy.spec)
    if recorded is not None:
        return recorded
    model_stops = stop_ids(policy.folder)
    if options.end_token == "auto":
        latest_stops = stop_ids(latest_folder)
        # An adapter that names no end token is another tool's, which trained it on the template as it is.
        is_known = not (latest_stops and model_stops) or template in (*latest_stops, *model_stops)
        head = EMBEDDING if policy.spec.decoder.tied else HEAD
        if is_known or not options.trains or any(weight.name == head for weight in policy.trained_weights):
            return template
    end_of_text = load_tokenizer(policy.folder).eos_token_id
    if template in (end_of_text, *model_stops):
        return template
    if not model_stops:
        raise InputError(
            f"{policy.folder / 'config.json'} has no eos_token_id; add one, or use --end-token template"
        )
    # Transformers stops at any of the model's tokens, and some servers only at the tokenizer's.
    return end_of_text if end_of_text in model_stops else model_stops[0]


def choose_end_swap(options: JobOptions, policy: ModelPlan, data: TrainingData) -> EndSwap | None:
    """Decide whether answers end with the model's own end token in place of the template's. Return None if not."""
    if policy.spec.decoder.is_classifier:
        options.refuse_changed("end_token", because="on a reward model, which predicts no token")
        return None
    if options.end_token == "template" or not data.stop_token_ids:
        return None
    template = data.stop_token_ids[0]
    end = _end_to_train(options, policy, template)
    if end == template:
        return None
    progress.say(
        f"Answers end with the model's own end token (id {end}) in place of the template's "
        f"{data.tokenizer_use.stop_token}, which it does not know. Prompts stay as the template has them"
    )
    return EndSwap(template, end)


def answer_stop_ids(policy: ModelPlan, data: TrainingData, swap: EndSwap | None) -> tuple[int, ...]:
    """Return every token at which a generated answer ends: the template's, the model's own and its adapter's."""
    found = [*data.stop_token_ids, *(swap or ())]
    for folder in filter(None, (policy.adapter_folder, policy.folder)):
        found += stop_ids(folder)
    return tuple(dict.fromkeys(found))


def record_end_swap(model_files: ModelFiles, swap: EndSwap | None, data: TrainingData) -> None:
    """Record in an export that answers end with the model's own token, for later runs, or remove a stale record."""
    settings = model_files.settings(_GENERATION)
    if swap:
        model_files.change(_GENERATION, {_RECORD: swap.model})
    elif data.chat_template and settings.pop(_RECORD, None) is not None:
        model_files.files[_GENERATION] = json_bytes(settings)
