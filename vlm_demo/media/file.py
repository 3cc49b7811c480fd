"""What every opened picture, PDF and video offers, and the sentences that refuse one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import FileKind
from vlm_demo.media.disk import cause_of
from vlm_demo.media.geometry import Box, Size
from vlm_demo.media.page_ranges import missing_page

if TYPE_CHECKING:  # a PDF worker has no use for pydantic
    from vlm_demo.core.limits import Limits


class Frame(NamedTuple):
    time_s: float
    image: Image.Image


class Font(NamedTuple):
    name: str = ""
    bold: bool = False
    italic: bool = False


class Glyph(NamedTuple):
    """One character, or several that belong together."""

    text: str
    left: float
    top: float
    right: float
    bottom: float
    baseline: float
    size: float
    font: Font
    struck: bool


class Word(NamedTuple):
    text: str
    box: Box
    struck: bool = False
    font: Font = Font()  # of most of its letters
    glyphs: tuple[Glyph, ...] = ()  # in a PDF worker only; they tell raised and lowered parts


@dataclass(frozen=True)
class Survey:
    """A page's text layer, with what tells whether the page shows more than that."""

    text: str
    unmapped_share: float = 0.0  # of the glyphs: those that have no Unicode value
    picture_share: float = 0.0  # of the page's area
    shapes: int = 0
    label: str = ""  # the page number that the file declares, such as "iv"
    text_share: float = 1.0  # of the page's body; measured only on a page-sized picture
    comments: tuple[str, ...] = ()  # which end `text`, and are sound even if the rest is not
    is_scan_layer: bool = False  # the text is some earlier OCR of a picture


class MediaFile(ABC):
    """Holds no open file and may be shared between threads. Pages count from 1."""

    name: str
    kind: FileKind
    page_count: int = 1
    duration_s: float = 0.0
    has_password: bool = False
    # Sentences about anything left unread or repaired. Damage that `frames` meets is added.
    notes: tuple[str, ...] = ()

    @abstractmethod
    def size(self, page: int) -> tuple[float, float]:
        """Upright width and height in pixels, or in points for a PDF. Decodes nothing."""

    def sizes(self) -> list[tuple[float, float]]:
        return [self.size(page) for page in range(1, self.page_count + 1)]

    @abstractmethod
    def picture(self, page: int, max_pixels: int | None = None) -> Image.Image:
        """The page as upright 8-bit RGB, with square pixels (a fax is stretched to get them).

        Only a PDF page is ever enlarged to fill `max_pixels`.
        """

    def survey(self, page: int) -> Survey:
        self._check_page(page)
        return Survey("", picture_share=1.0)

    def text(self, page: int) -> str:
        """A PDF page's text layer in reading order; other files have none."""
        return self.survey(page).text

    def words(self, page: int) -> list[Word]:
        """Those of the text layer that are not struck out, with boxes in fractions of the page."""
        return []

    def frames(self, count: int, max_pixels: int | None = None) -> list[Frame]:
        """At most `count` distinct frames of one size, spread evenly over a video."""
        raise InputError(f"{self.name} is not a video, so it has no frames.")

    def _check_page(self, page: int) -> None:
        if not 1 <= page <= self.page_count:
            raise missing_page(str(page), self.page_count, self.name)


def check_file_size(name: str, size: int, limits: "Limits") -> None:
    if size == 0:
        raise InputError(f"{name} is empty (0 bytes); save or download it again.")
    if size > limits.file_bytes:
        raise InputError(
            f"{name} is {size / 1e6:,.6g} MB, over the limit of {limits.file_mb:,g} MB a file; "
            "compress or split it."
        )


def check_pixels(name: str, size: Size, limits: "Limits") -> None:
    if size[0] * size[1] > limits.megapixels * 1e6:
        raise too_many_pixels(name, limits, f"{size[0]}×{size[1]} pixels")


def too_many_pixels(name: str, limits: "Limits", extent: str = "too large") -> InputError:
    return InputError(
        f"{name} is {extent}, over the limit of {limits.megapixels:,g} megapixels a picture; "
        "scale it down."
    )


def check_page_count(name: str, page_count: int, limits: "Limits") -> None:
    if page_count > limits.pdf_pages:
        raise InputError(f"{name} is over the limit of {limits.pdf_pages:,} pages; split it.")


def damaged(subject: str, cause: str) -> InputError:
    return InputError(f"{subject} is damaged or incomplete ({cause}); try another copy.")


@contextmanager
def decoding(subject: str) -> Iterator[None]:
    """Explain a decoder's failure. On bad bytes, decoders raise nearly every type of exception."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{subject} does not fit in the free memory; scale it down.") from error
    except Exception as error:
        raise damaged(subject, cause_of(error)) from error
