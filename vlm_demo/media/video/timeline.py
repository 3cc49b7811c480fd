"""When each frame of a video is shown, learnt from its packets without decoding them."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import av
from av.container import InputContainer
from av.video import VideoStream

from vlm_demo.core.limits import Limits
from vlm_demo.media.refusals import check_duration, damaged


@dataclass(frozen=True)
class Timeline:
    """Times are in the stream's own ticks."""

    frames: Sequence[int]
    keyframes: Sequence[int]
    end: int
    tick_s: float

    @property
    def duration_s(self) -> float:
        return self.seconds(self.end)

    def seconds(self, time: int) -> float:
        return max(0, time - self.frames[0]) * self.tick_s

    def spread(self, count: int) -> list[int]:
        """The frames on show in the middle of `count` equal stretches, each only once."""
        if count >= len(self.frames):
            return list(self.frames)
        start, length = self.frames[0], self.end - self.frames[0]
        middles = (start + length * (index + 0.5) / count for index in range(count))
        return sorted({self.frames[bisect_right(self.frames, time) - 1] for time in middles})

    def keyframe_before(self, time: int) -> int:
        index = bisect_right(self.keyframes, time)
        return self.keyframes[index - 1] if index else self.frames[0]


def read_timeline(
    container: InputContainer, stream: VideoStream, name: str, limits: Limits
) -> Timeline:
    """Headers will not do: a browser's recording has no length, and a cut-off file a wrong one."""
    tick_s = float(stream.time_base or 0)
    frames: list[int] = []
    keyframes: list[int] = []
    last_shown = (0, 0)
    for packet in packets(container, stream):
        if packet.pts is None or packet.is_corrupt:
            continue
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        if not packet.is_discard:  # trimmed away by an edit, and kept only to decode the rest
            frames.append(packet.pts)
            last_shown = max(last_shown, (packet.pts, packet.duration or 0))
            check_duration(name, (packet.pts - frames[0]) * tick_s, limits)
    if not frames:
        raise damaged(name, "it holds no frames")
    times = array("q", sorted(set(frames)))
    usual_length = (times[-1] - times[0]) // max(len(times) - 1, 1)
    end = times[-1] + (last_shown[1] or usual_length or 1)
    return Timeline(times, array("q", sorted(keyframes)), end, tick_s)


def packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    """The stream's packets, as far as the file can be read."""
    with suppress(av.FFmpegError):
        yield from (packet for packet in container.demux(stream) if packet.size)
