"""Open `--model` as `--quantize`, `--from-scratch` and the LoRA options ask, before any rank starts."""

from dataclasses import replace
from pathlib import Path

from megatron_ext.families import read_media_format, read_model
from megatron_ext.families.rope_scaling import choose_rope_scaling
from megatron_ext.hub.configs import quantization_settings
from megatron_ext.hub.models import stored_folder
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.job.tuning import resolve_additions, resolve_lora
from megatron_ext.models.spec import ModelSpec
from megatron_ext.objectives.base import Objective
from megatron_ext.options.job import JobOptions
from megatron_ext.options.weights import Scheme
from megatron_ext.parallel.layout import Layout
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.weights.containers.safetensors_files import NoWeights
from megatron_ext.weights.formats.peft.files import AdapterSource
from megatron_ext.weights.formats.run.trained import CheckpointAdapter
from megatron_ext.weights.opening import OpenModel, open_described_model, open_model, open_new_model
from megatron_ext.weights.tensors import DTYPES
from megatron_ext.weights.transforms.classifier import as_classifier, classifier_spec
from megatron_ext.weights.transforms.vocabulary import Additions


def check_weight_options(options: JobOptions) -> None:
    """Refuse the options that `--from-scratch` or `--quantize` rules out. No file is read."""
    quantize = options.quantize if options.scheme else None
    on_trained = {"--adapter": options.adapter, "--lora-rank": options.lora_rank, "--quantize": quantize}
    for flag, value in on_trained.items():
        if value and options.from_scratch:
            raise InputError(
                f"{flag} {value} builds on trained weights, and --from-scratch draws random ones; remove one of them"
            )
    if not quantize:
        return
    asked = f"--quantize {quantize}"
    if options.trains and not options.uses_lora:
        raise InputError(
            f"{asked} holds frozen weights, so it needs LoRA; add --lora-rank 16 or --adapter, or remove it"
        )
    if options.lora_init == "pissa":
        raise InputError(
            f"--lora-init pissa changes the base weights, which {asked} holds fixed; remove one of them"
        )
    if options.transformer_engine or options.fp8:
        flags = "--transformer-engine and --fp8" if options.fp8 else "--transformer-engine"
        raise InputError(
            f"{asked} runs in this project's own linear layers, not in Transformer Engine's; remove it, or {flags}"
        )


def _scheme_of(adapter: AdapterSource | None) -> Scheme | None:
    if isinstance(adapter, CheckpointAdapter):
        return adapter.weights.state.quantization
    return adapter.origin.quantization if adapter and adapter.origin else None


def with_adapters_scheme(options: JobOptions, adapter: AdapterSource | None) -> JobOptions:
    """Return the options with the quantization that the adapter was trained under, unless they set `--quantize`.

    An adapter has learnt to correct the very weights that it was trained on.
    """
    scheme = _scheme_of(adapter)
    if scheme is None or scheme == options.scheme:
        return options
    trained = (
        f"{options.adapter} was trained with --quantize {scheme.replace('-double', ' --double-quantize')}"
    )
    if options.quantize:
        progress.say(f"{trained}, and is put on other weights, as --quantize {options.quantize} asks")
        return options
    if options.transformer_engine:
        raise InputError(
            f"{trained}, which Transformer Engine's layers cannot hold; remove --transformer-engine and any --fp8, "
            "or add --quantize none to put the adapter on dense weights"
        )
    progress.say(f"{trained}, so this run has that too; --quantize none puts it on dense weights")
    quantize, _, double = scheme.partition("-")
    return options.changed(quantize=quantize, double_quantize=bool(double))


def _open_weights(options: JobOptions, additions: Additions, dtype: str) -> OpenModel:
    """Open the stored or random weights of `--model`, before any `--quantize` is applied."""
    if options.from_scratch:
        model: OpenModel = open_new_model(options.model, additions, options.seed, DTYPES[dtype])
        frozen = options.components("frozen")
        if options.trains and model.spec.towers and frozen:
            progress.say(f"The {frozen[0]} keeps its random weights, as --{frozen[0]} frozen asks")
        return model
    try:
        model = open_model(options.model, additions, exported=options.trains and options.merge_lora)
    except NoWeights as error:
        if not options.trains:
            raise
        raise InputError(
            f"{error}; to start from its config with random weights, add --from-scratch"
        ) from None
    if quantization_settings(model.spec.config) and not options.scheme:
        progress.say(f"{options.model} is stored quantized, and is held in {dtype} here; see --quantize")
    return model


def open_policy(
    options: JobOptions,
    objective: Objective,
    folder: Path,
    spec: ModelSpec,
    layout: Layout,
    dtype: str,
    reads_weights: bool,
) -> tuple[JobOptions, OpenModel, ModelPlan]:
    """Open the model to train. Return the options with any adapter's quantization, the model and its `ModelPlan`."""
    if options.data and not spec.towers:  # this drops another tool's media limits before any weight is read
        read_media_format(folder, options)
    adapter_folder = stored_folder(options.adapter) if options.adapter else None
    rope_scaling = choose_rope_scaling(options, spec, options.max_length, adapter_folder)
    additions = resolve_additions(options, options.add_tokens, folder, spec, adapter_folder)
    lora, adapter = resolve_lora(options, additions.resized(spec), additions, objective.inherits_dropout)
    options = with_adapters_scheme(options, adapter)
    if reads_weights:
        model = _open_weights(options, additions, dtype)
    else:
        model = open_described_model(options.model, additions)
    if objective.is_classifier:
        model = as_classifier(model, options.seed)
    # The names of such a model's tensors depend on its files, which may only now have arrived.
    if model.spec.towers or model.spec.release_renames:
        lora, adapter = resolve_lora(options, model.spec, additions, objective.inherits_dropout)
    policy = ModelPlan.of(model, adapter, lora, rope_scaling, layout, dtype, options)
    return options, model, replace(policy, frozen=options.components("frozen") if spec.towers else ())


def spec_for(objective: Objective, folder: Path) -> ModelSpec:
    """Read the spec of the model in `folder`, with the head that the objective trains."""
    spec = read_model(folder)
    if objective.is_classifier:
        return classifier_spec(spec)
    if spec.decoder.is_classifier:
        raise InputError(
            f"{folder} is a reward model, which gives no tokens; use --task reward, or a language model"
        )
    return spec
