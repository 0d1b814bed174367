"""Resolve the settings of LLaMA-Factory, ms-swift or TRL that depend on the model, the data or the ranks."""

import math
import shlex
from pathlib import Path
from typing import TypeVar

from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.families import read_media_format
from megatron_ext.families.media import processor_settings
from megatron_ext.families.qwen_vl.media import pixel_range
from megatron_ext.hub.configs import decoder_setting, nested_sections
from megatron_ext.job.foreign_data import settle_data
from megatron_ext.models.lora_spec import ALL_LINEAR, LoraSpec
from megatron_ext.models.spec import ModelSpec
from megatron_ext.objectives import OBJECTIVES
from megatron_ext.options.base import flags
from megatron_ext.options.foreign.pending import Pending, PromptFormat
from megatron_ext.options.foreign.rules import Settings
from megatron_ext.options.job import JobOptions
from megatron_ext.options.media import MediaOptions
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.text import quote

_Options = TypeVar("_Options", bound=JobOptions)
_QUESTION = "Probe"


def _batch(options: JobOptions, pending: Pending, folder: Path, ranks: int) -> Settings:
    """Size a step as the other tool does. A per-device batch counts every rank, whatever the layout."""
    micro = options.micro_batch_size
    passes = options.gradient_accumulation if options.is_lenient("gradient_accumulation") else None
    if micro and pending.least_batch:
        passes = math.ceil(pending.least_batch / (micro * ranks))
    found: Settings = {}
    if micro and passes:
        size = passes * micro * max(1, ranks // pending.devices_per_batch)
        found = {"global_batch_size": size, "gradient_accumulation": None}
    if not pending.packing:
        return found
    length = (
        pending.packing_length or options.max_length or decoder_setting(folder, "max_position_embeddings")
    )
    if not length:
        raise InputError(
            "packing needs the length of a pack, and this model states no context; add --max-length"
        )
    if options.rope_scaling and not (pending.packing_length or options.max_length):
        raise InputError("packing beside RoPE scaling needs the length of a pack; add --max-length")
    if OBJECTIVES[options.task].record_kind.windowed:  # a window is a pack
        return found | {"max_length": length}
    if micro:
        found |= {"micro_batch_size": None, "micro_batch_tokens": micro * length}
    if options.global_batch_tokens:
        return found
    if options.gradient_accumulation and "gradient_accumulation" not in found:
        raise InputError("with packing, give the tokens in a step as --global-batch-tokens")
    packs = found.get("global_batch_size", options.global_batch_size)
    return found | {"global_batch_size": None, "global_batch_tokens": packs * length}


def _balance(pending: Pending, spec: ModelSpec) -> Settings:
    """Return the tool's balance loss as ours. Megatron sums over layers, and divides by the experts per token."""
    decoder = spec.decoder
    if not decoder.experts or decoder.is_classifier:
        return {}
    if pending.megatron_balance:
        weight = pending.megatron_balance * len(decoder.routed_layers) / decoder.experts_per_token
        return {"balance_loss": weight, "balance_by_layer": True}
    weight = nested_sections(spec.config)[-1].get("router_aux_loss_coef", 0)
    if pending.balance_from_config and weight:
        return {"balance_loss": float(weight)}
    return {}


def _targets(options: JobOptions, pending: Pending, spec: ModelSpec) -> Settings:
    """Expand `all-linear` for a model with experts, without the modules that the other tool leaves unadapted."""
    targets = options.lora_targets or [ALL_LINEAR]
    if not (pending.unadapted and options.lora_rank and spec.decoder.experts and ALL_LINEAR in targets):
        return {}
    everywhere = LoraSpec(options.lora_rank, 1.0, components=options.components("lora"))
    names = (part.module.rpartition(".")[2] for weight in spec.weights for part in everywhere.adapted(weight))
    kept = [name for name in names if name not in pending.unadapted]
    return {"lora_targets": list(dict.fromkeys(name for name in (*kept, *targets) if name != ALL_LINEAR))}


def _media_limits(options: JobOptions, pending: Pending, model: TargetModel) -> Settings:
    """Return the other tool's limits on image and video sizes. They apply to the Qwen families, which take video."""
    form = model.media_format
    if form is None or "video" not in form.tokens:
        return {}
    if pending.processor_limits_images and not options.max_pixels:
        return {"max_pixels": pixel_range(processor_settings(model.folder), (0, form.max_pixels))[1]}
    found: Settings = {}
    for name in MediaOptions.model_fields:
        given = getattr(options, name)
        area = getattr(pending, f"{name}_area", None)
        if area and (not given or options.is_lenient(name)):
            pixels = int(area.amount * (form.token_pixels if area.in_tokens else 1))
            found[name] = min(pixels, given or pixels)
    for least, most in (("min_pixels", "max_pixels"), ("video_min_pixels", "video_max_pixels")):
        if least in found:
            found[least] = min(found[least], found.get(most) or getattr(options, most))
    return found


def _prompt_format(options: JobOptions, wanted: PromptFormat, model: TargetModel) -> Settings:
    """Return the options that format prompts like another tool's named template, using the model's own if it can."""
    question = [{"role": "user", "content": _QUESTION}]
    try:
        prompt = model.tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    except Exception:  # a template can raise anything, or be absent; reading the data reports it
        return {}
    before, turn, _ = prompt.removeprefix(model.tokenizer.bos_token or "").partition(
        wanted.turn.format(_QUESTION)
    )
    adds_system = wanted.system == "" and before.strip() and not options.system
    if turn and not adds_system:
        lacks_system = wanted.system and wanted.system not in before and not options.system
        return {"system": wanted.system} if lacks_system else {}
    if turn and wanted.built_in:
        return {"chat_template": wanted.built_in}
    difference = f"does not ask {quote(wanted.turn.format('...'))}"
    if turn:
        difference = f"starts with {quote(before)}"
    raise InputError(
        f"unlike the template {quote(wanted.name)}, this model's own {difference}; remove `template` to use the "
        "model's, or replace it with --chat-template"
    )


def _template(options: JobOptions, pending: Pending, model: TargetModel) -> Settings:
    if OBJECTIVES[options.task].record_kind.windowed or options.sep_token is not None:
        return {}
    found: Settings = {}
    if pending.prompt_format and not options.chat_template:
        found = _prompt_format(options, pending.prompt_format, model)
    if pending.masks_where_thinking_is_optional and "enable_thinking" in str(model.tokenizer.chat_template):
        found["mask_empty_think"] = True
    return found


def settle_foreign(options: _Options, spec: ModelSpec, folder: Path, ranks: int) -> _Options:
    """Turn another tool's pending settings into options for this model and these ranks, and print the result."""
    pending = options.pending
    if pending is None:
        return options
    found = (
        _batch(options, pending, folder, ranks) | _balance(pending, spec) | _targets(options, pending, spec)
    )
    if options.data or not options.trains:  # without data, `plan` needs only the model's config
        model = TargetModel(folder, read_media_format(folder, MediaOptions()), None, options.chat_template)
        found |= _media_limits(options, pending, model) | _template(options, pending, model)
        found |= settle_data(options, pending)
    changed = {name: value for name, value in found.items() if value != getattr(options, name)}
    if changed:
        progress.say(f"For this model and these ranks, those options mean {shlex.join(flags(changed))}")
    return options.settled(found)


def check_expert_dropout(options: JobOptions, spec: ModelSpec, lora: LoraSpec | None) -> None:
    """Refuse or announce that LoRA dropout skips experts, which PEFT adapts as stacked parameters without dropout."""
    if not (lora and lora.dropout and lora.adapts_experts(spec)):
        return
    if options.lora_dropout and options.lora_dropout_on == "all":
        raise InputError(
            f"--lora-dropout {lora.dropout:g} cannot apply to experts; use --lora-dropout-on dense to leave it off "
            "them, --lora-dropout 0, or --lora-targets q_proj k_proj v_proj o_proj"
        )
    progress.say(
        f"LoRA dropout of {lora.dropout:g} is left off the experts, and applies to the other modules"
    )
