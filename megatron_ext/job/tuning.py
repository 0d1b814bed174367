"""Settle and check which weights a job trains: its LoRA adapter, its components, and any added tokens' rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from megatron_ext.data.loading import TrainingData
from megatron_ext.job.foreign_runs import check_expert_dropout
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.models.lora_spec import LoraSpec
from megatron_ext.models.quantized import is_quantizable
from megatron_ext.models.spec import ModelSpec
from megatron_ext.optim.learning_rates import check_component_rates
from megatron_ext.optim.offload import check_host_room
from megatron_ext.optim.registry import optimizer_spec
from megatron_ext.options.job import JobOptions
from megatron_ext.options.tuning import Component, TuningOptions
from megatron_ext.util import progress
from megatron_ext.util.digests import file_digests
from megatron_ext.util.errors import InputError
from megatron_ext.util.run_files import RUN_RECORD
from megatron_ext.weights.formats.peft.files import MERGED_MARK, AdapterSource, default_targets
from megatron_ext.weights.formats.peft.opening import open_adapter
from megatron_ext.weights.transforms.vocabulary import Additions, find_additions


def _also_trained(options: TuningOptions, additions: Additions) -> tuple[str, ...]:
    """Return the embedding and the head if tokens are added: a new adapter trains them in full, as LoRA cannot."""
    new_adapter = options.lora_rank and "decoder" in options.components("lora")
    return ("embed_tokens", "lm_head") if new_adapter and additions.rows else ()


def resolve_additions(
    options: TuningOptions, tokens: Sequence[str] | None, folder: Path, spec: ModelSpec, adapter: Path | None
) -> Additions:
    """Find the tokens that the job adds to the model that `spec` describes, and tell the user about them."""
    additions = find_additions(folder, spec, tokens, adapter)
    rows = additions.rows
    if adapter:
        if additions.tokens:
            progress.say(f"Tokens that the adapter adds to the tokenizer: {len(additions.tokens):,}")
    elif rows:
        if "decoder" in options.components("frozen"):
            raise InputError(
                "--add-tokens makes rows of the embedding that a frozen decoder would never learn; "
                "remove --decoder frozen"
            )
        size = spec.decoder.vocab_size
        room = f"grows from {size:,} to {rows.stop:,} rows" if rows.stop > size else "has spare rows for them"
        progress.say(
            f"Added tokens have ids {rows[0]:,} to {rows[-1]:,}, and start as the mean of the others. "
            f"The embedding {room}"
        )
        if set(_also_trained(options, additions)) - set(options.lora_also_train or ()):
            progress.say(
                "embed_tokens and lm_head train in full beside the adapter, so that those rows learn"
            )
    elif tokens:
        progress.say("The model already has every token of --add-tokens")
    return additions


def resolve_lora(
    options: TuningOptions, spec: ModelSpec, additions: Additions, inherits_dropout: bool
) -> tuple[LoraSpec | None, AdapterSource | None]:
    """Return the LoRA settings that the job trains with, and the stored adapter that it starts from."""
    if not spec.towers:
        options.refuse(*get_args(Component), because="on a text-only model")
    if options.adapter:
        adapter = open_adapter(options.adapter, spec)
        inherited = adapter.lora.dropout if inherits_dropout else 0.0
        dropout = inherited if options.lora_dropout is None else options.lora_dropout
        stored = replace(adapter.lora, dropout=dropout)
        stored.check_experts(spec)
        return stored, adapter
    if not options.lora_rank:
        return None, None
    vocabulary = {*(options.lora_also_train or ()), *_also_trained(options, additions)}
    targets = options.lora_targets or default_targets(spec)
    lora = LoraSpec(
        rank=options.lora_rank,
        alpha=options.lora_alpha or options.lora_rank * (1.0 if options.lora_init == "pissa" else 2.0),
        dropout=options.lora_dropout or 0.0,
        targets=tuple(name for entry in targets for name in entry.split(",")),
        rank_stabilised=options.rslora,
        init=options.lora_init,
        also_train=(*sorted(vocabulary), *options.components("full")),
        components=options.components("lora"),
    )
    lora.check(spec)
    return lora, None


def _refuse_applied_twice(folder: Path, adapter: AdapterSource) -> None:
    stored = adapter.files[0]
    mark = folder / MERGED_MARK
    if mark.is_file():
        merged = mark.read_bytes().strip() == file_digests([stored])[0].encode()
    else:  # the first release left no mark
        run = folder.resolve().parent
        merged = folder.resolve().name == "model" and stored.resolve().parent == run / "adapter"
        merged &= (run / RUN_RECORD).exists()
    if merged:
        raise InputError(
            f"{folder} already has {stored.parent} merged in, so it would be applied twice; drop --adapter, or "
            "give the adapter's base model as --model"
        )


def check_trained_weights(options: JobOptions, policy: ModelPlan, reads_weights: bool) -> None:
    """Refuse an adapter that is already merged, options at odds with what trains, and offloading that cannot fit."""
    trained = policy.trained_weights
    if policy.adapter:
        _refuse_applied_twice(policy.folder, policy.adapter)
    check_expert_dropout(options, policy.spec, policy.lora)
    check_component_rates(options, policy.spec, trained, has_stored_adapter=policy.adapter is not None)
    quantizable = next(filter(is_quantizable, trained), None)
    if quantizable and options.scheme and options.uses_lora:
        cause = f"--adapter {options.adapter}" if options.adapter else "--decoder full"
        raise InputError(
            f"{cause} trains {quantizable.parts[0].module} in full, and --quantize {options.quantize} holds it fixed; "
            "remove one of them"
        )
    if options.offload_optimizer and reads_weights:
        bytes_per_weight = optimizer_spec(options).bytes_per_weight(policy.dtype)
        check_host_room(bytes_per_weight * sum(weight.size for weight in trained), policy.layout.ranks)


def check_fits_data(options: JobOptions, policy: ModelPlan, data: TrainingData) -> None:
    """Refuse to train components that would hang a replica, or learn nothing, on this data."""
    if not options.trains:
        return
    components = {weight.component for weight in policy.trained_weights}
    if components != {"decoder"} and data.has_media and options.overlap_grad_reduce == "on":
        raise InputError(
            "--overlap-grad-reduce on would hang a replica that sees no media while the tower or projector "
            "trains; remove it, or freeze them"
        )
    if "decoder" not in components and not data.has_media:
        raise InputError(
            "the decoder is frozen and the data has no media, so nothing would learn; drop --decoder"
        )
