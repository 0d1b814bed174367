"""Loads weights into the plain Transformers model, in one process."""

from copy import deepcopy
from typing import Any

import torch

from megatron_ext.checkpoint.tensors import TensorSource
from megatron_ext.models.spec import ModelSpec


def load_transformers(spec: ModelSpec, weights: TensorSource, rounded_to: torch.dtype = torch.float32) -> Any:
    """An fp32 model. Transformers does its own name mapping and tying. No code from the model's folder is run."""
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.CONFIG_MAPPING[spec.config["model_type"]].from_dict(deepcopy(spec.config))
    state = {part.name: weights.read(part.name).to(rounded_to, copy=True).float() for part in spec.parts}
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval()
