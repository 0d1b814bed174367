"""Opens media files, with Pillow and PyAV: once to check and size them, and again for a tower's stem.

Only self-contained formats are opened: no playlist, no reference to another file or URL, no PostScript.
"""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.media.modalities import (
    SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    Image,
    Media,
    Tower,
)
from megatron_ext.data.report import Note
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


class Undecodable(Exception):
    """The message says why, without the file's name."""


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


def is_cut_short(path: str, samples: int) -> bool:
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


class Scan(NamedTuple):
    frames: int
    seconds: float
    frame_rate: float  # as the file declares it, which is what Transformers' timestamps go by
    size: tuple[int, int]  # width and height


def scan_video(path: str) -> Scan:
    """Decodes all of it, so that damage shows now."""
    with _container(path) as container:
        times = list[float]()
        size = (0, 0)
        for frame in _frames(container):
            size = size if times else _upright(frame).size
            times.append(frame.time)
        if not times:
            raise Undecodable("it has no frames")
        period = 1 / float(container.streams.video[0].guessed_rate or 25)
        declared = container.streams.video[0].average_rate
    if len(times) > 1 and None not in times and max(times) > min(times):
        period = (max(times) - min(times)) / (len(times) - 1)
    return Scan(len(times), len(times) * period, float(declared or 1 / period), size)


def video_frames(item: Media) -> Iterator[Image]:
    uses = np.bincount(item.frame_numbers)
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
    silence = item.audio_samples + _FFT_SAMPLES * item.format.pads_sound - len(samples)
    padded = np.pad(np.pad(samples, (0, silence)), (_FFT_SAMPLES // 2, _FFT_SAMPLES // 2), "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FFT_SAMPLES)[::SAMPLES_PER_FRAME]
    frames = frames if item.format.pads_sound else frames[: item.mel_frames]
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
