"""Measure a record's media items for tokenizing. A video whose audio is used takes the sound that follows it."""

import os
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from megatron_ext.data.media.containers import duration
from megatron_ext.data.media.measuring import (
    MediaRequest,
    OverlongSound,
    is_heard,
    measure,
    require_decoder,
    using_file,
)
from megatron_ext.data.media.modalities import Media, MediaFormat
from megatron_ext.data.media.settings import ItemSettings
from megatron_ext.data.records.parts import Part, Record, files_of
from megatron_ext.data.report import InvalidRow, Note, OverlongSoundRow
from megatron_ext.data.tokenize.model import placeholder_texts
from megatron_ext.data.tokenize.tokenizer import Tokenizer
from megatron_ext.options.data import EncodingOptions
from megatron_ext.options.media import DEFAULT_MAX_AUDIO_SECONDS

_ITEMS_REMEMBERED = 4096  # rows often share a file
_SAME_LENGTH = 0.15  # seconds by which a track that was saved apart may differ from its video
_OVERLONG_SOUND = (
    f"a sound is longer than {DEFAULT_MAX_AUDIO_SECONDS:g} seconds; raise --max-audio-seconds to keep it, which "
    "also cuts any that is longer still"
)


def absolute_path(path: Path) -> str:
    parent = path.parent.resolve() if ".." in path.parts else path.parent  # it may step out of a link
    return os.path.abspath(parent / path.name)


def _request(part: Part, folder: Path) -> MediaRequest:
    paths = tuple(map(absolute_path, files_of(part, folder)))
    return MediaRequest(
        part["type"], paths if isinstance(part["path"], list) else paths[0], ItemSettings.of(part)
    )


def _are_equally_long(video: MediaRequest, sound: MediaRequest) -> bool:
    if not isinstance(video.source, str):
        return False
    require_decoder("audio")
    lengths = []
    for request in (video, sound):
        with using_file(request.kind, str(request.source)):
            lengths.append(duration(str(request.source)))
    return all(lengths) and abs(lengths[0] - lengths[1]) <= _SAME_LENGTH


class RowMedia:
    """A media measurer knows which kinds of media one model takes, and remembers the items that it measured."""

    def __init__(self, tokenizer: Tokenizer, form: MediaFormat, options: EncodingOptions) -> None:
        self._form = form
        self._options = options
        self.placeholders = placeholder_texts(tokenizer, form)
        self.extra_ids = [token for kind in self.placeholders for token in form.tokens[kind]]
        self._measured = lru_cache(_ITEMS_REMEMBERED)(self._measure)

    def _check_kind(self, kind: str) -> None:
        if kind not in self._form.tokens:
            kinds = " or ".join(self._form.tokens)
            raise InvalidRow(f"the row has {kind} input, and this model reads only text and {kinds}")
        if kind not in self.placeholders:
            raise InvalidRow(
                f"the model's {kind} tokens {list(self._form.tokens[kind])} are not in its tokenizer; add them"
            )

    def _measure(self, request: MediaRequest) -> tuple[Media, list[str]]:
        notes: list[str] = []
        try:
            return measure(request, self._form, self._options, notes.append), notes
        except OverlongSound:
            if self._options.overlong == "error":
                raise InvalidRow(_OVERLONG_SOUND) from None
            raise OverlongSoundRow(_OVERLONG_SOUND) from None

    def _sounds_of_videos(self, parts: list[Part], requests: dict[int, MediaRequest]) -> dict[int, int]:
        """Pair videos with separate soundtracks, and return `{video's index: sound's index}` among a turn's parts.

        A video's sound is the one right after it, or a later one of the same length. Several videos in a row
        take as many sounds, in order.
        """
        places = [place for place, part in enumerate(parts) if place in requests or part["text"].strip()]
        videos = set()
        sounds = set()
        for place, request in requests.items():
            if request.kind == "video" and is_heard(request.settings, self._options):
                videos.add(place)
            elif request.kind == "audio" and request.settings.use_audio_in_video is not False:
                sounds.add(place)
        paired: dict[int, int] = {}
        waiting: list[int] = []  # videos without a sound
        for index, place in enumerate(places):
            if place in videos:
                waiting.append(place)
            elif place in sounds and waiting:
                if places[index - 1] in videos:
                    before = list(takewhile(videos.__contains__, reversed(places[:index])))
                    after = list(takewhile(sounds.__contains__, places[index:]))
                    count = len(before) if len(before) == len(after) else 1
                    paired.update(zip(reversed(before[:count]), after, strict=False))
                    sounds -= set(after[:count])
                    del waiting[-count:]
                elif _are_equally_long(requests[waiting[0]], requests[place]):
                    paired[waiting.pop(0)] = place
        return paired

    def _requests(self, parts: list[Part], folder: Path) -> tuple[list[Part], list[MediaRequest]]:
        """Merge soundtracks into their videos, and return the turn's remaining parts and a request for each item."""
        requests = {
            place: _request(part, folder) for place, part in enumerate(parts) if part["type"] != "text"
        }
        for request in requests.values():
            self._check_kind(request.kind)
        paired = self._sounds_of_videos(parts, requests)
        for video, sound in paired.items():
            requests[video] = requests[video]._replace(sound=requests.pop(sound))
        if any(
            request.kind == "audio" and request.settings.use_audio_in_video for request in requests.values()
        ):
            raise InvalidRow(
                "a sound has `use_audio_in_video`, and follows no video that is heard; give the key to the video"
            )
        taken = set(paired.values())
        return [part for place, part in enumerate(parts) if place not in taken], list(requests.values())

    def measure(self, record: Record, folder: Path, note: Note) -> tuple[Record, list[Media]]:
        """Return the record as the model takes it, and an item for each of its media parts, in order."""
        key = "messages" if "messages" in record else "prompt"
        turns = list(record[key])
        requests: list[MediaRequest] = []
        for number, turn in enumerate(turns):
            if isinstance(turn["content"], list):
                parts, of_turn = self._requests(turn["content"], folder)
                turns[number] = turn | {"content": parts}
                requests += of_turn
        media = []
        for request in requests:
            item, notes = self._measured(request._replace(is_one_of_several=len(requests) > 1))
            media.append(item)
            for cause in notes:
                note(cause)
        return record | {key: turns}, media
