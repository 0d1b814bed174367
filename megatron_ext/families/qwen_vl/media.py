"""How Qwen's models take media: at any size in whole tokens, with positions in time, height and width."""

from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.media import decoding
from megatron_ext.data.media.modalities import SAMPLE_RATE, Image, Ints, Media, MediaFormat, Tower
from megatron_ext.data.samples import Sample
from megatron_ext.families.media import processor_settings, read_colours, reading_config, require
from megatron_ext.options.data import MediaOptions
from megatron_ext.util.configs import Config, Settings, read_settings
from megatron_ext.util.errors import InputError

_VISION_MARKERS = 151_652, 151_653  # for an Omni config that names none
_IMAGE_PIXELS = 1280 * 28 * 28
_FRAME_PIXELS = 256 * 28 * 28
_VIDEO_RANGE = 128 * 28 * 28, 768 * 28 * 28  # Transformers' default for a frame


class QwenFormat(MediaFormat):
    def patches(self, width: int, height: int, kind: str) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        height, width = smart_resize(height, width, self.patch * self.merge, *self.pixel_range(kind))
        return height // self.patch, width // self.patch

    def resized(self, image: Image, item: Media) -> Image:
        return image.resize((item.grid[2] * self.patch, item.grid[1] * self.patch), item.resample)

    def _times(self, item: Media) -> Ints:
        """Each slice's time position, rounded exactly as Transformers' fp32 arithmetic does."""
        slices = np.arange(item.grid[0], dtype=np.float32)
        seconds = np.float32(item.seconds_per_slice)
        if rate := np.float32(self.positions_per_second):
            slices = slices * seconds * rate if self.family == "omni" else slices * (seconds * rate)
        return slices.astype(np.int64)

    def _columns(self, item: Media, tower: Tower) -> Ints:
        """[4, features]: the placeholder, then time, height and width from the item's own origin."""
        count = item.features(tower)
        if tower == "audio":
            positions = np.tile(np.arange(count), (3, 1))
        else:
            axes = self._times(item), *(np.arange(side // self.merge) for side in item.grid[1:])
            positions = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(3, -1)
        return np.vstack([np.full(count, item.placeholder(tower)), positions])

    def _chunks(self, item: Media, tower: Tower) -> list[Ints]:
        """As in Transformers, a chunk is never empty, even where slices are further apart than its length."""
        columns = self._columns(item, tower)
        edges = [0]
        span = int(self.positions_per_second * self.seconds_per_chunk)
        while (edge := max(edges[-1] + 1, int(columns[1].searchsorted(span * len(edges))))) < len(columns[1]):
            edges.append(edge)
        return np.split(columns, edges[1:], 1)

    def _lay_out(self, item: Media) -> Ints:
        """[4, length]: the item's ids, then their positions counted from the first one's."""
        markers = [self.tokens[item.kind]]
        if item.kind == "video" and item.audio_samples:
            turns = zip_longest(self._chunks(item, "vision"), self._chunks(item, "audio"))
            pieces = [chunk for turn in turns for chunk in turn if chunk is not None]
            markers.append(self.tokens["audio"])
        else:
            pieces = [self._columns(item, "audio" if item.kind == "audio" else "vision")]
        columns = np.hstack(pieces)
        columns[1:] += 1  # start markers share a position, and so do end markers
        end = int(pieces[-1][1:].max()) + 2
        starts = np.array([[marker[0], 0, 0, 0] for marker in markers]).T
        ends = np.array([[marker[-1], end, end, end] for marker in reversed(markers)]).T
        return np.hstack([starts, columns, ends])

    def item_ids(self, item: Media) -> Ints:
        return self._lay_out(item)[0]

    def positions(self, length: int, media: tuple[Media, ...]) -> Ints:
        """[3, length]: text advances time, height and width alike, and goes on from each item's last token."""
        positions = np.tile(np.arange(length), (3, 1))
        for item in media:
            own = self._lay_out(item)[1:]
            end = item.start + item.length
            positions[:, item.start : end] = positions[0, item.start] + own
            positions[:, end:] += own[0, -1] + 1 - item.length
        return positions


def complete_config(config: Config) -> None:
    """Omni's position code reads a start marker that its config may lack."""
    config.vision_start_token_id = getattr(config, "vision_start_token_id", _VISION_MARKERS[0])


def _pixel_range(settings: Settings, default: tuple[int, int]) -> tuple[int, int]:
    size = settings.get("size", {})
    least = settings.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels")
    most = settings.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels")
    return least or default[0], most or default[1]


def _for_images(config: Config, settings: Settings, max_pixels: int | None) -> MediaFormat:
    vision = config.vision_config
    patch = vision.patch_size
    merge = vision.spatial_merge_size
    require(settings, patch_size=patch, merge_size=merge, temporal_patch_size=vision.temporal_patch_size)
    if max_pixels and max_pixels < (area := (patch * merge) ** 2):
        raise InputError(f"--max-pixels {max_pixels} is less than one token's {area}; raise it")
    least, most = _pixel_range(settings, (56 * 56, _IMAGE_PIXELS))
    start = getattr(config, "vision_start_token_id", _VISION_MARKERS[0])
    end = getattr(config, "vision_end_token_id", _VISION_MARKERS[1])
    return QwenFormat(
        family=config.model_type,
        tokens={kind: (start, getattr(config, f"{kind}_token_id"), end) for kind in ("image", "video")},
        patch=patch,
        merge=merge,
        frames_per_slice=vision.temporal_patch_size,
        min_pixels=least,
        max_pixels=max_pixels or min(most, _IMAGE_PIXELS),
        max_frame_pixels=max_pixels or min(most, _FRAME_PIXELS),
        positions_per_second=vision.tokens_per_second if config.model_type == "qwen2_5_vl" else 0.0,
        **read_colours(settings)._asdict(),
    )


def _as_omni(form: MediaFormat, config: Config, settings: Settings) -> MediaFormat:
    require(settings, **decoding.EXTRACTOR, dither=0.0)
    audio = config.audio_start_token_id, config.audio_token_id, config.audio_end_token_id
    return replace(
        form,
        family="omni",
        tokens=form.tokens | {"audio": audio},
        positions_per_second=config.position_id_per_seconds,
        seconds_per_chunk=config.seconds_per_chunk,
        mel_bins=config.audio_config.num_mel_bins,
    )


def _with_video(form: MediaFormat, settings: Settings, max_pixels: int | None) -> MediaFormat:
    """Transformers' video processor has settings of its own, and takes the image's only where it has none."""
    is_omni = form.family == "omni"
    require(settings, patch_size=form.patch, merge_size=form.merge, temporal_patch_size=form.frames_per_slice)
    # Omni's processor overrides the range in the settings.
    least, most = _VIDEO_RANGE if is_omni else _pixel_range(settings, _VIDEO_RANGE)
    colours = read_colours(settings)
    if colours != (form.mean, form.std, form.resample):
        form = replace(form, frame_mean=colours.mean, frame_std=colours.std, frame_resample=colours.resample)
    return replace(
        form,
        min_frame_pixels=0 if least == form.min_pixels else least,
        max_frame_pixels=max_pixels or min(most, _FRAME_PIXELS),
        nominal_timing=is_omni,
    )


def read_format(folder: Path, options: MediaOptions, first_rules: bool) -> MediaFormat:
    is_omni = "omni" in read_settings(folder)["model_type"]
    if not is_omni:
        options.refuse("max_audio_seconds", "audio_in_video", because="on a model that takes no audio")
    with reading_config(folder) as config:
        form = _for_images(config, processor_settings(folder), options.max_pixels)
        if is_omni:
            form = _as_omni(form, config, processor_settings(folder, "feature_extractor"))
        if first_rules:  # the first release sized a video's frames as it did images
            return form
        return _with_video(form, processor_settings(folder, "video_processor"), options.max_pixels)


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
    """A sample's media as Transformers' own processors make them, for `verify`."""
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
