"""A file as the pieces that a prompt keeps or drops whole: pages, or a video's frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from vlm_demo.backends.contract import Backend, Clip, Part, Picture, PromptTurn, Request
from vlm_demo.core.options import Detail
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.ocr import OcrError, unread_note
from vlm_demo.documents.search.numbering import declared_number
from vlm_demo.media.file import Frame
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.media.strips import split_long_picture
from vlm_demo.prompt.files import OpenFile
from vlm_demo.prompt.page_search import Choice

# Above every family's own budget, so that only the model's preprocessing costs legibility.
PHOTO_PIXELS = 16_000_000
_PAGE_PIXELS: dict[Detail, int] = {"low": 1_000_000, "medium": 2_000_000, "high": 4_000_000}
_FRAME_PIXELS = 1280 * 720
_STRIP_COUNTS = (8, 4, 2)
_SPLIT_BELOW_SCALE = 0.6


@dataclass(frozen=True)
class Piece:
    number: int  # a page or a sampled frame, from 1
    images: tuple[Image.Image, ...]  # several when a very long picture is cut into strips
    text: str = ""
    time_s: float | None = None
    note: str = ""


@dataclass(frozen=True)
class View:
    """One picture of a prompt, and where it came from."""

    digest: str
    file: str
    page: int
    caption: str
    image: Image.Image
    time_s: float | None = None
    full_size: tuple[float, float] | None = None  # in pixels, for a picture that has such a size
    printed: str = ""  # the number on the page, where it differs from `page`


class Source(ABC):
    """`wanted` lists the pieces in the order in which they deserve room."""

    def __init__(self, file: OpenFile, wanted: Sequence[int]) -> None:
        self.file = file
        self.name = " ".join(file.attachment.name.split())
        self.wanted = list(wanted)
        self.kept: list[Piece] = []
        self.unreadable: dict[int, str] = {}

    @property
    def pieces(self) -> list[Piece]:
        return sorted(self.kept, key=lambda piece: piece.number)

    @property
    def dropped(self) -> list[int]:
        settled = {piece.number for piece in self.kept} | self.unreadable.keys()
        return [number for number in self.wanted if number not in settled]

    @abstractmethod
    def versions(self, number: int) -> Iterator[Piece]:
        """The piece at its best, then cheaper forms for when nothing else of the file fits."""

    @abstractmethod
    def parts(self, labelled: bool) -> list[Part]: ...

    @abstractmethod
    def views(self) -> list[View]: ...

    @abstractmethod
    def describe(self, numbers: Sequence[int]) -> str:
        """Name some of the pieces, such as "pages 3–5 of report.pdf"."""

    @abstractmethod
    def coverage_notes(self) -> list[str]:
        """What was never offered to the model."""


class PageSource(Source):
    def __init__(
        self,
        file: OpenFile,
        choice: Choice | None,
        documents: Documents,
        backend: Backend,
        detail: Detail,
        text: bool,
    ) -> None:
        """Without a choice it offers the pages that the user picked, or else all of them."""
        own = file.attachment.pages or range(1, file.attachment.page_count + 1)
        super().__init__(file, choice.pages if choice else own)
        self.choice = choice
        self._documents = documents
        self._printed = dict(choice.printed) if choice else {}
        self._text_notes: dict[int, str] = {}
        self._backend = backend
        self._detail = detail
        self._with_text = text
        self._is_pdf = file.attachment.kind == "pdf"
        self._page_count = file.attachment.page_count

    def versions(self, number: int) -> Iterator[Piece]:
        budget = _PAGE_PIXELS[self._detail] if self._is_pdf else PHOTO_PIXELS
        image = self.file.picture(number, budget)
        text = self._text(number) if self._is_pdf else ""
        what = self.describe([number])
        forms = [
            Piece(number, strips, note=f"Cut {what} into {len(strips)} parts to keep it legible.")
            for strips in self._strips(image)
        ]
        forms.append(Piece(number, (image,)))
        if text:
            yield from (replace(form, text=text) for form in forms)
            no_text = f"Left out the text layer of {what}: it does not fit."
            forms = [replace(form, note=f"{form.note} {no_text}".strip()) for form in forms]
        yield from forms

    def _text(self, number: int) -> str:
        """Never the nonsense of a broken text layer. OCR stands in for that, and for none."""
        media = self.file.media
        contents = self._documents.contents(media, self.file.key)
        page = contents.survey(media, number)
        self._printed.setdefault(number, declared_number(page, number))
        if not self._with_text:
            return ""
        try:
            page = contents.read(media, number)
        except OcrError as error:
            self._text_notes[number] = (
                f"Scanned text in {self.name} goes as a picture only. {error}"
            )
            return page.text
        if page.reason == "nonsense":
            self._text_notes[number] = f"OCR stands in for the garbled text layer of {self.name}."
        if page.unread:
            self._text_notes[number] = unread_note(page.unread, self.describe([number]))
        return page.text

    def _strips(self, image: Image.Image) -> list[tuple[Image.Image, ...]]:
        splits = {len(s): tuple(s) for s in (split_long_picture(image, n) for n in _STRIP_COUNTS)}
        splits.pop(1, None)
        if not splits:
            return []
        alone = Request((PromptTurn("user", (Picture(image),)),), self._detail)
        scaled = self._backend.prepare(alone).pictures[0]
        shrinks = max(scaled.size) < _SPLIT_BELOW_SCALE * max(image.size)
        return list(splits.values()) if shrinks else []

    def parts(self, labelled: bool) -> list[Part]:
        parts: list[Part] = []
        for piece in self.pieces:
            for index, image in enumerate(piece.images):
                if labelled or self._page_count > 1 or len(piece.images) > 1:
                    parts.append(f"{self._caption(piece, index)}:\n")
                parts.append(Picture(image, self._progress(piece, index)))
            if piece.text:
                parts.append(f"\nText on this page:\n{piece.text}\n\n")
        return parts

    def views(self) -> list[View]:
        digest = self.file.attachment.digest
        views = []
        for piece in self.pieces:
            for index, image in enumerate(piece.images):
                caption = self._caption(piece, index)
                size = self._full_size(piece, image)
                printed = self._printed.get(piece.number, "")
                views.append(
                    View(digest, self.name, piece.number, caption, image, None, size, printed)
                )
        return views

    def _full_size(self, piece: Piece, image: Image.Image) -> tuple[float, float] | None:
        if self._is_pdf:
            return None
        return image.size if len(piece.images) > 1 else self.file.media.size(piece.number)

    def _caption(self, piece: Piece, index: int) -> str:
        page = f", page {self._both_numbers(piece.number)}" if self._page_count > 1 else ""
        part = f", part {index + 1} of {len(piece.images)}" if len(piece.images) > 1 else ""
        return f"{self.name}{page}{part}"

    def _both_numbers(self, number: int) -> str:
        printed = self._printed.get(number)
        return f"{number} (printed {printed})" if printed else str(number)

    def _progress(self, piece: Piece, index: int) -> str:
        if self._page_count > 1 and len(piece.images) == 1:
            return f"page {piece.number} of {self._page_count} in {self.name}"
        return self._caption(piece, index)

    def describe(self, numbers: Sequence[int]) -> str:
        if self._page_count == 1:
            return self.name
        noun = "page" if len(numbers) == 1 else "pages"
        return f"{noun} {format_pages(sorted(numbers))} of {self.name}"

    def coverage_notes(self) -> list[str]:
        numbers = [piece.number for piece in self.pieces]
        notes = [self._text_notes[number] for number in numbers if number in self._text_notes]
        if not (self.choice and numbers):
            return notes
        noun = "page" if len(numbers) == 1 else "pages"
        pages = f"{noun} {', '.join(map(self._both_numbers, numbers))}"
        seen = f"Read {pages} of the {self._page_count:,} in {self.name}: {self.choice.how}."
        return [seen, *self.choice.notes, *notes]


class VideoSource(Source):
    def __init__(self, file: OpenFile, max_frames: int) -> None:
        self._frames: list[Frame] = file.frames(max_frames, _FRAME_PIXELS)
        super().__init__(file, _spread(len(self._frames)))

    def versions(self, number: int) -> Iterator[Piece]:
        frame = self._frames[number - 1]
        yield Piece(number, (frame.image,), time_s=frame.time_s)

    def parts(self, labelled: bool) -> list[Part]:
        if not self.kept:
            return []
        frames = [self._frames[piece.number - 1] for piece in self.pieces]
        clip = Clip(
            tuple(frame.image for frame in frames),
            tuple(frame.time_s for frame in frames),
            self.file.media.duration_s,
            self.name,
        )
        return [f"{self.name}:\n", clip] if labelled else [clip]

    def views(self) -> list[View]:
        digest = self.file.attachment.digest
        return [
            View(
                digest,
                self.name,
                piece.number,
                f"{self.name} at {self._clock(piece.number)}",
                piece.images[0],
                piece.time_s,
            )
            for piece in self.pieces
        ]

    def _clock(self, number: int) -> str:
        minutes, seconds = divmod(round(self._frames[number - 1].time_s, 1), 60)
        return f"{minutes:.0f}:{seconds:04.1f}"

    def describe(self, numbers: Sequence[int]) -> str:
        if len(numbers) == len(self._frames):
            return self.name
        times = ", ".join(self._clock(number) for number in sorted(numbers))
        return f"the {'frame' if len(numbers) == 1 else 'frames'} of {self.name} at {times}"

    def coverage_notes(self) -> list[str]:
        count = len(self.kept)
        if not count:
            return []
        frames = "1 frame" if count == 1 else f"{count} frames"
        seconds = self.file.media.duration_s
        return [f"Saw {frames} from the {seconds:.1f} s of {self.name}, without sound."]


def _spread(count: int) -> list[int]:
    """1 to `count`, ordered so that however few are kept, they span the whole range."""
    order = [(count + 1) // 2]
    rest = [number for number in range(1, count + 1) if number not in order]
    while rest:
        farthest = max(rest, key=lambda number: min(abs(number - kept) for kept in order))
        rest.remove(farthest)
        order.append(farthest)
    return order
