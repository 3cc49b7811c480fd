"""From a program's messages to one request. Nothing is added, and nothing is dropped to fit."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

from vlm_demo.backends.contract import Backend, Clip, Part, Picture, Request, Turn
from vlm_demo.core.errors import InputError, TooLongError
from vlm_demo.core.messages import Attachment
from vlm_demo.prompt.files import OpenFile
from vlm_demo.prompt.fitting import on_own_lines
from vlm_demo.prompt.sources import PHOTO_PIXELS, PageSource, VideoSource
from vlm_demo.tasks.completing.workspace import Said, Upload, Workspace

# One picture at the limit takes most of a gigabyte while it is decoded.
_DECODING = threading.BoundedSemaphore(4)
_MOST_CHARS_A_TOKEN = 64  # text beyond this is refused without the wait for its tokens


class PromptBuilder:
    """Reads a page at a time, so that a document far too long is refused early."""

    def __init__(self, space: Workspace, backend: Backend, blank: Request) -> None:
        """`blank` holds the options, and no turns."""
        self._space = space
        self._backend = backend
        self._blank = blank
        self.notes: list[str] = []

    def build(self, messages: Sequence[Said], pictures_only: bool) -> Request:
        self._check_text(messages)
        received = {id(u): self._space.receive(u) for each in messages for u in each.uploads}
        if not pictures_only and any(a.kind == "pdf" for a in received.values()):
            self._assemble(messages, received, with_text=False)  # refuses before any slow OCR
        request = self._assemble(messages, received, with_text=not pictures_only)
        self._check_fit(request.turns, whole=True)
        return request

    def _check_text(self, messages: Sequence[Said]) -> None:
        spec = self._backend.spec
        length = sum(len(text) for message in messages for text in message.texts)
        if length > spec.context_tokens * _MOST_CHARS_A_TOKEN:
            raise TooLongError(
                f"The messages have {length:,} characters, too many for the context of"
                f" {spec.context_tokens:,} tokens in {spec.name}; shorten the conversation."
            )

    def _assemble(
        self, messages: Sequence[Said], received: dict[int, Attachment], with_text: bool
    ) -> Request:
        self.notes = []
        turns: list[Turn] = []
        for message in messages:
            parts: list[Part] = []
            for part in message.parts:
                if not isinstance(part, Upload):
                    parts.append(part)
                    continue
                file = self._space.open(received[id(part)])
                so_far: Sequence[Part] = ()
                for so_far in self._read(file, with_text):
                    self._space.check_wanted()
                    self._check_fit([*turns, Turn(message.role, (*parts, *so_far))], whole=False)
                parts += so_far
                self.notes += file.media.notes
            turns.append(Turn(message.role, tuple(parts)))
        return replace(self._blank, turns=tuple(turns))

    def _read(self, file: OpenFile, with_text: bool) -> Iterator[Sequence[Part]]:
        """The file's parts, again after each further page."""
        attachment = file.attachment
        if attachment.kind == "video":
            with _DECODING:
                video = VideoSource(file, self._backend.spec.max_frames)
            video.kept = [next(video.versions(number)) for number in video.wanted]
            self.notes += video.coverage_notes()
            yield video.parts(labelled=False)
        elif attachment.kind == "image" and attachment.page_count == 1:
            with _DECODING:
                image = file.picture(1, PHOTO_PIXELS)
            yield [Picture(image, attachment.name)]
        else:
            documents, detail = self._space.documents, self._blank.detail
            pages = PageSource(file, None, documents, self._backend, detail, with_text)
            for number in pages.wanted:
                pages.kept.append(next(pages.versions(number)))
                yield on_own_lines(pages.parts(labelled=False))
            self.notes += [piece.note for piece in pages.kept if piece.note]
            self.notes += pages.coverage_notes()

    def _check_fit(self, turns: Sequence[Turn], whole: bool) -> None:
        spec = self._backend.spec
        tokens = self._backend.prepare(replace(self._blank, turns=tuple(turns))).prompt_tokens
        if tokens >= spec.context_tokens:
            raise TooLongError(
                f"The prompt has {'' if whole else 'at least '}{tokens:,} tokens, which leaves no"
                f" room for an answer in the context of {spec.context_tokens:,} tokens in"
                f" {spec.name}; shorten the conversation, lower the detail, or send fewer"
                ' pictures or pages (a file part takes "pages": "1,3-5").'
            )
        most = self._space.chat.limits.files * PHOTO_PIXELS
        if sum(_pixels(part) for turn in turns for part in turn.parts) > most:
            raise InputError(
                f"The pictures and pages are over the limit of {most / 1e6:,g} megapixels"
                " together; send fewer or smaller ones."
            )


def _pixels(part: Part) -> int:
    if isinstance(part, str):
        return 0
    images = part.frames if isinstance(part, Clip) else (part.image,)
    return sum(image.width * image.height for image in images)
