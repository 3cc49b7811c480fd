"""An opened video, read with PyAV. Times are in the stream's own ticks, unless named `_s`."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import cast

import av
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideData
from av.stream import Disposition
from av.video import VideoStream
from PIL import Image
from PIL.Image import Transpose

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import file_version
from vlm_demo.media.file import Frame, MediaFile, check_pixels, damaged, decoding
from vlm_demo.media.geometry import EXIF_TURNS, Size, fit_within, turned, with_square_pixels
from vlm_demo.media.pixels import HDR_CURVES, tone_map

_LENGTH_TOLERANCE_S = 0.5
# EXIF's orientations 1 to 4, and 5 to 8 with the axes swapped, by whether x and y are reversed.
_REVERSALS = [(False, False), (True, False), (True, True), (False, True)]


class VideoFile(MediaFile):
    kind = "video"

    def __init__(self, path: Path, name: str, demuxer: str, limits: Limits) -> None:
        self.name = name
        self._path = path
        self._demuxer = demuxer
        self._limits = limits
        with self._open() as stream:
            declared_s = _declared_seconds(stream)
            self._check_duration(declared_s)
            check_pixels(name, (stream.width, stream.height), limits)
            self._tick_s = float(stream.time_base or 0)
            self._times, self._keyframes, self._end = self._read_timeline(stream)
        self.duration_s = self._seconds(self._end)
        self._check_duration(self.duration_s)
        if self.duration_s < declared_s - _LENGTH_TOLERANCE_S:
            self.notes = (
                f"{name} ends early; only {self.duration_s:.1f} of its {declared_s:.1f} seconds "
                "could be read.",
            )
        with self._open() as stream:  # only a decoded frame tells which way is up
            first = next(self._decode_at(stream, self._times[:1]))
            self._turn = _display_turn(first)
            pixel_aspect = float(stream.sample_aspect_ratio or 1)
            stored = with_square_pixels((first.width, first.height), pixel_aspect)
        self._size = turned(stored, self._turn)
        check_pixels(name, self._size, limits)

    def size(self, page: int) -> tuple[float, float]:
        self._check_page(page)
        return self._size

    def picture(self, page: int, max_pixels: int | None = None) -> Image.Image:
        self._check_page(page)
        return self._frames_at(self._times[:1], max_pixels)[0].image

    def frames(self, count: int, max_pixels: int | None = None) -> list[Frame]:
        """The frames on show in the middle of `count` equal stretches."""
        times = self._times
        if count < len(times):
            middles = (times[0] + (self._end - times[0]) * (n + 0.5) / count for n in range(count))
            times = [times[bisect_right(times, middle) - 1] for middle in middles]
        return self._frames_at(times, max_pixels) if times else []

    def _frames_at(self, times: Sequence[int], max_pixels: int | None) -> list[Frame]:
        size = fit_within(self._size, max_pixels)
        with self._open() as stream:
            return [
                Frame(self._seconds(frame.pts or 0), to_picture(frame, size, self._turn))
                for frame in self._decode_at(stream, times)
            ]

    def _decode_at(self, stream: VideoStream, times: Sequence[int]) -> Iterator[av.VideoFrame]:
        """The frame at each time or, where that is damaged, the next one that decodes."""
        decoded = _decode_onwards(stream)
        reached: int | None = None
        for time in times:
            if reached is not None and reached >= time:
                continue
            position = self._times[0] if reached is None else reached
            keyframes = self._keyframes[: bisect_right(self._keyframes, time)]
            if keyframes and keyframes[-1] > position:
                _container(stream).seek(keyframes[-1], stream=stream)
                decoded = _decode_onwards(stream)
            frame = next((f for f in decoded if f.pts is not None and f.pts >= time), None)
            # AVI stores no times, so its packets give only a guess at those of its frames.
            if frame is None or (frame.pts != time and self._demuxer != "avi"):
                note = f"{self.name} is damaged in places; some of its frames could not be read."
                self.notes = tuple(dict.fromkeys((*self.notes, note)))
            if frame is None:
                break
            check_pixels(self.name, (frame.width, frame.height), self._limits)
            reached = frame.pts
            yield frame
        if reached is None:
            raise damaged(self.name, "its frames cannot be decoded")

    def _read_timeline(self, stream: VideoStream) -> tuple[Sequence[int], Sequence[int], int]:
        """The times of the frames, of the keyframes and of the end, learnt without decoding.

        Headers will not do: a browser's recording has no length, and a cut-off file a wrong one.
        """
        frames: list[int] = []
        keyframes: list[int] = []
        last_shown = (0, 0)
        for packet in _packets(stream):
            if packet.pts is None or packet.is_corrupt:
                continue
            if packet.is_keyframe:
                keyframes.append(packet.pts)
            if not packet.is_discard:  # trimmed away by an edit, and kept only to decode the rest
                frames.append(packet.pts)
                last_shown = max(last_shown, (packet.pts, packet.duration or 0))
                self._check_duration((packet.pts - frames[0]) * self._tick_s)
        if not frames:
            raise damaged(self.name, "it holds no frames")
        times = array("q", sorted(set(frames)))
        usual_length = (times[-1] - times[0]) // max(len(times) - 1, 1)
        end = times[-1] + (last_shown[1] or usual_length or 1)
        return times, array("q", sorted(keyframes)), end

    def _seconds(self, time: int) -> float:
        return max(0, time - self._times[0]) * self._tick_s

    def _check_duration(self, duration_s: float) -> None:
        minutes = self._limits.video_minutes
        if duration_s > minutes * 60:
            raise InputError(
                f"{self.name} is over the limit of {minutes:,g} minutes a video; trim it."
            )

    @contextmanager
    def _open(self) -> Iterator[VideoStream]:
        name = self.name
        file_version(self._path, name)  # it may be gone, not damaged
        # Left to guess, FFmpeg would take some names for URLs and some contents for playlists.
        url, demuxer = f"file:{self._path}", self._demuxer
        with decoding(name), av.open(url, "r", format=demuxer, metadata_errors="ignore") as file:
            if not file.streams:
                raise damaged(name, "it holds no tracks")
            cover_art = Disposition.attached_pic
            streams = [each for each in file.streams.video if not each.disposition & cover_art]
            if not streams:
                raise InputError(f"{name} has no video track, and sound alone cannot be read.")
            decodable = [stream for stream in streams if stream.codec_context is not None]
            if not decodable:
                raise InputError(f"{name} uses an unsupported video codec; convert it to H.264.")
            yield decodable[0]


def to_picture(frame: av.VideoFrame, size: Size, turn: Transpose | None) -> Image.Image:
    """`size` is that of the upright result."""
    width, height = turned(size, turn)
    is_hdr = frame.color_trc in HDR_CURVES
    rgb = frame.to_ndarray(
        width=width,
        height=height,
        format="rgb48le" if is_hdr else "rgb24",
        interpolation="BICUBIC",
        # PyAV keeps a scaler for each thread. One with threads of its own cannot be freed in a
        # forked process, where it would hang every later ZeroGPU lease.
        threads=1,
    )
    picture = Image.fromarray(tone_map(rgb, frame.color_trc) if is_hdr else rgb)
    return picture if turn is None else picture.transpose(turn)


def _display_turn(frame: av.VideoFrame) -> Transpose | None:
    """What the display matrix asks for. `frame.rotation` would lose a front camera's mirroring."""
    matrix = frame.side_data.get(SideData.DISPLAYMATRIX)
    if matrix is None:
        return None
    x_to_x, x_to_y, _, y_to_x, y_to_y = struct.unpack_from("5i", bytes(matrix))
    if abs(x_to_y) > abs(x_to_x):
        return EXIF_TURNS[5 + _REVERSALS.index((y_to_x < 0, x_to_y < 0))]
    return EXIF_TURNS.get(1 + _REVERSALS.index((x_to_x < 0, y_to_y < 0)))


def _declared_seconds(stream: VideoStream) -> float:
    """The video track's length according to the header, or 0. The sound may run on longer."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    start_s = float((stream.start_time or 0) * (stream.time_base or 0))
    with suppress(KeyError, ValueError):  # WebM gives the time at which a track ends, as a tag
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        return hours * 3600 + minutes * 60 + seconds - start_s
    container = _container(stream)
    if container.duration and len(container.streams) == 1:
        return container.duration / av.time_base - start_s
    return 0


def _decode_onwards(stream: VideoStream) -> Iterator[av.VideoFrame]:
    for packet in chain(_packets(stream), [None]):  # None drains the decoder
        with suppress(av.FFmpegError):  # decoding picks up again after a damaged packet
            yield from stream.decode(packet)


def _packets(stream: VideoStream) -> Iterator[av.Packet]:
    """As far as the file can be read."""
    with suppress(av.FFmpegError):
        yield from (packet for packet in _container(stream).demux(stream) if packet.size)


def _container(stream: VideoStream) -> InputContainer:
    return cast(InputContainer, stream.container)
