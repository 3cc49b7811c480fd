"""An opened video."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video import VideoStream
from PIL import Image

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import file_version
from vlm_demo.media.file import Frame, MediaFile
from vlm_demo.media.formats import Format
from vlm_demo.media.geometry import fit_within, turned, with_square_pixels
from vlm_demo.media.refusals import check_duration, check_pixels, damaged, decoding
from vlm_demo.media.video.pixels import display_turn, to_picture
from vlm_demo.media.video.timeline import packets, read_timeline

_DEMUXERS = {Format.MP4: "mov", Format.AVI: "avi", Format.WEBM: "matroska"}
_LENGTH_TOLERANCE_S = 0.5


class VideoFile(MediaFile):
    kind = "video"

    def __init__(self, path: Path, name: str, file_format: Format, limits: Limits) -> None:
        self.name = name
        self._path = path
        self._demuxer = _DEMUXERS[file_format]
        self._limits = limits
        with self._open() as (container, stream):
            declared_s = _declared_seconds(container, stream)
            check_duration(name, declared_s, limits)
            check_pixels(name, (stream.width, stream.height), limits)
            self._timeline = read_timeline(container, stream, name, limits)
        self.duration_s = self._timeline.duration_s
        check_duration(name, self.duration_s, limits)
        if self.duration_s < declared_s - _LENGTH_TOLERANCE_S:
            self.notes = (
                f"{name} ends early; only {self.duration_s:.1f} of its {declared_s:.1f} seconds "
                "could be read.",
            )
        with self._open() as (container, stream):  # only a decoded frame tells which way is up
            first = next(self._decode_at(container, stream, self._timeline.frames[:1]))
            self._turn = display_turn(first)
            pixel_aspect = float(stream.sample_aspect_ratio or 1)
            stored = with_square_pixels((first.width, first.height), pixel_aspect)
        self._size = turned(stored, self._turn)
        check_pixels(name, self._size, limits)

    def size(self, page: int) -> tuple[float, float]:
        self._check_page(page)
        return self._size

    def picture(self, page: int, max_pixels: int | None = None) -> Image.Image:
        self._check_page(page)
        return self._frames_at(self._timeline.frames[:1], max_pixels)[0].image

    def frames(self, count: int, max_pixels: int | None = None) -> list[Frame]:
        return self._frames_at(self._timeline.spread(count), max_pixels) if count > 0 else []

    def _frames_at(self, times: Sequence[int], max_pixels: int | None) -> list[Frame]:
        size = fit_within(self._size, max_pixels)
        with self._open() as (container, stream):
            return [
                Frame(self._timeline.seconds(frame.pts or 0), to_picture(frame, size, self._turn))
                for frame in self._decode_at(container, stream, times)
            ]

    def _decode_at(
        self, container: InputContainer, stream: VideoStream, times: Sequence[int]
    ) -> Iterator[av.VideoFrame]:
        """The frame at each time or, where that is damaged, the next one that decodes."""
        decoded = _decode_onwards(container, stream)
        reached: int | None = None
        for time in times:
            if reached is not None and reached >= time:
                continue
            keyframe = self._timeline.keyframe_before(time)
            if keyframe > (self._timeline.frames[0] if reached is None else reached):
                container.seek(keyframe, stream=stream)
                decoded = _decode_onwards(container, stream)
            frame = next((f for f in decoded if f.pts is not None and f.pts >= time), None)
            # AVI stores no times, so its packets give only a guess at those of its frames.
            if frame is None or (frame.pts != time and self._demuxer != "avi"):
                self._note_damage()
            if frame is None:
                break
            check_pixels(self.name, (frame.width, frame.height), self._limits)
            reached = frame.pts
            yield frame
        if reached is None:
            raise damaged(self.name, "its frames cannot be decoded")

    def _note_damage(self) -> None:
        note = f"{self.name} is damaged in places; some of its frames could not be read."
        self.notes = tuple(dict.fromkeys((*self.notes, note)))

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        file_version(self._path, self.name)  # it may be gone, not damaged
        # Left to guess, FFmpeg would take some names for URLs and some contents for playlists.
        url = f"file:{self._path}"
        with (
            decoding(self.name),
            av.open(url, "r", format=self._demuxer, metadata_errors="ignore") as container,
        ):
            yield container, self._video_stream(container)

    def _video_stream(self, container: InputContainer) -> VideoStream:
        if not container.streams:
            raise damaged(self.name, "it holds no tracks")
        cover_art = Disposition.attached_pic
        streams = [s for s in container.streams.video if not s.disposition & cover_art]
        if not streams:
            raise InputError(f"{self.name} has no video track, and sound alone cannot be read.")
        decodable = [stream for stream in streams if stream.codec_context is not None]
        if not decodable:
            raise InputError(f"{self.name} uses an unsupported video codec; convert it to H.264.")
        return decodable[0]


def _declared_seconds(container: InputContainer, stream: VideoStream) -> float:
    """The video track's length according to the header, or 0. The sound may run on longer."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    start_s = float((stream.start_time or 0) * (stream.time_base or 0))
    with suppress(KeyError, ValueError):  # WebM gives the time at which a track ends, as a tag
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        return hours * 3600 + minutes * 60 + seconds - start_s
    if container.duration and len(container.streams) == 1:
        return container.duration / av.time_base - start_s
    return 0


def _decode_onwards(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    for packet in chain(packets(container, stream), [None]):  # None drains the decoder
        with suppress(av.FFmpegError):  # decoding picks up again after a damaged packet
            yield from stream.decode(packet)
