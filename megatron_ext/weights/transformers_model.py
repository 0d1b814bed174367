"""Load weights into the plain Transformers model, in one process."""

from typing import Any

import torch
from torch import Tensor

from megatron_ext.families import FAMILIES, transformers_config
from megatron_ext.models.spec import ModelSpec
from megatron_ext.options.commands.convert import ExpertLayout
from megatron_ext.weights.formats.hf.experts import as_stored, stored_parts
from megatron_ext.weights.tensors import TensorSource


def _plain_experts(spec: ModelSpec) -> dict[str, str]:
    """Return the keywords that make Transformers loop over experts, since its grouped matmuls refuse some widths."""
    return {"experts_implementation": "eager"} if spec.decoder.experts else {}


def empty_model(spec: ModelSpec) -> Any:
    """Build the Transformers model in fp32, with weights that have yet to be loaded."""
    import transformers

    config = transformers_config(spec)
    family = FAMILIES[spec.config["model_type"]]
    if family.build_model:
        return family.build_model(config)
    kind: Any = transformers.AutoModelForImageTextToText if spec.towers else transformers.AutoModelForCausalLM
    if spec.decoder.is_classifier:
        kind = transformers.AutoModelForSequenceClassification
    model = kind.from_config(config, dtype=torch.float32, **_plain_experts(spec))
    family.adjust_model(model)
    return model


def _state(spec: ModelSpec, weights: TensorSource, rounded_to: torch.dtype) -> dict[str, Tensor]:
    state = {part.name: torch.zeros(part.shape, dtype=torch.float32) for part in spec.idle}
    layout: ExpertLayout = "stacked" if spec.stacks_experts else "separate"
    for weight in spec.weights:
        parts = (weights.read(part.name).to(rounded_to, copy=True).float() for part in weight.parts)
        names = [part.name for part in stored_parts(weight, layout)]
        state.update(zip(names, as_stored(weight, layout, parts), strict=True))
    return state


def load_transformers(spec: ModelSpec, weights: TensorSource, rounded_to: torch.dtype = torch.float32) -> Any:
    """Load the Transformers model on the CPU. Of a whole Omni model, only the thinker is loaded.

    Transformers maps the names and ties the weights. No code from the model's folder is run.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    family = FAMILIES[spec.config["model_type"]]
    state = _state(spec, weights, rounded_to)
    if family.build_model:
        model = empty_model(spec)
        model.load_state_dict(state, assign=True)
        return model.eval()
    config = transformers_config(spec)
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if spec.towers:
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if spec.decoder.is_classifier:
        classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    model, report = classes[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        output_loading_info=True,
        **_plain_experts(spec),
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    family.adjust_model(model)
    return model.eval()
