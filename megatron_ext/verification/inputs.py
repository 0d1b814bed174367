"""A sample's media as Transformers takes them, made by its own processors, which each family calls.

Only reading the files is shared with the trainer. The model works out its own rotary positions.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_ext.data.samples import Dataset, Sample
from megatron_ext.families import FAMILIES
from megatron_ext.util.configs import read_settings
from megatron_ext.util.errors import InputError


def check_comparable(dataset: Dataset, indices: Iterable[int]) -> None:
    for index in indices:
        if len({bool(item.audio_samples) for item in dataset[index].media if item.kind == "video"}) > 1:
            raise InputError(
                f"{dataset.locate(index)} has a silent video and one that is heard, which Transformers cannot "
                "take together; verify on other rows, or with another --seed"
            )


class MediaInputs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._family = FAMILIES[read_settings(folder)["model_type"]]

    def __call__(self, sample: Sample) -> dict[str, Any]:
        """Keywords for the model, beside `input_ids`."""
        inputs = self._family.transformers_inputs(sample, self._folder) if sample.media else {}
        return {key: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for key, x in inputs.items()}
