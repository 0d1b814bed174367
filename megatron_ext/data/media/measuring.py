"""Checks a media file, and decides at what size a model will see it."""

from dataclasses import replace

import numpy as np

from megatron_ext.data.media import decoding
from megatron_ext.data.media.modalities import SAMPLE_RATE, Kind, Media, MediaFormat
from megatron_ext.data.report import InvalidRow, Note
from megatron_ext.options.data import MediaOptions

_WIDEST = 200  # the ratio of sides beyond which Transformers refuses an image


def _patches(item: Media, size: tuple[int, int]) -> tuple[int, int]:
    if max(size) > _WIDEST * min(size):
        raise decoding.Undecodable(f"at {size[0]} x {size[1]}, one side is over {_WIDEST} times the other")
    return item.format.patches(*size, item.kind)


def _with_sound(item: Media, options: MediaOptions, note: Note) -> Media:
    limit = round(options.max_audio_seconds * SAMPLE_RATE)
    samples = decoding.waveform(item.path, limit + 1)
    if not np.isfinite(samples).all():
        raise decoding.Undecodable("some of its samples are not finite")
    if len(samples) > limit:
        note("audio is longer than --max-audio-seconds, and only its start is heard")
    elif decoding.is_cut_short(item.path, len(samples)):
        note("a sound is shorter than its file's header says, so the file may be cut off")
    heard = replace(item, audio_samples=min(len(samples), limit))
    if heard.features("audio"):
        return heard
    if item.kind == "audio":
        raise decoding.Undecodable("it has no sound, or less than the 0.02 seconds that one token needs")
    note("a video has no sound, so --audio-in-video leaves it silent")
    return item


def _video(item: Media, options: MediaOptions, note: Note) -> Media:
    frames, seconds, size = decoding.measure_video(item.path)
    per_slice = item.format.frames_per_slice
    wanted = min(max(round(seconds * options.video_fps, 6), 2 * per_slice), frames)
    if thinned := wanted >= options.max_frames + per_slice:
        note("a video is sampled below --video-fps, to fit --max-frames")
    slices = max(1, int(min(wanted, options.max_frames) // per_slice))
    grid = slices, *_patches(item, size)
    # A thinned video keeps real time, or its pictures would run ahead of its sound.
    spacing = (
        per_slice / options.video_fps if item.format.nominal_timing and not thinned else seconds / slices
    )
    item = replace(item, grid=grid, source_frames=frames, seconds_per_slice=float(np.float32(spacing)))
    return _with_sound(item, options, note) if options.audio_in_video else item


def measure(kind: Kind, path: str, form: MediaFormat, options: MediaOptions, note: Note) -> Media:
    decoding.require_decoder(kind)
    try:
        item = Media(form, kind, path, decoding.content_digest(path))
        if kind == "image":
            size = decoding.open_image(path, note).size
            return replace(item, grid=(1, *_patches(item, size)))
        return _video(item, options, note) if kind == "video" else _with_sound(item, options, note)
    except (decoding.Undecodable, OSError) as error:
        raise InvalidRow(f"{kind} file {path} cannot be used: {error}") from None
