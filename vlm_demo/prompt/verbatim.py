"""Messages as their sender wrote them, each file in its place: nothing is added or dropped."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

from vlm_demo.backends.contract import Backend, Clip, Part, Picture, PromptTurn, Request
from vlm_demo.core.messages import Attachment
from vlm_demo.core.options import ChatOptions
from vlm_demo.prompt.files import OpenFile
from vlm_demo.prompt.fitting import on_own_lines
from vlm_demo.prompt.planning import Framing, Plan, Planner, blank_request
from vlm_demo.prompt.sources import PHOTO_PIXELS, PageSource, Source, VideoSource

Role = Literal["system", "user", "assistant"]
File = TypeVar("File", covariant=True)
Other = TypeVar("Other")
Shown = Attachment | tuple[Attachment, ...]  # one file, or the frames of one video

# One picture at the limit takes most of a gigabyte while it is decoded.
_DECODING = threading.BoundedSemaphore(4)
_FRAME_PIXELS = 1_000_000
_FRAMES_PER_S = 2  # what LlamaFactory assumes of a list of frames


@dataclass(frozen=True)
class Said(Generic[File]):
    """A message whose text and files keep the order that its sender gave them."""

    role: Role
    parts: tuple[str | File, ...]

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def text(self) -> str:
        return "".join(self.texts).strip()

    @property
    def files(self) -> list[File]:
        return [part for part in self.parts if not isinstance(part, str)]

    def with_files(self, convert: Callable[[File], Other]) -> "Said[Other]":
        return Said(self.role, tuple(p if isinstance(p, str) else convert(p) for p in self.parts))


def plan_verbatim(
    planner: Planner,
    backend: Backend,
    messages: Sequence[Said[Shown]],
    options: ChatOptions,
    passwords: Mapping[str, str],
    framing: Framing = Framing(),
    check: Callable[[Request], None] = lambda so_far: None,
) -> Plan:
    """`check` sees the request after each picture or page, so it can refuse a long file early."""
    spec, notes = backend.spec, list[str]()
    has_system = any(message.role == "system" for message in messages)
    options = replace(options, system="") if has_system else options
    request = blank_request(spec, options, passwords, framing)

    def read(shown: Shown) -> Iterator[Sequence[Part]]:
        if isinstance(shown, tuple):
            yield [_clip([planner.files.open(each, passwords) for each in shown], spec.max_frames)]
            return
        file = planner.files.open(shown, passwords)
        if shown.kind == "image" and shown.page_count == 1:
            with _DECODING:
                image = file.picture(1, PHOTO_PIXELS)
            yield [Picture(image, shown.name)]
            notes.extend(file.media.notes)
            return
        source: Source
        if shown.kind == "video":
            with _DECODING:
                source = VideoSource(file, spec.max_frames)
        else:
            with_text = not options.pictures_only
            source = PageSource(file, None, planner.documents, backend, request.detail, with_text)
        yield from _growing(source)
        notes.extend(source.notes())

    for message in messages:
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, str):
                parts.append(part)
                continue
            so_far: Sequence[Part] = ()
            for so_far in read(part):
                check(_with_turn(request, message.role, [*parts, *so_far]))
            parts += so_far
        request = _with_turn(request, message.role, parts)
    return Plan(spec, request, backend.prepare(request), (), tuple(dict.fromkeys(notes)))


def _with_turn(request: Request, role: Role, parts: Sequence[Part]) -> Request:
    return replace(request, turns=(*request.turns, PromptTurn(role, tuple(parts))))


def _growing(source: Source) -> Iterator[Sequence[Part]]:
    """The file's parts, again after each further page. A video comes whole."""
    for number in source.wanted:
        source.kept[number] = next(source.versions(number))
        if isinstance(source, PageSource) or not source.dropped:
            yield on_own_lines(source.parts(labelled=False))


def _clip(files: Sequence[OpenFile], max_frames: int) -> Clip:
    count = min(len(files), max_frames)
    picked = [n * len(files) // count for n in range(count)]
    frames = [files[n].picture(1, _FRAME_PIXELS) for n in picked]
    alike = tuple(frame.resize(frames[0].size) for frame in frames)
    return Clip(alike, tuple(n / _FRAMES_PER_S for n in picked), len(files) / _FRAMES_PER_S)
