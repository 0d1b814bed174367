"""Opens `--reference-model` or `--teacher` before any rank starts, and checks that it reads data as the policy does."""

from dataclasses import replace

from megatron_ext.checkpoint.opening import open_model
from megatron_ext.data.tokenize.tokenizer import load_tokenizer, vocabulary_fingerprint
from megatron_ext.families import read_media_format
from megatron_ext.models.cuts import stage_layers
from megatron_ext.options.base import flag
from megatron_ext.training.costs import unit_costs
from megatron_ext.training.job import Job, with_quantized_weights
from megatron_ext.training.job_checks import check_lengths
from megatron_ext.training.layouts import needs_sequence_parallel
from megatron_ext.training.starting_weights import spec_for
from megatron_ext.util.errors import InputError
from megatron_ext.util.hub import model_folder


def _check_reads_alike(job: Job, reference: Job) -> None:
    """The data is tokenized once, for the policy."""
    tokenizers = [load_tokenizer(own.folder, added=own.additions.tokens) for own in (job, reference)]
    if len(set(map(vocabulary_fingerprint, tokenizers))) > 1:
        raise InputError("its vocabulary is not that of --model; choose one with the same tokenizer")
    if job.data.summary.get("media_items"):
        ours, theirs = (read_media_format(own.folder, job.options) for own in (job, reference))
        if ours is None or theirs is None or ours.fingerprinted() != theirs.fingerprinted():
            raise InputError("it does not read media as --model does; choose one with the same processor")


def _open(job: Job, name: str) -> Job:
    described = spec_for(job.objective, model_folder(name, weights=False))  # before any download
    described.check_tp(job.layout.tp)
    described.check_cp(job.layout.tp, job.layout.cp)
    if described.decoder.experts:
        described.check_ep(job.layout.ep)
    model = open_model(name, job.additions.tokens or job.options.add_tokens)
    spec = model.spec
    check_lengths(spec, job.data)
    stages = job.stage_layers
    if spec.units != job.spec.units:
        stages = stage_layers(unit_costs(spec, [], job.data.train), job.layout.stages, units=spec.units)
    reference = replace(
        job,
        folder=model.folder,
        spec=spec,
        weights=model.weights,
        additions=model.additions,
        adapter=None,
        lora=None,
        model_digest=model.digest(),
        model_stamps=model.stamps,
        stage_layers=stages,
    )
    _check_reads_alike(job, reference)
    return reference


def with_reference(job: Job) -> Job:
    """The job, with a `reference` if it has a teacher, or a reference other than the model that it starts from."""
    option = "teacher" if job.objective.needs_teacher else "reference_model"
    if (name := getattr(job.options, option)) is None:
        return job
    try:
        reference = _open(job, name)
    except InputError as error:
        raise InputError(f"{flag(option)} {name}: {error}") from None
    if not job.objective.needs_teacher:  # a teacher stays dense
        reference = with_quantized_weights(reference)
    if reference.model_digest == job.model_digest and not job.objective.needs_teacher:
        return job
    layout = job.layout  # both models run in it
    if needs_sequence_parallel(reference.spec, layout.tp):
        layout = replace(layout, sequence_parallel=True)
    return replace(job, layout=layout, reference=replace(reference, layout=layout))
