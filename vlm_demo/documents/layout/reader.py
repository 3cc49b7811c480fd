"""Decides for each page between its text layer, OCR and both."""

import io
import re
import tempfile
import threading
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image, ImageOps

from vlm_demo.core.limits import Limits
from vlm_demo.documents import ocr
from vlm_demo.documents.layout.assembly import assemble
from vlm_demo.documents.layout.blocks import Block, Layer, ReadLine
from vlm_demo.documents.layout.running import checked_by_ocr
from vlm_demo.documents.ocr import OcrError, Scan, Unread
from vlm_demo.documents.ocr.ink import measure_ink
from vlm_demo.documents.text_quality import LARGE_PICTURES, Survey, needs_ocr, survey_page
from vlm_demo.documents.words import as_fractions, is_centred_in
from vlm_demo.media.file import MediaFile
from vlm_demo.media.pdf.file import PdfFile
from vlm_demo.media.reader import MediaReader

_IN_WORKER = "vlm_demo.documents.layout."
_PIXELS = 3_000_000  # about 175 dots an inch on A4
_GLANCE_PIXELS = 1_500_000
_BODY = (0.0, 0.1, 1.0, 0.9)
_PAGE_SHAPES = (1.2, 1.7)  # Letter, A4 and Legal
_SURE = 0.9
_AGREED = 0.9
_MOST_OF_IT = 0.7
_FEWEST_TO_TURN = 3  # lines; fewer on their side may be the labels of a chart
_OCR_SCRIPTS = ("LATIN", "CJK", "HIRAGANA", "KATAKANA")


@dataclass(frozen=True)
class LaidOut:
    markdown: str = ""
    turn: int = 0  # degrees anticlockwise
    is_table: bool = False
    error: str | None = None  # why part of the page may be missing
    unread: Unread = None


def is_blank(media: MediaFile, page: int) -> bool:
    if media.text(page).strip() and not _layer(media, page).hidden:
        return False
    picture = ocr.page_picture(media, page, _GLANCE_PIXELS)
    ink = measure_ink(picture)
    return ink == "none" or (ink != "clear" and ocr.read_page(picture).is_blank)


class LayoutReader:
    """Thread-safe. `read` raises `InputError` for a bad page, and `OcrError`."""

    def __init__(self, limits: Limits) -> None:
        self._media = MediaReader(limits)
        self._lock = threading.Lock()
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def read(self, media: MediaFile, page: int) -> LaidOut:
        survey, layer = survey_page(media, page), _layer(media, page)
        reason = needs_ocr(survey)
        if not isinstance(media, PdfFile) or not layer.boxes or reason == "nonsense":
            picture = ocr.page_picture(media, page, _PIXELS)
            return self._from_scan(media, page, picture, ocr.read_page(picture))
        try:
            if layer.hidden:
                return self._from_scan_or_layer(media, page, survey, layer)
            if reason == "partial" or survey.picture_share >= LARGE_PICTURES:
                return self._from_both(media, page, layer, is_sparse=reason == "partial")
        except OcrError as error:
            laid_out = _from_layer(media, page, layer, [])
            return replace(laid_out, error=f"Only the text layer was read: {error}")
        return _from_layer(media, page, layer, [])

    def close(self) -> None:
        self._media.close()
        with self._lock:
            if self._folder:
                self._folder.cleanup()
            self._folder = None

    def _from_scan_or_layer(self, pdf: PdfFile, page: int, survey: Survey, layer: Layer) -> LaidOut:
        """Somebody's OCR is kept if ours confirms it, or cannot read as much."""
        picture = ocr.page_picture(pdf, page, _PIXELS)
        scan = ocr.read_page(picture)
        ours = " ".join(line.text for line in scan.lines)
        words, seen = re.findall(r"\w+", survey.text), set(re.findall(r"\w+", ours))
        confirmed = sum(word in seen for word in words) >= _AGREED * max(len(words), len(seen))
        letters = [unicodedata.name(c, "") for c in survey.text if c.isalpha()]
        legible = sum(name.startswith(_OCR_SCRIPTS) for name in letters) >= len(letters) / 2
        if confirmed or not legible or len(ours) < _MOST_OF_IT * len(" ".join(words)):
            return _from_layer(pdf, page, layer, [])
        return self._from_scan(pdf, page, picture, scan)

    def _from_both(self, pdf: PdfFile, page: int, layer: Layer, is_sparse: bool) -> LaidOut:
        picture = ocr.page_picture(pdf, page, _PIXELS).rotate(layer.turn, expand=True)
        rest = ocr.without(picture, layer.boxes)
        scan = ocr.read_page(rest)
        if scan.turn and len(scan.lines) >= min(_FEWEST_TO_TURN, len(layer.boxes) + 1):
            return self._from_turned_scan(pdf, page, layer, rest, scan, is_sparse)
        is_scan = is_sparse and len(scan.lines) > 2 * len(layer.boxes)
        kept = [line for line in scan.lines if is_scan or line.confidence >= _SURE]
        lines = [ReadLine(line.text, scan.on_page(line.box)) for line in kept]
        lines = [line for line in lines if is_sparse or is_centred_in(line.box, _BODY)]
        unread = scan.unread if is_scan or scan.unread == "most" else None
        # Beside ample text, most of a picture's writing is only some of the page's.
        unread = unread if is_sparse or not unread else "some"
        return replace(_from_layer(pdf, page, layer, lines), unread=unread)

    def _from_turned_scan(
        self, pdf: PdfFile, page: int, layer: Layer, rest: Image.Image, scan: Scan, is_body: bool
    ) -> LaidOut:
        """The scan and the page's own text lie different ways, so each is laid out alone."""
        scanned = self._from_scan(self._empty_pdf(pdf), 1, rest, scan)
        own = _from_layer(pdf, page, layer, [])
        body, other = (scanned, own) if is_body else (own, scanned)
        markdown = "\n\n".join(filter(None, (body.markdown, other.markdown)))
        turn = (layer.turn + scan.turn * is_body) % 360
        return replace(body, markdown=markdown, turn=turn, unread=scan.unread)

    def _from_scan(self, media: MediaFile, page: int, picture: Image.Image, scan: Scan) -> LaidOut:
        if not (scan.lines or media.text(page).strip()):  # which may be a comment
            return LaidOut(unread=scan.unread)
        upright = ImageOps.autocontrast(picture.rotate(scan.turn, expand=True), preserve_tone=True)
        pdf, number = (media, page) if isinstance(media, PdfFile) else (self._empty_pdf(media), 1)
        jpeg = io.BytesIO()
        upright.save(jpeg, "JPEG")
        lines = [ReadLine(line.text, as_fractions(line.box, *scan.size)) for line in scan.lines]
        function = _IN_WORKER + "analysis:analyse_picture"
        blocks = pdf.run(function, number, jpeg=jpeg.getvalue(), lines=lines)
        blocks = [checked_by_ocr(block, media, page, scan.turn) for block in blocks]
        laid_out = _laid_out(blocks, scan.turn, media.kind == "pdf" or _is_page_shaped(upright))
        return replace(laid_out, unread=scan.unread)

    def _empty_pdf(self, picture: MediaFile) -> PdfFile:
        """A worker's jobs are about a PDF, so a picture borrows one."""
        with self._lock:
            if self._folder is None:
                self._folder = tempfile.TemporaryDirectory(prefix="vlm-demo-")
            path = Path(self._folder.name) / "empty.pdf"
            if not path.exists():
                path.parent.mkdir(mode=0o700, exist_ok=True)  # the system may have tidied it away
                Image.new("L", (72, 72), "white").save(path)
        pdf = self._media.open(path, picture.name)
        assert isinstance(pdf, PdfFile)
        return pdf


def _layer(media: MediaFile, page: int) -> Layer:
    if isinstance(media, PdfFile):
        return media.run(_IN_WORKER + "sheets:survey_layer", page)
    return Layer()


def _from_layer(pdf: PdfFile, page: int, layer: Layer, added: list[ReadLine]) -> LaidOut:
    blocks = pdf.run(_IN_WORKER + "analysis:analyse_page", page, turn=layer.turn, lines=added)
    return _laid_out(blocks, layer.turn, True)


def _laid_out(blocks: list[Block], turn: int, is_page: bool) -> LaidOut:
    in_tables = sum(len(block.text) for block in blocks if block.kind == "table")
    is_table = in_tables > sum(len(block.text) for block in blocks) / 2
    return LaidOut(assemble(blocks, is_page), turn, is_table)


def _is_page_shaped(picture: Image.Image) -> bool:
    return _PAGE_SHAPES[0] <= picture.height / picture.width <= _PAGE_SHAPES[1]
