"""Rotary positions of video for the oracle, on the releases of Transformers that get them wrong.

Before 5.27, Qwen2-VL and Qwen2.5-VL start the text after a video among the video's own time positions. 5.17 also
rounds a slice's duration down to whole seconds. The models were trained with the rule below, which 5.27 follows.
"""

from itertools import groupby

import torch
from torch import Tensor

from megatron_ext.util.configs import Config
from megatron_ext.util.installation import transformers_before

FIXED_IN = "5.27"
_TEXT, _IMAGE, _VIDEO = range(3)  # in `mm_token_type_ids`


def misplaces_video(inputs: dict[str, Tensor]) -> bool:
    """Whether the installed Transformers would, given these keywords of a model."""
    return "video_grid_thw" in inputs and "mm_token_type_ids" in inputs and transformers_before(FIXED_IN)


def video_positions(config: Config, inputs: dict[str, Tensor]) -> Tensor:
    """[3, 1, tokens]: each run of text and each item starts after the largest position before it."""
    merge = config.vision_config.spatial_merge_size
    grids = {_IMAGE: iter(inputs.get("image_grid_thw", ())), _VIDEO: iter(inputs["video_grid_thw"])}
    seconds = iter(inputs.get("second_per_grid_ts", ()))
    runs = []
    start = 0
    for kind, tokens in groupby(inputs["mm_token_type_ids"][0].tolist()):
        if kind == _TEXT:
            own = torch.arange(len(list(tokens))).expand(3, -1)
        else:
            slices, height, width = next(grids[kind]).tolist()
            times = torch.arange(slices)
            if kind == _VIDEO and "second_per_grid_ts" in inputs:
                times = (times * (config.vision_config.tokens_per_second * next(seconds))).long()
            own = torch.cartesian_prod(times, torch.arange(height // merge), torch.arange(width // merge)).T
        runs.append(start + own)
        start = int(runs[-1].max()) + 1
    return torch.cat(runs, 1)[:, None]
