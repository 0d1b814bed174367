"""Images, videos and sounds as a model sees them: their sizes, placeholder tokens and rotary positions.

Everything here follows from recorded sizes, so no rank needs to open a file to know a shape.
"""

from dataclasses import asdict, dataclass, fields
from itertools import zip_longest
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Kind = Literal["image", "video", "audio"]
Tower = Literal["vision", "audio"]
Ints = NDArray[np.int64]

SAMPLE_RATE = 16_000
SAMPLES_PER_FRAME = 160  # of audio, and of its mel spectrogram
QWEN_VISION_MARKERS = 151_652, 151_653  # for an Omni config that names none
LATER_FIELDS = ("min_frame_pixels", "frame_mean", "frame_std", "frame_resample", "nominal_timing")


@dataclass(frozen=True)
class MediaFormat:
    """How one model takes media. Shards record it, so its field names are part of their format."""

    family: Literal["qwen2_vl", "qwen2_5_vl", "omni", "llava"]
    tokens: dict[str, tuple[int, ...]]  # by kind: the placeholder, alone or between two markers
    patch: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: int  # Pillow's number for the filter
    # Qwen: any size that is a multiple of merge x merge patches
    merge: int = 1
    frames_per_slice: int = 1
    min_pixels: int = 0
    max_pixels: int = 0
    max_frame_pixels: int = 0
    positions_per_second: float = 0.0  # 0: a video's time position advances by one for each slice
    # LLaVA: one size
    pad_to_square: bool = False
    resize: tuple[int, ...] = ()  # the shorter side, or height and width
    crop: tuple[int, ...] = ()
    class_tokens: int = 0  # the tower adds one row to each image...
    keeps_class_token: bool = False  # ...which the decoder may see
    # Omni
    mel_bins: int = 0
    seconds_per_chunk: float = 0.0  # a video and its sound take turns this often
    # Video, where it differs from images. Shards before version 3 have none of these.
    min_frame_pixels: int = 0
    frame_mean: tuple[float, ...] = ()
    frame_std: tuple[float, ...] = ()
    frame_resample: int | None = None
    nominal_timing: bool = False  # slices are as far apart as the frame rate asked for, not as in the file

    def recorded(self) -> dict[str, Any]:
        """For fingerprints, which must stay as they were for a format that uses none of the later fields."""
        unused = {field.name for field in fields(self) if getattr(self, field.name) == field.default}
        return {name: value for name, value in asdict(self).items() if name not in unused & set(LATER_FIELDS)}

    def placeholder(self, kind: str) -> int:
        return self.tokens[kind][len(self.tokens[kind]) // 2]


@dataclass(frozen=True)
class Media:
    """One file in a sample. A video with its sound has both a grid and audio samples."""

    format: MediaFormat
    kind: Kind
    path: str
    digest: str  # of the file's content
    start: int = 0  # its first token, which is its opening marker if it has one
    grid: tuple[int, int, int] = (0, 0, 0)  # time slices, and patches down and across
    source_frames: int = 0  # in a video's file
    seconds_per_slice: float = 0.0
    audio_samples: int = 0

    @property
    def colours(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and standard deviation of each channel."""
        form = self.format
        is_video = self.kind == "video"
        return (form.frame_mean, form.frame_std) if is_video and form.frame_mean else (form.mean, form.std)

    @property
    def resample(self) -> int:
        own = self.format.frame_resample if self.kind == "video" else None
        return self.format.resample if own is None else own

    @property
    def mel_frames(self) -> int:
        return -(-self.audio_samples // SAMPLES_PER_FRAME)

    def rows(self, tower: Tower) -> int:
        """That pass through each of the tower's blocks."""
        if tower == "audio":
            return -(-self.mel_frames // 2)
        slices, height, width = self.grid
        return slices * (height * width + self.format.class_tokens)

    def features(self, tower: Tower) -> int:
        """That the tower gives the decoder, each in place of one placeholder."""
        if tower == "audio":
            return self.rows(tower) // 2
        slices, height, width = self.grid
        return slices * (height * width // self.format.merge**2 + self.format.keeps_class_token)

    def placeholder(self, tower: Tower) -> int:
        return self.format.placeholder("audio" if tower == "audio" else self.kind)

    @property
    def length(self) -> int:
        """In tokens, with its markers."""
        vision = self.features("vision")
        audio = self.features("audio")
        return vision + audio + len(self.format.tokens[self.kind]) - 1 + 2 * bool(vision and audio)

    def _times(self) -> Ints:
        """Each slice's time position, rounded exactly as Transformers' fp32 arithmetic does."""
        slices = np.arange(self.grid[0], dtype=np.float32)
        seconds = np.float32(self.seconds_per_slice)
        rate = np.float32(self.format.positions_per_second)
        if rate:
            slices = slices * seconds * rate if self.format.family == "omni" else slices * (seconds * rate)
        return slices.astype(np.int64)

    def _columns(self, tower: Tower) -> Ints:
        """[4, features]: the placeholder, then time, height and width from the item's own origin."""
        count = self.features(tower)
        merge = self.format.merge
        if tower == "audio" or self.format.family == "llava":
            positions = np.tile(np.arange(count), (3, 1))
        else:
            axes = self._times(), np.arange(self.grid[1] // merge), np.arange(self.grid[2] // merge)
            positions = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(3, -1)
        return np.vstack([np.full(count, self.placeholder(tower)), positions])

    def _chunks(self, tower: Tower) -> list[Ints]:
        """As in Transformers, a chunk is never empty, even where slices are further apart than its length."""
        columns = self._columns(tower)
        edges = [0]
        span = int(self.format.positions_per_second * self.format.seconds_per_chunk)
        while (edge := max(edges[-1] + 1, int(columns[1].searchsorted(span * len(edges))))) < len(columns[1]):
            edges.append(edge)
        return np.split(columns, edges[1:], 1)

    def lay_out(self) -> tuple[Ints, Ints]:
        """Its [length] tokens, and their [3, length] positions counted from the first token's."""
        markers = [self.format.tokens[self.kind]]
        if self.kind == "video" and self.audio_samples:
            turns = zip_longest(self._chunks("vision"), self._chunks("audio"))
            pieces = [chunk for turn in turns for chunk in turn if chunk is not None]
            markers.append(self.format.tokens["audio"])
        else:
            pieces = [self._columns("audio" if self.kind == "audio" else "vision")]
        columns = np.hstack(pieces)
        if len(markers[0]) > 1:  # opening markers share a position, and so do closing ones
            columns[1:] += 1
            end = int(pieces[-1][1:].max()) + 2
            opening = np.array([[marker[0], 0, 0, 0] for marker in markers]).T
            closing = np.array([[marker[-1], end, end, end] for marker in reversed(markers)]).T
            columns = np.hstack([opening, columns, closing])
        return columns[0], columns[1:]


def grid_positions(length: int, media: tuple[Media, ...]) -> Ints:
    """[3, length]: text advances time, height and width alike, and goes on from each item's last token."""
    positions = np.tile(np.arange(length), (3, 1))
    for item in media:
        own = item.lay_out()[1]
        end = item.start + item.length
        positions[:, item.start : end] = positions[0, item.start] + own
        positions[:, end:] += own[0, -1] + 1 - item.length
    return positions
