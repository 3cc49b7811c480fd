"""The one way to read a scanned page, for chat, search and transcription. Cheap to import."""

from collections.abc import Iterable

from PIL import Image, ImageDraw, ImageStat

from vlm_demo.core.errors import first_line
from vlm_demo.documents.ocr.scan import Line, OcrError, Scan, Unread
from vlm_demo.documents.ocr.tesseract import remedy, scripts
from vlm_demo.documents.words import Box
from vlm_demo.media.file import MediaFile

__all__ = [
    "Line",
    "OcrError",
    "Scan",
    "Unread",
    "page_picture",
    "read_page",
    "scripts",
    "unread_note",
    "without",
]

_MOST_PIXELS = 24_000_000


def page_picture(media: MediaFile, page: int, pixels: int) -> Image.Image:
    """A long strip gets as many pixels as the pages that it could be cut into."""
    breadth, length = sorted(media.size(page))
    pages = max(1, length / max(breadth, 1) / 2)
    return media.picture(page, int(min(_MOST_PIXELS, pixels * pages)))


def without(picture: Image.Image, boxes: Iterable[Box]) -> Image.Image:
    """Blanks what a text layer says, so that OCR does not repeat it, wait for it or turn by it."""
    rest, paper = picture.copy(), tuple(ImageStat.Stat(picture).median)
    draw, (width, height) = ImageDraw.Draw(rest), rest.size
    for left, top, right, bottom in boxes:
        draw.rectangle((left * width, top * height, right * width, bottom * height), paper)
    return rest


def read_page(image: Image.Image) -> Scan:
    """Thread-safe. Raises `OcrError`."""
    from vlm_demo.documents.ocr import reading  # loads numpy

    try:
        return reading.read(image)
    except OcrError:
        raise
    except Exception as error:
        raise OcrError(f"OCR failed ({first_line(error)}); check the free memory.") from error


def unread_note(unread: Unread, where: str = "the page") -> str:
    return f"OCR could not read {unread} of the writing on {where}. {remedy()}"
