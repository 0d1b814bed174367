"""Loads weights into the plain Transformers model, in one process."""

from typing import Any

import torch

from megatron_ext.checkpoint.tensors import TensorSource
from megatron_ext.families import FAMILIES
from megatron_ext.models.spec import ModelSpec
from megatron_ext.util.configs import trainable_config


def plain_experts(spec: ModelSpec) -> dict[str, str]:
    """Keywords for Transformers' loop over the experts. Its grouped matmuls refuse some widths."""
    return {"experts_implementation": "eager"} if spec.decoder.experts else {}


def load_transformers(
    spec: ModelSpec,
    weights: TensorSource,
    rounded_to: torch.dtype = torch.float32,
    dtype: torch.dtype = torch.float32,
) -> Any:
    """On the CPU. Transformers does its own name mapping and tying. No code from the model's folder is run.

    Of a whole Omni model, this is the thinker.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    config = trainable_config(spec.config)
    state = {part.name: weights.read(part.name).to(rounded_to, copy=True).to(dtype) for part in spec.parts}
    state |= {part.name: torch.zeros(part.shape, dtype=dtype) for part in spec.idle}
    FAMILIES[spec.config["model_type"]].complete_config(config)
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if spec.towers:
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    model, report = classes[type(config)].from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **plain_experts(spec)
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval()
