"""A row with placeholders, as a request that has each file in its place and nothing added."""

from collections.abc import Mapping

from vlm_demo.backends.contract import Backend, Clip, Part, Picture, Request, Turn
from vlm_demo.core.messages import Attachment
from vlm_demo.core.options import ChatOptions
from vlm_demo.prompt.files import Files
from vlm_demo.prompt.planning import Plan
from vlm_demo.prompt.sources import PHOTO_PIXELS, VideoSource
from vlm_demo.tasks.batch.rows import Media, Row

_FRAME_PIXELS = 1_000_000
_FRAMES_PER_S = 2  # what LlamaFactory assumes of a list of frames


def needs_placing(row: Row, attachments: Mapping[str, Attachment]) -> bool:
    """One file with one question goes as in any chat, and so does a document with its pages."""
    if any(file.kind == "pdf" or file.page_count > 1 for file in attachments.values()):
        return False
    has_frames = any(media.is_frames for turn in row.turns for media in turn.media)
    return has_frames or (row.is_placed and (len(row.turns) > 1 or len(row.files) > 1))


def placed_plan(
    row: Row,
    attachments: Mapping[str, Attachment],
    options: ChatOptions,
    backend: Backend,
    files: Files,
    owner: str,
) -> Plan:
    spec = backend.spec

    def shown(media: Media) -> Part:
        opened = [files.open(attachments[name], {}) for name in media.names]
        if media.is_frames:
            count = min(len(opened), spec.max_frames)
            picked = [n * len(opened) // count for n in range(count)]
            frames = [opened[n].picture(1, _FRAME_PIXELS) for n in picked]
            alike = tuple(frame.resize(frames[0].size) for frame in frames)
            times = tuple(n / _FRAMES_PER_S for n in picked)
            return Clip(alike, times, len(opened) / _FRAMES_PER_S)
        if opened[0].attachment.kind == "video":
            video = VideoSource(opened[0], spec.max_frames)
            video.kept = [next(video.versions(number)) for number in video.wanted]
            return video.parts(labelled=False)[0]
        return Picture(opened[0].picture(1, PHOTO_PIXELS))

    turns = [Turn("system", (options.system,))] if options.system.strip() else []
    for turn in row.turns:
        parts = (part if isinstance(part, str) else shown(part) for part in turn.parts)
        turns.append(Turn(turn.role, tuple(parts)))
    detail = options.detail or spec.default_detail
    request = Request(tuple(turns), detail, options.sampling, owner=owner)
    return Plan(spec, request, backend.prepare(request), (), ())
