"""A file as the pieces that a prompt keeps or drops whole: pages, or a video's frames."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from vlm_demo.backends.contract import Backend, Clip, Part, Picture, PromptTurn, Request
from vlm_demo.core.options import Detail
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.matches import Match
from vlm_demo.documents.ocr import OcrError, unread_note
from vlm_demo.media.geometry import Box
from vlm_demo.media.page_ranges import name_pages
from vlm_demo.prompt.files import OpenFile
from vlm_demo.prompt.page_search import FoundPages

# Above every family's own budget, so that only the model's preprocessing costs legibility.
PHOTO_PIXELS = 16_000_000
_PAGE_PIXELS: dict[Detail, int] = {"low": 1_000_000, "medium": 2_000_000, "high": 4_000_000}
_FRAME_PIXELS = 1280 * 720
_STRIP_COUNTS = (8, 4, 2)
_SPLIT_BELOW_SCALE = 0.6
_LONGEST_ORDINARY_SHAPE = 4
_PAGE_SHAPE = math.sqrt(2)
_LEGIBLE_SIDE = 1024  # pixels; a picture or part of this length is hardly scaled at all
# As shares of a part's length:
_CUT_LEEWAY = 0.12
_LEAST_OVERLAP, _MOST_OVERLAP = 0.02, 0.08
_GAP = 0.01


@dataclass(frozen=True)
class SentPicture:
    """One picture of a prompt, and where it came from."""

    digest: str
    file: str
    page: int  # or a sampled frame, from 1
    caption: str
    image: Image.Image
    time_s: float | None = None
    full_size: tuple[float, float] | None = None  # in pixels, for a picture that has such a size
    printed: str = ""  # the number on the page, where it differs from `page`
    box: Box | None = None  # the part of the page that it shows, if not all


@dataclass(frozen=True)
class SentPassage:
    """Where some text of a prompt came from, when it went without the rest of its page."""

    digest: str
    file: str
    page: int
    printed: str
    box: Box


@dataclass(frozen=True)
class Piece:
    views: tuple[SentPicture, ...]  # several when a very long picture is cut into strips
    text: str = ""
    note: str = ""
    passages: tuple[SentPassage, ...] = ()  # where the text is from, if not the whole page


class Source(ABC):
    """`wanted` lists the numbers of the pieces in the order in which they deserve room."""

    choice: FoundPages | None = None  # how its pages were searched for
    matches: Sequence[Match] | None = None  # its pages' passages, if they have been ranked

    def __init__(self, file: OpenFile, wanted: Sequence[int]) -> None:
        self.file = file
        self.digest = file.attachment.digest
        self.name = " ".join(file.attachment.name.split())
        self.wanted = wanted
        self.kept: dict[int, Piece] = {}
        self.unreadable: dict[int, str] = {}

    @property
    def pieces(self) -> list[Piece]:
        return [self.kept[number] for number in sorted(self.kept)]

    @property
    def views(self) -> list[SentPicture]:
        return [view for piece in self.pieces for view in piece.views]

    @property
    def dropped(self) -> list[int]:
        return [n for n in self.wanted if n not in self.kept and n not in self.unreadable]

    def notes(self, why_dropped: str = "") -> list[str]:
        notes = [*self.file.media.notes, *self.unreadable.values()]
        notes += [piece.note for piece in self.pieces if piece.note]
        if self.dropped:
            notes.append(f"Left out {self.describe(self.dropped)}: {why_dropped}.")
        return notes + (self._coverage_notes() if self.kept else [])

    @abstractmethod
    def versions(self, number: int) -> Iterator[Piece]:
        """The piece at its best, then cheaper forms for when nothing else of the file fits."""

    @abstractmethod
    def parts(self, labelled: bool) -> list[Part]: ...

    def describe(self, numbers: Sequence[int]) -> str:
        """Name some of the pieces, such as "pages 3–5 of report.pdf"."""
        is_paged = self.file.attachment.page_count > 1
        return f"{name_pages(numbers)} of {self.name}" if is_paged else self.name

    def _among_all(self, printed: Mapping[int, str]) -> str:
        pages = ", ".join(_numbers(number, printed) for number in sorted(self.kept))
        count = self.file.attachment.page_count
        return f"page{'s' * (len(self.kept) > 1)} {pages} of the {count:,} in {self.name}"

    @abstractmethod
    def _coverage_notes(self) -> list[str]:
        """What was never offered to the model."""


class PageSource(Source):
    def __init__(
        self,
        file: OpenFile,
        choice: FoundPages | None,
        documents: Documents,
        backend: Backend,
        detail: Detail,
        with_text: bool,
    ) -> None:
        """Without a choice it offers the pages that the user picked, or else all of them."""
        super().__init__(file, choice.pages if choice else file.pages)
        self.choice = choice
        self._documents = documents
        self._backend = backend
        self._detail = detail
        self._with_text = with_text
        self._page_count = file.attachment.page_count
        self._printed = dict(choice.printed) if choice else {}
        self._text_notes: dict[int, str] = {}

    def versions(self, number: int) -> Iterator[Piece]:
        is_pdf = self.file.attachment.kind == "pdf"
        image = self.file.picture(number, _PAGE_PIXELS[self._detail] if is_pdf else PHOTO_PIXELS)
        text, what = self._text(number) if is_pdf else "", self.describe([number])
        page = f", page {_numbers(number, self._printed)}" if self._page_count > 1 else ""
        size = None if is_pdf else self.file.media.size(number)
        printed = self._printed.get(number, "")
        whole = SentPicture(
            self.digest, self.name, number, self.name + page, image, None, size, printed
        )
        forms = [
            Piece(views, note=f"Cut {what} into {len(views)} parts to keep it legible.")
            for views in self._strips(whole)
        ]
        forms.append(Piece((whole,)))
        if text:
            yield from (replace(form, text=text) for form in forms)
            no_text = f"Left out the text layer of {what}: it does not fit."
            forms = [replace(form, note=f"{form.note} {no_text}".strip()) for form in forms]
        yield from forms

    def parts(self, labelled: bool) -> list[Part]:
        parts: list[Part] = []
        for piece in self.pieces:
            for view in piece.views:
                if labelled or view.caption != self.name:
                    parts.append(f"{view.caption}:\n")
                is_page = self._page_count > 1 and len(piece.views) == 1
                progress = f"page {view.page} of {self._page_count} in {self.name}"
                parts.append(Picture(view.image, progress if is_page else view.caption))
            if piece.text:
                parts.append(f"\nText on this page:\n{piece.text}\n\n")
        return parts

    def _text(self, number: int) -> str:
        """Never the nonsense of a broken text layer. OCR stands in for that, and for none."""
        media, notes = self.file.media, self._text_notes
        contents = self._documents.contents(media, self.file.key)
        page = contents.survey(media, number)
        self._printed.setdefault(number, page.declared_number(number))
        if not self._with_text:
            return ""
        try:
            page = contents.read(media, number)
        except OcrError as error:
            notes[number] = f"Scanned text in {self.name} goes as a picture only. {error}"
            return page.text
        if page.unread:
            notes[number] = unread_note(page.unread, self.describe([number]))
        elif page.reason == "nonsense":
            notes[number] = f"OCR stands in for the garbled text layer of {self.name}."
        return page.text

    def _strips(self, whole: SentPicture) -> Iterator[tuple[SentPicture, ...]]:
        """Ways to cut up a long picture that the model would shrink, the finest first."""
        image = whole.image
        splits = {len(s): s for s in (split_long_picture(image, n) for n in _STRIP_COUNTS) if s[1:]}
        if not splits:
            return
        alone = Request((PromptTurn("user", (Picture(image),)),), self._detail)
        scaled = self._backend.prepare(alone).pictures[0]
        if max(scaled.size) >= _SPLIT_BELOW_SCALE * max(image.size):
            return
        for count, strips in splits.items():
            views = []
            for number, strip in enumerate(strips, 1):
                caption = f"{whole.caption}, part {number} of {count}"
                size = strip.size if whole.full_size else None
                views.append(replace(whole, caption=caption, image=strip, full_size=size))
            yield tuple(views)

    def _coverage_notes(self) -> list[str]:
        numbers = sorted(self.kept)
        notes = [self._text_notes[number] for number in numbers if number in self._text_notes]
        if not self.choice:
            return notes
        seen = f"Read {self._among_all(self._printed)}: {self.choice.how}."
        return [seen, *self.choice.notes, *notes]


class VideoSource(Source):
    def __init__(self, file: OpenFile, max_frames: int) -> None:
        self._frames = dict(enumerate(file.frames(max_frames, _FRAME_PIXELS), 1))
        super().__init__(file, _spread(len(self._frames)))

    def versions(self, number: int) -> Iterator[Piece]:
        time_s, image = self._frames[number]
        caption = f"{self.name} at {self._clock(number)}"
        yield Piece((SentPicture(self.digest, self.name, number, caption, image, time_s),))

    def parts(self, labelled: bool) -> list[Part]:
        times, images = zip(*(self._frames[number] for number in sorted(self.kept)), strict=True)
        clip = Clip(images, times, self.file.media.duration_s, self.name)
        return [f"{self.name}:\n", clip] if labelled else [clip]

    def describe(self, numbers: Sequence[int]) -> str:
        if len(numbers) == len(self._frames):
            return self.name
        times = ", ".join(self._clock(number) for number in sorted(numbers))
        return f"the {'frame' if len(numbers) == 1 else 'frames'} of {self.name} at {times}"

    def _clock(self, number: int) -> str:
        minutes, seconds = divmod(round(self._frames[number].time_s, 1), 60)
        return f"{minutes:.0f}:{seconds:04.1f}"

    def _coverage_notes(self) -> list[str]:
        frames = "1 frame" if len(self.kept) == 1 else f"{len(self.kept)} frames"
        seconds = self.file.media.duration_s
        return [f"Saw {frames} from the {seconds:.1f} s of {self.name}, without sound."]


def _numbers(page: int, printed: Mapping[int, str]) -> str:
    return f"{page} (printed {printed[page]})" if printed.get(page) else str(page)


def _spread(count: int) -> list[int]:
    """1 to `count`, ordered so that however few are kept, they span the whole range."""
    order = [(count + 1) // 2]
    rest = [number for number in range(1, count + 1) if number not in order]
    while rest:
        farthest = max(rest, key=lambda number: min(abs(number - kept) for kept in order))
        rest.remove(farthest)
        order.append(farthest)
    return order


def split_long_picture(image: Image.Image, max_parts: int) -> list[Image.Image]:
    """Overlapping parts that stay legible when a model scales them, or `[image]` if it will."""
    breadth, length = sorted(image.size)
    count = min(max_parts, math.ceil(length / max(breadth * _PAGE_SHAPE, _LEGIBLE_SIDE)))
    if length <= breadth * _LONGEST_ORDINARY_SHAPE or count < 2:
        return [image]
    grey = np.asarray(image.convert("L"))
    if image.height > image.width:
        return [image.crop((0, start, breadth, end)) for start, end in _spans(grey, count)]
    return [image.crop((start, 0, end, breadth)) for start, end in _spans(grey.T, count)]


def _spans(rows: np.ndarray, count: int) -> list[tuple[int, int]]:
    step = len(rows) / count
    gap = max(1, round(step * _GAP))
    ends = [
        _blankest_row(rows, (part - _CUT_LEEWAY) * step, (part + _CUT_LEEWAY) * step, gap)
        for part in range(1, count)
    ]
    starts = [
        _blankest_row(rows, end - _MOST_OVERLAP * step, end - _LEAST_OVERLAP * step, gap)
        for end in ends
    ]
    return list(zip([0, *starts], [*ends, len(rows)], strict=True))


def _blankest_row(rows: np.ndarray, low: float, high: float, gap: int) -> int:
    """The middle of the plainest `gap` rows in a range; among equals, the most central."""
    band = rows[int(low) : int(high)].astype(np.int16)
    detail = np.abs(np.diff(band, axis=1)).sum(axis=1)
    around = np.convolve(detail, np.ones(gap, dtype=np.int64), mode="valid")
    plainest = np.flatnonzero(around == around.min())
    return int(low) + int(plainest[np.abs(plainest - len(around) / 2).argmin()]) + gap // 2
