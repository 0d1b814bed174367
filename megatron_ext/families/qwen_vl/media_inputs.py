"""A sample's media as Transformers' Qwen models take them, made by its own processors, for `verify`."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.media import decoding
from megatron_ext.data.media.modalities import SAMPLE_RATE, Media
from megatron_ext.data.samples import Sample
from megatron_ext.families.media import processor_settings


def _patches(item: Media, folder: Path) -> tuple[NDArray[np.float32], list[int]]:
    """With their grid. Transformers' video processor needs torchvision, so frames go through its image processor."""
    from transformers import Qwen2VLImageProcessorPil

    form = item.format
    least, most = form.pixel_range(item.kind)
    settings = processor_settings(folder) | {"min_pixels": least, "max_pixels": most, "size": None}
    if is_video := item.kind == "video":
        settings |= {"image_mean": item.colours[0], "image_std": item.colours[1], "resample": item.resample}
    images = list(decoding.video_frames(item)) if is_video else [decoding.open_image(item.path)]
    found = Qwen2VLImageProcessorPil(**settings)(images, return_tensors="np")
    patches = found["pixel_values"]
    _, height, width = found["image_grid_thw"][0].tolist()
    if is_video:  # each frame has filled all of its patches' time slots; give them to consecutive frames
        slots = form.frames_per_slice
        frames = patches.reshape(-1, slots, height * width, 3, slots, form.patch**2)[..., 0, :]
        patches = frames.transpose(0, 2, 3, 1, 4).reshape(-1, patches.shape[1])
    return patches, [len(patches) // (height * width), height, width]


def _audio(items: list[Media]) -> dict[str, object]:
    from transformers import WhisperFeatureExtractor

    clips = [decoding.waveform(item.path, item.audio_samples) for item in items]
    seconds = max(map(len, clips)) // SAMPLE_RATE + 2
    extractor = WhisperFeatureExtractor(feature_size=items[0].format.mel_bins, chunk_length=seconds)
    found = extractor(clips, sampling_rate=SAMPLE_RATE, return_attention_mask=True, return_tensors="np")
    return {"input_features": found["input_features"], "feature_attention_mask": found["attention_mask"]}


def transformers_inputs(sample: Sample, folder: Path) -> dict[str, object]:
    form = sample.media[0].format
    inputs: dict[str, object] = {"attention_mask": np.ones((1, len(sample.ids)), np.int64)}
    for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if found := [_patches(item, folder) for item in sample.media if item.kind == kind]:
            patches, grids = zip(*found, strict=True)
            inputs |= {key: np.concatenate(patches), f"{kind}_grid_thw": np.array(grids)}
    videos = [item for item in sample.media if item.kind == "video"]
    seconds = np.array([item.seconds_per_slice for item in videos], np.float32) if videos else None
    if form.family == "omni":
        if heard := [item for item in sample.media if item.audio_samples]:
            inputs |= _audio(heard)
        with_sound = any(item.audio_samples for item in videos)
        return inputs | {"video_second_per_grid": seconds, "use_audio_in_video": with_sound}
    types = np.select([sample.ids == form.placeholder(kind) for kind in ("image", "video")], [1, 2])
    inputs["mm_token_type_ids"] = types[None]
    return inputs | ({"second_per_grid_ts": seconds} if form.family == "qwen2_5_vl" else {})
