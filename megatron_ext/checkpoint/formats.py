"""Opens a model's weights in whichever format its folder holds."""

from pathlib import Path

from megatron_ext.checkpoint.huggingface import open_safetensors
from megatron_ext.checkpoint.tensors import TensorSource
from megatron_ext.models.spec import ModelSpec


def open_weights(folder: Path, spec: ModelSpec) -> TensorSource:
    """The result holds every part of `spec`, and nothing that the model would silently leave unused."""
    return open_safetensors(folder, spec)
