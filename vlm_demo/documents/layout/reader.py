"""Decides for each page between its text layer, OCR and both."""

import io
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image, ImageOps

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.limits import Limits
from vlm_demo.documents import ocr
from vlm_demo.documents.layout import margins
from vlm_demo.documents.layout.blocks import Block, Region, assemble
from vlm_demo.documents.ocr import OcrError, Scan, Unread
from vlm_demo.documents.ocr.ink import measure_ink
from vlm_demo.documents.ocr.recognition import foreign_letters
from vlm_demo.documents.page_text import LARGE_PICTURES, needs_ocr
from vlm_demo.media.file import MediaFile
from vlm_demo.media.geometry import Box, as_fractions, is_centred_in
from vlm_demo.media.pdf.file import PdfFile
from vlm_demo.media.reader import MediaReader

PIXELS = 3_000_000  # about 175 dots an inch on A4

_IN_WORKER = "vlm_demo.documents.layout.analysis:"
_EMPTY_PDF = Path(__file__).with_name("empty.pdf")
_BODY = (0.0, 0.1, 1.0, 0.9)
_PAGE_SHAPES = (1.2, 1.7)  # Letter, A4 and Legal
_SURE = 0.9
_AGREED = 0.9
_MOST_OF_IT = 0.7
_FEWEST_TO_TURN = 3  # lines; fewer on their side may be the labels of a chart


@dataclass(frozen=True)
class LaidOut:
    blocks: Sequence[Block] = ()
    furniture: Sequence[Block] = ()  # which the text leaves out
    turn: int = 0  # degrees anticlockwise
    is_exact: bool = False  # the words are the file's own, and not some OCR's
    error: str | None = None  # why part of the page may be missing
    unread: Unread = None

    @property
    def regions(self) -> list[Region]:
        return [region for block in self.blocks for region in block.regions]

    @property
    def markdown(self) -> str:
        return assemble(self.filled({}).blocks)

    @property
    def is_table(self) -> bool:
        blocks = self.filled({}).blocks
        in_tables = sum(len(block.text) for block in blocks if block.kind == "table")
        return in_tables > sum(len(block.text) for block in blocks) / 2

    def filled(self, written: Mapping[Region, str]) -> "LaidOut":
        return replace(self, blocks=[block.filled(written) for block in self.blocks])


def is_blank(media: MediaFile, page: int) -> bool:
    survey = media.survey(page)
    if survey.text.strip() and not survey.is_scan_layer:
        return False
    picture = ocr.page_picture(media, page, PIXELS // 2)
    ink = measure_ink(picture)
    return ink == "none" or (ink != "clear" and ocr.read_page(picture).is_blank)


class LayoutReader:
    """Thread-safe. `read` raises `InputError` for a bad page, and `OcrError`."""

    def __init__(self, limits: Limits) -> None:
        self._media = MediaReader(limits)

    def read(self, media: MediaFile, page: int) -> LaidOut:
        survey = media.survey(page)
        reason = needs_ocr(survey)
        turn, boxes = (
            media.run(_IN_WORKER + "layer", page) if isinstance(media, PdfFile) else (0, [])
        )
        if not isinstance(media, PdfFile) or not boxes or reason == "nonsense":
            picture = ocr.page_picture(media, page, PIXELS)
            return self._from_scan(media, page, picture, ocr.read_page(picture))
        try:
            if survey.is_scan_layer:
                picture = ocr.page_picture(media, page, PIXELS)
                scan = ocr.read_page(picture)
                if _is_better(scan, survey.text):
                    return self._from_scan(media, page, picture, scan)
            elif reason == "partial" or survey.picture_share >= LARGE_PICTURES:
                return self._from_both(media, page, turn, boxes, is_sparse=reason == "partial")
        except OcrError as error:
            problem = f"Only the text layer was read: {error}"
            return replace(_from_layer(media, page, turn), error=problem)
        return replace(_from_layer(media, page, turn), is_exact=not survey.is_scan_layer)

    def close(self) -> None:
        self._media.close()

    def _from_both(
        self, pdf: PdfFile, page: int, turn: int, boxes: list[Box], is_sparse: bool
    ) -> LaidOut:
        rest = ocr.without(ocr.page_picture(pdf, page, PIXELS).rotate(turn, expand=True), boxes)
        scan = ocr.read_page(rest)
        if scan.turn and len(scan.lines) >= min(_FEWEST_TO_TURN, len(boxes) + 1):
            # The scan and the page's own text lie different ways, so each is laid out alone.
            scanned = self._from_scan(self._empty_pdf(pdf), 1, rest, scan)
            own = _from_layer(pdf, page, turn)
            body, other = (scanned, own) if is_sparse else (own, scanned)
            blocks = [*body.blocks, *other.filled({}).blocks]
            turn = (turn + scan.turn * is_sparse) % 360
            return LaidOut(blocks, [*own.furniture, *scanned.furniture], turn, unread=scan.unread)
        is_scan = is_sparse and len(scan.lines) > 2 * len(boxes)
        kept = [line for line in scan.lines if is_scan or line.confidence >= _SURE]
        added = [(line.text, scan.on_page(line.box)) for line in kept]
        added = [(text, box) for text, box in added if is_sparse or is_centred_in(box, _BODY)]
        unread = scan.unread if is_scan or scan.unread == "most" else None
        # Beside ample text, most of a picture's writing is only some of the page's.
        unread = unread if is_sparse or not unread else "some"
        return replace(_from_layer(pdf, page, turn, added), unread=unread, is_exact=not is_scan)

    def _from_scan(self, media: MediaFile, page: int, picture: Image.Image, scan: Scan) -> LaidOut:
        if not (scan.lines or media.text(page).strip()):  # which may be a comment
            return LaidOut(unread=scan.unread)
        upright = ImageOps.autocontrast(picture.rotate(scan.turn, expand=True), preserve_tone=True)
        pdf, number = (media, page) if isinstance(media, PdfFile) else (self._empty_pdf(media), 1)
        jpeg = io.BytesIO()
        upright.save(jpeg, "JPEG")
        added = [(line.text, as_fractions(line.box, *scan.size)) for line in scan.lines]
        blocks = pdf.run(_IN_WORKER + "analyse_picture", number, jpeg=jpeg.getvalue(), added=added)
        shape = upright.height / upright.width
        # A screenshot or a receipt has no headers or footers.
        if media.kind != "pdf" and not _PAGE_SHAPES[0] <= shape <= _PAGE_SHAPES[1]:
            return LaidOut(blocks, turn=scan.turn, unread=scan.unread)
        blocks = [_checked_by_ocr(block, media, page, scan.turn) for block in blocks]
        return replace(without_furniture(blocks, page), turn=scan.turn, unread=scan.unread)

    def _empty_pdf(self, picture: MediaFile) -> PdfFile:
        """A worker's jobs are about a PDF, so a picture borrows one."""
        pdf = self._media.open(_EMPTY_PDF, picture.name)
        assert isinstance(pdf, PdfFile)
        return pdf


def without_furniture(blocks: list[Block], page: int) -> LaidOut:
    """Unless it is all that the page has."""
    furniture = [block for block in blocks if block.is_running]
    furniture += margins.printed_once(blocks, page)
    body = [block for block in blocks if block not in furniture]
    return LaidOut(body, furniture) if body else LaidOut(blocks)


def _from_layer(
    pdf: PdfFile, page: int, turn: int, added: Sequence[tuple[str, Box]] = ()
) -> LaidOut:
    blocks = pdf.run(_IN_WORKER + "analyse_page", page, added=added)
    return replace(without_furniture(blocks, page), turn=turn)


def _is_better(scan: Scan, layer: str) -> bool:
    """Somebody's OCR is kept if ours confirms it, or cannot read as much."""
    ours = " ".join(line.text for line in scan.lines)
    words, seen = re.findall(r"\w+", layer), set(re.findall(r"\w+", ours))
    is_confirmed = sum(word in seen for word in words) >= _AGREED * max(len(words), len(seen))
    is_legible = foreign_letters(layer) <= sum(map(str.isalpha, layer)) / 2
    return is_legible and not is_confirmed and len(ours) >= _MOST_OF_IT * len(" ".join(words))


def _checked_by_ocr(block: Block, media: MediaFile, page: int, turn: int) -> Block:
    """A scan's neighbours have no text to compare a header with, so that patch of each is read."""
    if block.is_running or not margins.is_named_margin(block):
        return block
    for other in margins.nearby(page, media.page_count):
        with suppress(VlmDemoError):  # a broken page is reported in its own turn
            picture = ocr.page_picture(media, other, PIXELS).rotate(turn, expand=True)
            patch = cut_out(picture, block.box, 2 * margins.SAME_PLACE, margins.SAME_PLACE)
            read = " ".join(line.text for line in ocr.read_page(patch).lines)
            if margins.is_repeat(block.text, read, other - page, media.page_count):
                return replace(block, is_running=True)
    return block


def cut_out(picture: Image.Image, box: Box, beside: float, above: float) -> Image.Image:
    """With room around it, in fractions of the picture's height."""
    width, height = picture.size
    left, right = box[0] * width - beside * height, box[2] * width + beside * height
    top, bottom = (box[1] - above) * height, (box[3] + above) * height
    return picture.crop((max(0, left), max(0, top), min(width, right), min(height, bottom)))
