"""The one way to read a scanned page, for chat, search and transcription."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from PIL import Image, ImageDraw, ImageStat

from vlm_demo.core.errors import first_line
from vlm_demo.documents.ocr import engine
from vlm_demo.documents.ocr.engine import pages_at_once as pages_at_once
from vlm_demo.documents.ocr.engine import side_by_side as side_by_side
from vlm_demo.documents.ocr.ink import is_faint, measure_ink, strengthened
from vlm_demo.documents.ocr.recognition import are_mirrored, read_strips, respaced, upright_turn
from vlm_demo.documents.ocr.strips import OcrError, OcrLine, Reading, Strip
from vlm_demo.documents.ocr.tesseract import remedy
from vlm_demo.documents.ocr.tesseract import scripts as scripts
from vlm_demo.media.file import MediaFile
from vlm_demo.media.geometry import Box, as_fractions
from vlm_demo.media.pdf.bidi import leans_right

Unread = Literal["some", "most"] | None  # how much of the writing defeated OCR

_MOST_PIXELS = 24_000_000


@dataclass(frozen=True)
class Scan:
    lines: Sequence[OcrLine]
    size: tuple[int, int]  # of the upright page
    turn: int = 0  # degrees anticlockwise that made it upright
    unread: Unread = None
    is_blank: bool = False  # but for tint, dust and the print on the sheet's other side

    def on_page(self, box: Box) -> Box:
        """In fractions of the picture as it was given."""
        return self._turned(box, -self.turn)

    def rows(self) -> list[list[OcrLine]]:
        """Lines that stand side by side, as a table's cells do, share a row.

        Those that lie another way than the page follow the rest, in their own order.
        """
        rows: list[list[OcrLine]] = []
        boxes = {line: self._turned(line.box, line.turn) for line in self.lines}
        for line in sorted(self.lines, key=lambda x: (x.turn, boxes[x][1] + boxes[x][3])):
            last = rows[-1][-1] if rows else None
            middle = (boxes[line][1] + boxes[line][3]) / 2
            if not (last and last.turn == line.turn and boxes[last][1] < middle < boxes[last][3]):
                rows.append([])
            rows[-1].append(line)
        for row in rows:
            row.sort(key=lambda x: boxes[x][0], reverse=leans_right("".join(x.text for x in row)))
        return rows

    def _turned(self, box: Box, turn: int) -> Box:
        left, top, right, bottom = as_fractions(box, *self.size)
        for _ in range(turn % 360 // 90):
            left, top, right, bottom = top, 1 - right, bottom, 1 - left
        return left, top, right, bottom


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
    try:
        return _read(image)
    except OcrError:
        raise
    except Exception as error:
        raise OcrError(f"OCR failed ({first_line(error)}); check the free memory.") from error


def unread_note(unread: Unread, where: str = "the page") -> str:
    return f"OCR could not read {unread} of the writing on {where}. {remedy()}"


def _read(given: Image.Image) -> Scan:
    image = strengthened(given)
    strips, shows_through = _own_strips(image, given)
    turn = upright_turn(strips, image.size)
    if turn:
        image, given = (each.rotate(turn, expand=True) for each in (image, given))
        strips, _ = _own_strips(image, given)
    readings = read_strips(strips)
    if all(each.is_poor for each in readings):
        ink = measure_ink(given)
        if ink in ("none", "slight") or (ink == "faint" and shows_through):
            return Scan([], image.size, turn, is_blank=True)
    unread = _how_much_is_unread(readings)
    # Where most lines defeat OCR, what it doubts of the others is only chance likeness.
    kept = (each for each in readings if (each.is_sure if unread == "most" else not each.is_noise))
    lines = [respaced(each).as_line() for each in kept if each.text]
    return Scan(lines, image.size, turn, unread)


def _how_much_is_unread(readings: Sequence[Reading]) -> Unread:
    length = sum(each.strip.image.width for each in readings if each.strip.is_line)
    if sum(each.strip.image.width for each in readings if each.is_unread) > length / 2:
        return "most"
    is_doubted = (each.is_unread or (each.strip.is_long and each.is_poor) for each in readings)
    return "some" if any(is_doubted) else None


def _own_strips(image: Image.Image, given: Image.Image) -> tuple[list[Strip], bool]:
    """Without the faint ones if they are the sheet's other side; and whether they are."""
    strips = engine.find_strips(image)
    weak = [each for each in strips if each.is_line and is_faint(given.crop(each.box()))]
    if are_mirrored(weak):
        return [each for each in strips if not is_faint(given.crop(each.box()))], True
    return strips, False
