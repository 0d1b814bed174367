"""Open `--reference-model` or `--teacher` before any rank starts, and check that it reads data as the policy does."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from megatron_ext.data.loading import TrainingData
from megatron_ext.data.samples import conversations_of
from megatron_ext.data.tokenize.added_tokens import TokenEntry
from megatron_ext.data.tokenize.tokenizer import load_tokenizer, vocabulary_fingerprint
from megatron_ext.families import read_media_format
from megatron_ext.families.rope_scaling import present_rope
from megatron_ext.hub.configs import inherited_rope_scaling
from megatron_ext.hub.models import model_folder
from megatron_ext.job.datasets import check_lengths
from megatron_ext.job.end_token import recorded_end
from megatron_ext.job.job import Job
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.job.starting_weights import spec_for
from megatron_ext.options.base import dropping_lenient, flag
from megatron_ext.options.media import MediaOptions
from megatron_ext.options.weights import RopeScaling
from megatron_ext.planning.scoring import in_best_layout, scoring_layouts
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote
from megatron_ext.weights.formats.peft.opening import fit_adapter, open_adapter
from megatron_ext.weights.opening import open_described_model, open_model
from megatron_ext.weights.transforms.vocabulary import find_additions


def _media_settings(model: ModelPlan, options: MediaOptions) -> dict[str, object]:
    media_format = dropping_lenient(options, lambda kept: read_media_format(model.folder, kept))
    return media_format.compared() if media_format else {}


def _check_reads_alike(job: Job, model: ModelPlan) -> None:
    """Refuse a teacher or reference that tokenizes or reads media unlike the policy, whose encoded data it gets."""
    tokenizers = [load_tokenizer(each.folder, added=each.additions.tokens) for each in (job.policy, model)]
    if len(set(map(vocabulary_fingerprint, tokenizers))) > 1:
        raise InputError("its vocabulary is not that of --model; choose one with the same tokenizer")
    if not job.data.has_media:
        return
    if not model.spec.towers:
        raise InputError("it reads text only, and the data has media; choose a multimodal model")
    ours = _media_settings(job.policy, job.options)
    theirs = _media_settings(model, job.options)
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise InputError(
                f"it does not read media as --model does (its {key} is {theirs.get(key)}, not {ours.get(key)}); "
                "choose one of the same family, with the same processor"
            )


def _check_teaches_every_token(teacher: ModelPlan, data: TrainingData) -> None:
    """Refuse a teacher that has never seen an added token of the answers, and so gives it almost no probability."""
    unknown = teacher.additions.rows
    if not unknown:
        return
    for dataset in filter(None, (data.train, data.held_out)):
        for index in range(len(dataset)):
            progress.tick()
            targets = np.concatenate([each.ids[each.trained] for each in conversations_of(dataset[index])])
            found = targets[(targets >= unknown.start) & (targets < unknown.stop)]
            if len(found):
                names = {token["id"]: token["content"] for token in teacher.additions.table}
                raise InputError(
                    f"it lacks the added token {quote(names.get(int(found[0]), int(found[0])))}, which is in an "
                    f"answer at {dataset.locate(index)}, so it would teach the student never to write it. Train the "
                    "teacher on the same --add-tokens first, or use --task sft for this data"
                )


def _open(
    job: Job,
    name: str,
    tokens: Sequence[TokenEntry] | None,
    rope_scaling: RopeScaling | None,
    adapter_name: str | None = None,
) -> ModelPlan:
    """Open a teacher or reference model, with any added tokens. Its layout is provisional until `in_best_layout`."""
    folder = model_folder(name, weights=False)
    described = spec_for(job.objective, folder)
    layouts = scoring_layouts(job, described)  # this refuses before any download
    opener = open_model if job.reads_weights else open_described_model
    additions = find_additions(folder, described, None, Path(adapter_name)) if adapter_name else tokens
    model = opener(name, additions)
    adapter = open_adapter(adapter_name, model.spec) if adapter_name else None
    if adapter:
        fit_adapter(adapter, model.as_base())
    lora = replace(adapter.lora, dropout=0.0) if adapter else None
    plan = ModelPlan.of(model, adapter, lora, rope_scaling, layouts[0], job.dtype, job.options)
    context, policy_context = (
        present_rope(each.spec)["max_position_embeddings"] for each in (plan, job.policy)
    )
    check_lengths(plan.spec, job.data, context if context < policy_context else None)
    if job.options.data:
        _check_reads_alike(job, plan)
    return replace(plan, end_token=recorded_end(model.folder, job.policy.spec)).fingerprinted(model)


def with_second_model(job: Job) -> Job:
    """Return the job with its teacher, or with its reference model if that is not the model that it starts from."""
    options = job.options
    option = "teacher" if options.teacher else "reference_model"
    name = options.teacher or options.reference_model
    if name is None:
        if not options.reward_models:
            options.refuse(
                "scoring_layout", because="without --teacher or --reference-model, or a reward model"
            )
        return job
    rope_scaling = None  # a teacher stays as it was trained
    if not options.teacher:
        rope_scaling = job.policy.rope_scaling or inherited_rope_scaling(job.policy.folder)
    try:
        model = _open(job, name, job.policy.additions.tokens or options.add_tokens, rope_scaling)
        if options.teacher and options.data:
            _check_teaches_every_token(model, job.data)
    except InputError as error:
        raise InputError(f"{flag(option)} {name}: {error.problem}", error.advice) from None
    if options.teacher:  # a teacher stays dense
        return replace(job, teacher=in_best_layout(job, model))
    model = model.quantized(options.scheme)
    if model.digest == job.policy.digest:
        if not options.reward_models:
            options.refuse(
                "scoring_layout", because="when the reference is the starting model, which scores itself"
            )
        return job
    return replace(job, reference=in_best_layout(job, model))


def with_recorded_reference(job: Job, recorded: JsonObject, name: str) -> Job | None:
    """Return the job with the reference model that a `run.json` records, rebuilt from the base model `name`.

    Return None if that gives other weights. A `--quantize` that is given applies to both models, as in a run.
    """
    options = job.options
    scaling = RopeScaling.model_validate(recorded["rope_scaling"]) if recorded.get("rope_scaling") else None
    dense = _open(job, name, recorded["added_tokens"], scaling, recorded["adapter"])
    reference = dense.quantized(recorded["quantization"])
    if reference.digest != recorded["digest"]:
        return None
    if options.given("quantize"):
        reference = dense.quantized(options.scheme)
    options = options.changed(reference_model=recorded["adapter"] or name)
    return replace(job, options=options, reference=in_best_layout(job, reference))
