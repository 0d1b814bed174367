"""Opens media files, with Pillow and PyAV: once to check and size them, and again for a tower's stem.

Only self-contained formats are opened: no playlist, no reference to another file or URL, no PostScript.
"""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.media.modalities import (
    SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    Image,
    Kind,
    Media,
    MediaFormat,
    Tower,
)
from megatron_ext.data.report import InvalidRow, Note
from megatron_ext.options.data import MediaOptions
from megatron_ext.util.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_CONTAINERS = "wav,w64,aiff,flac,mp3,ogg,aac,mov,mp4,matroska,webm,avi,flv,mpeg,mpegts,gif"
_FFT_SAMPLES = 400
# The settings of Whisper's feature extractor that `_spectrogram` implements.
EXTRACTOR = {"sampling_rate": SAMPLE_RATE, "hop_length": SAMPLES_PER_FRAME, "n_fft": _FFT_SAMPLES}
MOST_PIXELS = 120_000_000  # of an image or a frame, before scaling
_TIFF_BITS = 258  # tags
_TIFF_SAMPLE_FORMAT = 339
_WIDEST = 200  # the ratio of sides beyond which Transformers refuses an image


class Undecodable(Exception):
    """The message says why, without the file's name."""


def _require_decoder(kind: str) -> None:
    for module in {"image": ["PIL"], "audio": ["av"], "video": ["PIL", "av"]}[kind]:
        if not find_spec(module):
            raise InputError(
                f"reading {kind} files needs {module}; run `pip install pillow av` (the media extra)"
            )


def content_digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise Undecodable(f"at {width} x {height}, it has over {MOST_PIXELS:,} pixels; scale it down")


def _grey_depth(stored: Image) -> int:
    """The bits that a deep grey image declares. Pillow would clip its values at 255."""
    tags = getattr(stored, "tag_v2", {})
    bits = tags.get(_TIFF_BITS, (16,))[0]
    unsigned = tags.get(_TIFF_SAMPLE_FORMAT, (1,))[0] == 1
    if stored.mode == "F" or bits > 16 or not unsigned:
        raise Undecodable(
            "its pixels are 32-bit, signed or floating-point numbers, so which of them means white is unknown; "
            "save it with 8 or 16 bits"
        )
    return bits


def open_image(path: str, note: Note = lambda _: None) -> Image:
    """Upright and in RGB, with anything transparent laid over white."""
    from PIL import Image, ImageOps

    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # the limit is ours
    try:
        Image.init()
        with Image.open(path, formats=[name for name in _IMAGE_FORMATS if name in Image.OPEN]) as stored:
            _check_size(*stored.size)
            depth = _grey_depth(stored) if stored.mode.startswith(("I", "F")) else None
            image = ImageOps.exif_transpose(stored)
        if depth:
            levels = (np.asarray(image) >> (depth - 8)).astype(np.uint8)
            if levels.max() < 16:
                note(
                    "a deep image uses under a sixteenth of its range, so it is seen as nearly black; stretch it"
                )
            image = Image.fromarray(levels)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except Image.DecompressionBombError:
        raise Undecodable(f"it has over {MOST_PIXELS:,} pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        raise Undecodable(f"it is not one of {', '.join(_IMAGE_FORMATS)}") from None
    except Exception as error:  # Pillow's plug-ins raise many types on damaged files
        raise Undecodable(str(error)) from None


@contextmanager
def _container(path: str) -> Iterator["InputContainer"]:
    import av

    limits = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    # Older releases fail on a tag that is not UTF-8 unless told not to; newer ones lack the setting.
    tags: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with open(path, "rb") as file, av.open(file, "r", options=limits, **tags) as container:
            yield container
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Undecodable(f"{cause}; use WAV, FLAC, MP3, OGG, MP4, WebM or AVI") from None


def waveform(path: str, limit: int) -> NDArray[np.float32]:
    """The first `limit` samples at 16 kHz, the channels averaged. Empty if the file has no sound."""
    import av

    pieces = [np.zeros(0, dtype=np.float32)]
    count = 0
    with _container(path) as container:
        if container.streams.audio:
            resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
            for frame in chain(container.decode(audio=0), [None]):  # None flushes the resampler
                for block in resampler.resample(frame):
                    pieces.append(block.to_ndarray().reshape(block.samples, -1).mean(1))
                    count += block.samples
                if count >= limit:
                    break
    return np.concatenate(pieces)[:limit]


def _is_cut_short(path: str, samples: int) -> bool:
    """Whether a file that gave `samples` in all declares clearly more."""
    with open(path, "rb") as file:
        header = file.read(12)
        size = file.seek(0, os.SEEK_END)
    if header.startswith(b"RIFF") and header.endswith(b"WAVE"):  # FFmpeg would go by the file's size
        declared = int.from_bytes(header[4:8], "little")
        return size < declared < 0x7FFF_0000  # a larger one stands for "unknown"
    with _container(path) as container:
        stream = next(iter(container.streams.audio), None)
        seconds = float((stream.duration or 0) * (stream.time_base or 0)) if stream else 0.0
    return samples / SAMPLE_RATE < 0.9 * seconds - 0.2


def _frames(container: "InputContainer") -> Iterator["VideoFrame"]:
    if not container.streams.video:
        raise Undecodable("it has no video stream")
    _check_size(container.streams.video[0].width, container.streams.video[0].height)
    return container.decode(video=0)


def _upright(frame: "VideoFrame") -> Image:
    return frame.to_image().rotate(frame.rotation, expand=True)


def _scan_video(path: str) -> tuple[int, float, tuple[int, int]]:
    """Decodes all of it, so that damage shows now. Returns its frames, seconds, and width and height."""
    with _container(path) as container:
        times = list[float]()
        size = (0, 0)
        for frame in _frames(container):
            size = size if times else _upright(frame).size
            times.append(frame.time)
        if not times:
            raise Undecodable("it has no frames")
        period = 1 / float(container.streams.video[0].guessed_rate or 25)
    if len(times) > 1 and None not in times and max(times) > min(times):
        period = (max(times) - min(times)) / (len(times) - 1)
    return len(times), len(times) * period, size


def video_frames(item: Media) -> Iterator[Image]:
    """Evenly spaced from the first, as Transformers samples them. A very short video repeats frames."""
    count = item.grid[0] * item.format.frames_per_slice
    uses = np.bincount(np.arange(count) * item.source_frames // count)
    with _container(item.path) as container:
        for repeats, frame in zip(uses, _frames(container), strict=False):
            if repeats:
                yield from [_upright(frame)] * repeats


def _pixels(item: Media) -> NDArray[np.uint8]:
    images = video_frames(item) if item.kind == "video" else [open_image(item.path)]
    frames = [item.format.resized(image, item) for image in images]
    if item.kind == "video" and len(frames) != item.grid[0] * item.format.frames_per_slice:
        raise Undecodable("it has fewer frames than before")
    return np.stack(frames)


@cache
def _mel_filters(bins: int) -> NDArray[np.float64]:
    """[frequencies, bins]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(_FFT_SAMPLES, 1 / SAMPLE_RATE)
    triangles = [np.interp(hertz, edges[index : index + 3], [0, 1, 0]) for index in range(bins)]
    return np.stack(triangles, 1) * 2 / (edges[2:] - edges[:-2])


def _spectrogram(item: Media) -> NDArray[np.float32]:
    """Whisper's. Transformers' extractor would pad each clip to minutes, and take seconds to import in a rank."""
    samples = waveform(item.path, item.audio_samples)
    silence = item.audio_samples + _FFT_SAMPLES - len(samples)
    padded = np.pad(np.pad(samples, (0, silence)), (_FFT_SAMPLES // 2, _FFT_SAMPLES // 2), "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FFT_SAMPLES)[::SAMPLES_PER_FRAME]
    power = np.abs(np.fft.rfft(frames * np.hanning(_FFT_SAMPLES + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(power @ _mel_filters(item.format.mel_bins), 1e-10))
    return (np.maximum(levels, levels.max() - 8)[: item.mel_frames] / 4 + 1).astype(np.float32)


def tower_input(item: Media, tower: Tower) -> NDArray[np.number]:
    """Resized frames as [T, H, W, 3] bytes, or a log-mel spectrogram as [frames, bins]."""
    try:
        decoded = _pixels(item) if tower == "vision" else _spectrogram(item)
        if content_digest(item.path) != item.digest:  # afterwards, so that a change meanwhile shows too
            raise Undecodable("it has changed since this run checked it")
    except (Undecodable, OSError) as error:
        raise InputError(f"{item.path} can no longer be used ({error}); restore it") from None
    return decoded


def _patch_grid(item: Media, size: tuple[int, int]) -> tuple[int, int]:
    if max(size) > _WIDEST * min(size):
        raise Undecodable(f"at {size[0]} x {size[1]}, one side is over {_WIDEST} times the other")
    return item.format.patches(*size, item.kind)


def _with_sound(item: Media, options: MediaOptions, note: Note) -> Media:
    limit = round(options.max_audio_seconds * SAMPLE_RATE)
    samples = waveform(item.path, limit + 1)
    if not np.isfinite(samples).all():
        raise Undecodable("some of its samples are not finite")
    if len(samples) > limit:
        note("audio is longer than --max-audio-seconds, and only its start is heard")
    elif _is_cut_short(item.path, len(samples)):
        note("a sound is shorter than its file's header says, so the file may be cut off")
    heard = replace(item, audio_samples=min(len(samples), limit))
    if heard.features("audio"):
        return heard
    if item.kind == "audio":
        raise Undecodable("it has no sound, or less than the 0.02 seconds that one token needs")
    note("a video has no sound, so --audio-in-video leaves it silent")
    return item


def _measured_video(item: Media, options: MediaOptions, note: Note) -> Media:
    frames, seconds, size = _scan_video(item.path)
    per_slice = item.format.frames_per_slice
    wanted = min(max(round(seconds * options.video_fps, 6), 2 * per_slice), frames)
    if thinned := wanted >= options.max_frames + per_slice:
        note("a video is sampled below --video-fps, to fit --max-frames")
    slices = max(1, int(min(wanted, options.max_frames) // per_slice))
    grid = slices, *_patch_grid(item, size)
    # A thinned video keeps real time, or its pictures would run ahead of its sound.
    is_nominal = item.format.nominal_timing and not thinned
    spacing = per_slice / options.video_fps if is_nominal else seconds / slices
    item = replace(item, grid=grid, source_frames=frames, seconds_per_slice=float(np.float32(spacing)))
    return _with_sound(item, options, note) if options.audio_in_video else item


def measure(kind: Kind, path: str, form: MediaFormat, options: MediaOptions, note: Note) -> Media:
    """Checks a file, and decides at what size the model will see it."""
    _require_decoder(kind)
    try:
        item = Media(form, kind, path, content_digest(path))
        if kind == "image":
            size = open_image(path, note).size
            return replace(item, grid=(1, *_patch_grid(item, size)))
        return _measured_video(item, options, note) if kind == "video" else _with_sound(item, options, note)
    except (Undecodable, OSError) as error:
        raise InvalidRow(f"{kind} file {path} cannot be used: {error}") from None
