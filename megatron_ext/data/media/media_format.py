"""Reads how a model takes media from its config and its processor's settings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.data.media.modalities import (
    QWEN_VISION_MARKERS,
    SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    MediaFormat,
)
from megatron_ext.options.data import EncodingOptions, MediaOptions
from megatron_ext.util.configs import read_settings, trainable_config
from megatron_ext.util.errors import InputError

_FAMILIES = {
    "qwen2_vl": "qwen2_vl",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen2_5_omni": "omni",
    "qwen2_5_omni_thinker": "omni",
    "llava": "llava",
}
_IMAGE_PIXELS = 1280 * 28 * 28
_FRAME_PIXELS = 256 * 28 * 28
_VIDEO_RANGE = 128 * 28 * 28, 768 * 28 * 28  # Transformers' default for a frame
_CLIP_STATISTICS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LLAVA_PROCESSORS = ("CLIPImageProcessor", "LlavaImageProcessor", "BitImageProcessor")
_BICUBIC = 3


def processor_settings(folder: Path, part: str = "image_processor") -> dict[str, Any]:
    """From whichever file this model's release of Transformers wrote."""
    settings = read_settings(folder, "processor_config.json").get(part)
    if part == "video_processor":
        settings = settings or read_settings(folder, "video_preprocessor_config.json")
    settings = settings or read_settings(folder, "preprocessor_config.json")
    return {key: value for key, value in settings.items() if value is not None}


def _require(settings: dict[str, Any], **fixed: Any) -> None:
    for name, implemented in fixed.items():
        if settings.get(name, implemented) != implemented:
            raise InputError(
                f"the processor's {name}={settings[name]!r} is not implemented; only {implemented!r} is"
            )


def _colours(settings: dict[str, Any], default: tuple[tuple[float, ...], ...]) -> dict[str, Any]:
    _require(settings, do_resize=True, do_rescale=True, do_normalize=True, rescale_factor=1 / 255)
    mean = settings.get("image_mean", default[0])
    std = settings.get("image_std", default[1])
    return {"mean": tuple(mean), "std": tuple(std), "resample": int(settings.get("resample", _BICUBIC))}


def _pixel_range(settings: dict[str, Any], default: tuple[int, int]) -> tuple[int, int]:
    size = settings.get("size", {})
    least = settings.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels")
    most = settings.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels")
    return least or default[0], most or default[1]


def _with_video(form: MediaFormat, folder: Path, max_pixels: int | None) -> MediaFormat:
    """Transformers' video processor has settings of its own, and takes the image's only where it has none."""
    settings = processor_settings(folder, "video_processor")
    is_omni = form.family == "omni"
    _require(
        settings, patch_size=form.patch, merge_size=form.merge, temporal_patch_size=form.frames_per_slice
    )
    # Omni's processor overrides the range in the settings.
    least, most = _VIDEO_RANGE if is_omni else _pixel_range(settings, _VIDEO_RANGE)
    colours = _colours(settings, _CLIP_STATISTICS)
    if colours != {name: getattr(form, name) for name in colours}:
        form = replace(form, **{f"frame_{name}": value for name, value in colours.items()})
    return replace(
        form,
        min_frame_pixels=0 if least == form.min_pixels else least,
        max_frame_pixels=max_pixels or min(most, _FRAME_PIXELS),
        nominal_timing=is_omni,
    )


def _qwen(family: Any, config: Any, folder: Path, max_pixels: int | None) -> MediaFormat:
    vision = config.vision_config
    settings = processor_settings(folder)
    patch = vision.patch_size
    merge = vision.spatial_merge_size
    frames = vision.temporal_patch_size
    _require(settings, patch_size=patch, merge_size=merge, temporal_patch_size=frames)
    if max_pixels and max_pixels < (patch * merge) ** 2:
        raise InputError(
            f"--max-pixels {max_pixels} is less than one token's {(patch * merge) ** 2}; raise it"
        )
    least, most = _pixel_range(settings, (56 * 56, _IMAGE_PIXELS))
    opening = getattr(config, "vision_start_token_id", QWEN_VISION_MARKERS[0])
    closing = getattr(config, "vision_end_token_id", QWEN_VISION_MARKERS[1])
    tokens: dict[str, tuple[int, ...]] = {
        kind: (opening, getattr(config, f"{kind}_token_id"), closing) for kind in ("image", "video")
    }
    timing: dict[str, Any] = (
        {"positions_per_second": vision.tokens_per_second} if family == "qwen2_5_vl" else {}
    )
    if family == "omni":
        sound = {"sampling_rate": SAMPLE_RATE, "hop_length": SAMPLES_PER_FRAME, "n_fft": 400, "dither": 0.0}
        _require(processor_settings(folder, "feature_extractor"), **sound)
        tokens["audio"] = config.audio_start_token_id, config.audio_token_id, config.audio_end_token_id
        timing = {
            "positions_per_second": config.position_id_per_seconds,
            "seconds_per_chunk": config.seconds_per_chunk,
            "mel_bins": config.audio_config.num_mel_bins,
        }
    return MediaFormat(
        family=family,
        tokens=tokens,
        patch=patch,
        merge=merge,
        frames_per_slice=frames,
        min_pixels=least,
        max_pixels=max_pixels or min(most, _IMAGE_PIXELS),
        max_frame_pixels=max_pixels or min(most, _FRAME_PIXELS),
        **_colours(settings, _CLIP_STATISTICS),
        **timing,
    )


def _sides(size: Any) -> tuple[int, ...]:
    if isinstance(size, int):
        return (size,)
    given = {key: value for key, value in size.items() if value}
    if set(given) not in ({"shortest_edge"}, {"height", "width"}):
        raise InputError(
            f"the processor's size {given} is not implemented; give shortest_edge, or height and width"
        )
    return tuple(given[key] for key in sorted(given))


def _llava(config: Any, folder: Path) -> MediaFormat:
    vision = config.vision_config
    settings = processor_settings(folder)
    name = settings.get("image_processor_type", _LLAVA_PROCESSORS[0]).removesuffix("Fast").removesuffix("Pil")
    if name not in _LLAVA_PROCESSORS:
        raise InputError(
            f"the image processor {name} is not supported; use one of {', '.join(_LLAVA_PROCESSORS)}"
        )
    side = 224 if settings else vision.image_size  # the processors' own default, if there is one
    resize = _sides(settings.get("size", side))
    crop = _sides(settings.get("crop_size", side)) if settings.get("do_center_crop", True) else resize
    crop = (crop[0], crop[-1])
    is_clip = vision.model_type != "dinov2"
    pads = name == "LlavaImageProcessor" and bool(settings.get("do_pad"))
    if not settings.get("do_center_crop", True) and len(resize) == 1 and not pads:
        raise InputError("the image processor gives images of many shapes; set do_center_crop to true")
    if crop[0] > resize[0] or crop[1] > resize[-1] or (is_clip and crop != (vision.image_size,) * 2):
        raise InputError(
            f"the image processor resizes to {list(resize)} and crops to {list(crop)}, which does not fit a "
            f"tower for {vision.image_size} pixels; correct its size and crop_size"
        )
    return MediaFormat(
        family="llava",
        tokens={"image": (config.image_token_id,)},
        patch=vision.patch_size,
        pad_to_square=pads,
        resize=resize,
        crop=crop,
        class_tokens=1,
        keeps_class_token=config.vision_feature_select_strategy == "full",
        **_colours(settings, _CLIP_STATISTICS if is_clip or settings else _IMAGENET_STATISTICS),
    )


def read_format(folder: Path, options: EncodingOptions, *, first_rules: bool = False) -> MediaFormat | None:
    """None for a text-only model. Refuses the media options that this model would ignore."""
    stored = read_settings(folder)
    family = _FAMILIES.get(str(stored.get("model_type")))
    if family is None:
        options.refuse(*MediaOptions.model_fields, because="on a text-only model")
        return None
    if family == "llava":
        options.refuse(*MediaOptions.model_fields, because="on LLaVA, which takes images of one size")
    if family != "omni":
        options.refuse("max_audio_seconds", "audio_in_video", because="on a model that takes no audio")

    try:
        config = trainable_config(stored)
        if family == "llava":
            return _llava(config, folder)
        form = _qwen(family, config, folder, options.max_pixels)
        return form if first_rules else _with_video(form, folder, options.max_pixels)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    except Exception as error:  # Transformers' validators raise several types
        cause = " ".join(str(error).split())
        raise InputError(
            f"{folder} has no valid config and processor settings ({cause}); restore them"
        ) from None
