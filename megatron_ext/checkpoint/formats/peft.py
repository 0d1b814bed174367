"""PEFT's adapter format: `adapter_config.json` and `adapter_model.safetensors`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, Protocol

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from megatron_ext.checkpoint.containers.safetensors_files import Safetensors
from megatron_ext.checkpoint.formats.description import Description
from megatron_ext.checkpoint.formats.experts import stored_parts
from megatron_ext.checkpoint.tensors import DTYPES, DtypeName, TensorSource, check_tensors
from megatron_ext.models.lora_spec import LoraSpec
from megatron_ext.models.spec import ModelSpec, respell
from megatron_ext.models.weights import Part, Weight
from megatron_ext.util.adapter_view import ADAPTER_CONFIG
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject, read_json, write_json

CONFIG = ADAPTER_CONFIG
ORIGIN = "adapter_origin.json"  # ours; PEFT passes over it
STEM = "adapter_model"
MERGED_MARK = "merged_adapter.sha256"  # in a merged model: the digest of the adapter's file
VOCABULARY_MODULES = ("embed_tokens", "lm_head")

# Settings that are read here, or that leave a stored adapter's arithmetic alone. Any other must be off.
_UNDERSTOOD = re.compile(
    "r|lora_alpha|lora_dropout|use_rslora|init_lora_weights|modules_to_save|ensure_weight_tying|bias|peft_.*|"
    "task_type|inference_mode|base_model_name_or_path|revision|auto_mapping|megatron_core|qalora_group_size|"
    "target_modules|exclude_modules|layers_to_transform|layers_pattern|eva_config|loraplus_.*"
)
_ROOT = "base_model.model."  # before each stored name
_FACTOR_A = ".lora_A.weight"
_VLLM_DEFAULT_RANK = 16
_VLLM_RANKS = (32, 64, 128, 256, 320, 512)  # the larger values that --max-lora-rank takes
_KEEPS_BASE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal")


class AdapterOrigin(BaseModel):
    """The schema of `ORIGIN`: what it takes to merge an adapter as its run did. Field names are the stored keys."""

    format: Literal[1] = 1
    dtype: DtypeName
    base_digest: str  # of the files of the base's weights
    pissa: bool  # the second half of each factor takes out PiSSA's start

    @property
    def torch_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]


class AdapterSource(TensorSource, Protocol):
    """LoRA's factors, and the tensors that were trained in full, under the weight table's names."""

    lora: LoraSpec
    origin: AdapterOrigin | None  # unknown for another tool's adapter

    @property
    def modules(self) -> Mapping[str, str]:
        """The module of each base weight, after which its factors are named."""


def _read_origin(path: Path) -> AdapterOrigin | None:
    try:
        return AdapterOrigin.model_validate(read_json(path)) if path.exists() else None
    except ValidationError:
        raise InputError(
            f"{path} is damaged or from a newer release; upgrade megatron-ext, or delete it"
        ) from None


def ties_trained_embedding(lora: LoraSpec, model: ModelSpec) -> bool:
    """PEFT then stores the one tensor under both of its names."""
    return model.decoder.tied and lora.trains_fully(model.embedding, model)


def whole_modules(lora: LoraSpec, model: ModelSpec) -> list[str]:
    """The outermost of the modules whose parameters train in full."""
    modules = {part.module for w in model.weights if lora.trains_fully(w, model) for part in w.parts}
    if ties_trained_embedding(lora, model):
        modules.add(model.loaded_head_name.removesuffix(".weight"))
    inside = tuple(f"{module}." for module in modules)
    outermost = sorted(module for module in modules if not module.startswith(inside))
    if model.towers:
        return outermost
    # Any other short name, such as `norm`, would match more modules than it stands for.
    return sorted(m.rpartition(".")[2] if m.endswith(VOCABULARY_MODULES) else m for m in outermost)


def _aliases(model: ModelSpec) -> dict[str, Part]:
    """Adapters name a tensor as their release of Transformers did, from the whole model or its trained part."""
    parts = [Part(model.head_name, (), model.loaded_head_name), *model.parts, *model.idle]
    names = {}
    for part in parts:
        others = (respell(part.loaded_name, rules) for rules in (*model.spellings, model.older_spelling))
        for name in (*others, part.name, part.loaded_name):
            names[name.removeprefix(model.optional_prefix)] = part
    return names | {model.optional_prefix + name: part for name, part in names.items()}


def _peft_path(weight: Weight, part: Part, model: ModelSpec) -> str:
    """As a target. PEFT finds a layer's experts as one module, under the name that it has in memory."""
    stored = stored_parts(weight, "stacked")[0]
    if weight.experts:
        return f"{stored.module}.{part.module.rpartition('.')[2]}"
    return model.installed_name(part.module if stored == weight.parts[0] else stored.module)


def adapter_config(lora: LoraSpec, model: ModelSpec, base_model: str, revision: str | None) -> JsonObject:
    """The schema of `CONFIG` as it is written. The keys are PEFT's."""
    linear = [part.module for weight in model.weights if weight.role == "linear" for part in weight.parts]
    adapted = {part.module for weight in model.weights for part in lora.adapted(weight)}
    short = {module.rpartition(".")[2] for module in adapted}
    short_names_suffice = adapted == {module for module in linear if module.rpartition(".")[2] in short}
    short_names_suffice &= not model.towers  # they would also match blocks that never run, and a talker's
    paths = {_peft_path(weight, part, model) for weight in model.weights for part in lora.adapted(weight)}
    if lora.rank_stabilised and lora.adapts_experts(model):
        # PEFT doubles the rank and alpha of the fused gate and up, which keeps only the plain scale as it is.
        lora = replace(lora, alpha=lora.scale * lora.rank, rank_stabilised=False)
    tied = ties_trained_embedding(lora, model)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "revision": revision,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rank_stabilised,
        "bias": "none",
        "target_modules": sorted(short if short_names_suffice else paths),
        "modules_to_save": list(map(model.installed_name, whole_modules(lora, model))) or None,
        **({"ensure_weight_tying": True} if tied else {}),
    }


class StoredAdapter:
    """A PEFT adapter folder, as an `AdapterSource`."""

    def __init__(self, folder: Path, model: ModelSpec) -> None:
        if not (folder / CONFIG).exists():
            raise InputError(f"{folder} has no {CONFIG}; --adapter takes a PEFT LoRA folder or a checkpoint")
        self._stored = Safetensors(folder, STEM)
        self.files = [*self._stored.files, folder / CONFIG]
        self.origin = _read_origin(folder / ORIGIN)
        self._names = {}
        aliases = _aliases(model)
        idle = set(model.idle)
        for stored in self._stored.shapes:
            name = stored.removeprefix(_ROOT)
            base = re.sub(r"\.lora_[AB]\.weight$", ".weight", name)
            if part := aliases.get(base):
                name = part.name if base == name else part.module + name[len(base) - len(".weight") :]
            if part not in idle:
                self._names[name] = stored
        self.shapes = {name: self._stored.shapes[stored] for name, stored in self._names.items()}
        self.modules = {part.name: part.module for part in model.parts if part.name.endswith(".weight")}
        self.lora = self._settings(folder / CONFIG, model)
        self.lora.check(model)
        spare = self._tied_head(folder, model)
        parts = [part for weight in self.lora.trained_weights(model) for part in weight.parts]
        check_tensors(self, parts, folder, spare)

    def _weights_of(self, module: str) -> list[str]:
        return [name for name in self.shapes if name.endswith(f"{module}.weight")]

    def _settings(self, path: Path, model: ModelSpec) -> LoraSpec:
        config = read_json(path)
        if config.get("peft_type") != "LORA":
            raise InputError(f"{path}: peft_type {config.get('peft_type')!r} is not supported; only LORA is")
        unsupported = [key for key, value in config.items() if value and not _UNDERSTOOD.fullmatch(key)]
        unsupported += ["bias"] * (config.get("bias", "none") != "none")
        if config.get("init_lora_weights", True) not in _KEEPS_BASE_WEIGHTS:
            unsupported.append("init_lora_weights")
        if unsupported:
            raise InputError(
                f"{path}: {unsupported[0]}={config[unsupported[0]]!r} is not implemented; merge the adapter "
                "with PEFT and give the result as --model"
            )
        targets = tuple(name.removesuffix(_FACTOR_A) for name in self.shapes if name.endswith(_FACTOR_A))
        rank = config.get("r")
        alpha = config.get("lora_alpha")
        dropout = config.get("lora_dropout") or 0.0
        if not (targets and isinstance(rank, int) and isinstance(alpha, int | float) and rank > 0):
            raise InputError(
                f"{path.parent} needs numbers for r and lora_alpha, and at least one lora_A tensor"
            )
        trained = tuple(module for module in VOCABULARY_MODULES if self._weights_of(module))
        lora = LoraSpec(rank, alpha, dropout, targets, bool(config.get("use_rslora")), also_train=trained)
        whole = dict.fromkeys(part.module for part in model.parts if part.name in self.shapes)
        if not model.towers:
            others = (module for module in whole if not module.endswith(VOCABULARY_MODULES))
            return replace(lora, also_train=(*trained, *others))
        adapted = {w.component: None for w in model.weights for part in w.parts if part.module in targets}
        return replace(lora, also_train=(*trained, *whole), components=tuple(adapted) or lora.components)

    def _tied_head(self, folder: Path, model: ModelSpec) -> list[str]:
        if not ties_trained_embedding(self.lora, model):
            return []
        both = [name for module in VOCABULARY_MODULES for name in self._weights_of(module)]
        if len(both) != 2 or not torch.equal(self.read(both[0]), self.read(both[1])):
            raise InputError(
                f"{folder} trains embed_tokens and lm_head apart, but the model ties them; merge the adapter "
                "with PEFT and give the result as --model"
            )
        return [model.head_name]

    def read(self, name: str, axis: int = 0, start: int = 0, stop: int | None = None) -> Tensor:
        return self._stored.read(self._names[name], axis, start, stop)


def doubled(lora: LoraSpec) -> LoraSpec:
    """Twice the rank at the same scale: PiSSA's change to the original weights is BA - B0 A0."""
    alpha = lora.alpha * (2**0.5 if lora.rank_stabilised else 2)
    return replace(lora, rank=2 * lora.rank, alpha=alpha, init="default")


def doubled_factor(factor: Part, now: Tensor, start: Tensor) -> Tensor:
    """A factor of the `doubled` adapter: A above A0, or B beside -B0. Several experts' may lie one above the other."""
    if not factor.name.endswith(_FACTOR_A):
        return torch.cat([now, -start], 1)
    return torch.cat([each.unflatten(0, (-1, factor.shape[0])) for each in (now, start)], 1).flatten(0, 1)


def stored_name(part: Part, model: ModelSpec) -> str:
    """For the installed Transformers, so that PEFT beside it finds the module."""
    return _ROOT + model.installed_name(part.loaded_name)


def stored_names(part: Part, model: ModelSpec) -> list[str]:
    """Where PEFT and vLLM want different names, a factor has both. Each passes over the other's."""
    names = [stored_name(part, model)]
    if model.served_spelling and ".lora_" in part.name:
        names.append(_ROOT + respell(part.loaded_name, model.served_spelling))
    return list(dict.fromkeys(names))


def stored_weights(lora: LoraSpec, model: ModelSpec) -> list[Weight]:
    """The rows that an adapter's file holds, in order. A tied embedding comes again under the head's name."""
    weights = lora.trained_weights(model)
    if ties_trained_embedding(lora, model):
        head = Part(model.loaded_head_name, model.embedding.parts[0].shape)
        weights.append(replace(model.embedding, parts=(head,)))
    return weights


def carried_names(lora: LoraSpec, model: ModelSpec, in_base: Collection[str]) -> dict[str, str]:
    """PEFT wants whole modules complete, so their idle tensors are copied from the base, under these names."""
    inside = tuple(f"{module}." for module in whole_modules(lora, model))
    idle = (part for part in model.idle if part.loaded_name.startswith(inside) and part.name in in_base)
    return {part.name: stored_name(part, model) for part in idle}


def describe_adapter(
    folder: Path, description: Description, config: JsonObject, origin: AdapterOrigin | None
) -> None:
    description.write(folder)
    (folder / "config.json").unlink()  # or loaders would take the folder for a whole model
    write_json(folder / CONFIG, config)
    if origin:
        write_json(folder / ORIGIN, origin.model_dump())


def serving_notes(lora: LoraSpec, model: ModelSpec) -> list[str]:
    """What vLLM would refuse or ignore in this adapter, as it is stored."""
    notes = []
    if whole_modules(lora, model):
        notes.append(
            "vLLM refuses an adapter with modules trained in full, as this one has; serve the merged model"
        )
    if lora.rank > _VLLM_DEFAULT_RANK:
        enough = next((rank for rank in _VLLM_RANKS if rank >= lora.rank), None)
        advice = f"give it --max-lora-rank {enough}" if enough else "serve the merged model"
        notes.append(f"the adapter's rank of {lora.rank} is above vLLM's default limit; {advice}")
    if any(weight.component != "decoder" and lora.adapted(weight) for weight in model.weights):
        notes.append("vLLM ignores a tower's or projector's adapters without --enable-tower-connector-lora")
    return notes
