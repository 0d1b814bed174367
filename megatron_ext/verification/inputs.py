"""A sample's media as Transformers takes them, made by its own image processors and feature extractor.

Only reading the files is shared with the trainer. The model works out its own rotary positions.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_ext.data.media import decoding
from megatron_ext.data.media.media_format import processor_settings
from megatron_ext.data.media.modalities import SAMPLE_RATE, Media
from megatron_ext.data.samples import Dataset, Sample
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
        self._settings = processor_settings(folder)

    def _qwen_patches(self, item: Media) -> tuple[Tensor, Tensor]:
        """Transformers' video processor needs torchvision, so frames go through its image processor."""
        from transformers import Qwen2VLImageProcessorPil

        form = item.format
        is_video = item.kind == "video"
        most = form.max_frame_pixels if is_video else form.max_pixels
        least = (is_video and form.min_frame_pixels) or form.min_pixels
        own: dict[str, Any] = {"min_pixels": min(least, most), "max_pixels": most, "size": None}
        if is_video:
            own |= {"image_mean": item.colours[0], "image_std": item.colours[1], "resample": item.resample}
        processor = Qwen2VLImageProcessorPil(**self._settings | own)
        images = list(decoding.video_frames(item)) if is_video else [decoding.open_image(item.path)]
        found = processor(images, return_tensors="pt")
        patches = found["pixel_values"]
        (_, height, width) = found["image_grid_thw"][0].tolist()
        if is_video:  # each frame has filled all of its patches' time slots; give them to consecutive frames
            slots = form.frames_per_slice
            frames = patches.view(-1, slots, height * width, 3, slots, form.patch**2)[..., 0, :]
            patches = frames.permute(0, 2, 3, 1, 4).reshape(-1, patches.shape[1])
        return patches, torch.tensor([len(patches) // (height * width), height, width])

    def _llava_pixels(self, items: tuple[Media, ...]) -> Tensor:
        import transformers

        form = items[0].format
        size = {"shortest_edge": form.crop[0]}, {"height": form.crop[0], "width": form.crop[1]}
        defaults = {"size": size[0], "crop_size": size[1], "image_mean": form.mean, "image_std": form.std}
        name = self._settings.get("image_processor_type", "CLIPImageProcessor")
        processor_class = getattr(transformers, name.removesuffix("Fast").removesuffix("Pil") + "Pil")
        images = [decoding.open_image(item.path) for item in items]
        return processor_class(**self._settings or defaults)(images, return_tensors="pt")["pixel_values"]

    def _audio(self, items: list[Media]) -> dict[str, Tensor]:
        from transformers import WhisperFeatureExtractor

        clips = [decoding.waveform(item.path, item.audio_samples) for item in items]
        seconds = max(map(len, clips)) // SAMPLE_RATE + 2
        extractor = WhisperFeatureExtractor(feature_size=items[0].format.mel_bins, chunk_length=seconds)
        found = extractor(clips, sampling_rate=SAMPLE_RATE, return_attention_mask=True, return_tensors="pt")
        return {"input_features": found["input_features"], "feature_attention_mask": found["attention_mask"]}

    def __call__(self, sample: Sample) -> dict[str, Any]:
        """Keywords for the model, beside `input_ids`."""
        if not sample.media:
            return {}
        form = sample.media[0].format
        if form.family == "llava":
            return {"pixel_values": self._llava_pixels(sample.media)}
        inputs: dict[str, Any] = {"attention_mask": torch.ones(1, len(sample.ids), dtype=torch.long)}
        for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if found := [self._qwen_patches(item) for item in sample.media if item.kind == kind]:
                patches, grids = zip(*found, strict=True)
                inputs |= {key: torch.cat(patches), f"{kind}_grid_thw": torch.stack(grids)}
        videos = [item for item in sample.media if item.kind == "video"]
        seconds = torch.tensor([item.seconds_per_slice for item in videos]) if videos else None
        if form.family == "omni":
            if heard := [item for item in sample.media if item.audio_samples]:
                inputs |= self._audio(heard)
            with_sound = any(item.audio_samples for item in videos)
            return inputs | {"video_second_per_grid": seconds, "use_audio_in_video": with_sound}
        types = np.select([sample.ids == form.placeholder(kind) for kind in ("image", "video")], [1, 2])
        inputs["mm_token_type_ids"] = torch.from_numpy(types)[None]
        return inputs | ({"second_per_grid_ts": seconds} if form.family == "qwen2_5_vl" else {})
