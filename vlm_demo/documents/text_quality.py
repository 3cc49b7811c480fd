"""Whether a page's text layer can be trusted, or the page needs OCR."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from vlm_demo.documents.words import Word, is_centred_in
from vlm_demo.media.file import MediaFile
from vlm_demo.media.pdf.file import PdfFile

# "missing": no text. "nonsense": text that is not what the page shows. "partial": some true
# text, such as a stamp, on a page whose body is a picture. "pictured": ample text, beside
# pictures that may hold more.
Reason = Literal["missing", "nonsense", "partial", "pictured"]

LARGE_PICTURES = 0.2  # of the page's area; they may be tables or text
_STAMP_CHARS = 400
_SCAN_SHARE = 0.3
_MOST_OF_THE_PAGE = 0.6
_WHOLE_PAGE = 0.9  # the text must then lie on the picture, which is a backdrop or was read before
_BODY = (0.1, 0.15, 0.9, 0.85)  # headers, footers and stamps stand outside it
_LEAST_COVERED = 0.1  # of the body; about eight lines of ordinary print
_WATERMARK_SIZE = 0.1  # of the page, in both directions
_OUTLINED_TEXT_SHAPES = 150  # letters that were turned into curves
_MOST_UNMAPPED = 0.25
_FEWEST_TO_JUDGE = 30
_FEWEST_VOWELS = 0.22  # of the letters; languages in Latin script have a third or more
_FEWEST_COMMON = 0.33  # the eight commonest letters make half or more
_MOST_ODD = 0.3
_ODD_CATEGORIES = {"Co", "Cn", "Cc", "Cs"}
_LATIN_WORD = re.compile("[a-z]{3,}")
_ACCENTED = re.compile("[\xa1-\xff]")


@dataclass(frozen=True)
class Survey:
    text: str
    unmapped_share: float = 0.0  # of the glyphs: those that have no Unicode value
    picture_share: float = 0.0  # of the page's area
    shapes: int = 0
    label: str = ""  # the page number that the file declares, such as "iv"
    text_share: float | None = None  # of the page's body; measured only on a page-sized picture
    comments: tuple[str, ...] = ()  # which end `text`, and are sound even if the rest is not


def survey_page(media: MediaFile, page: int) -> Survey:
    if not isinstance(media, PdfFile):
        return Survey(media.text(page), picture_share=1.0)
    survey: Survey = media.run("vlm_demo.documents.text_layer:survey", page)
    if survey.picture_share < _MOST_OF_THE_PAGE or len(survey.text) < _STAMP_CHARS:
        return survey
    words = media.run("vlm_demo.documents.text_layer:words", page)
    return replace(survey, text_share=_share_of_body(words))


def _share_of_body(words: Iterable[Word]) -> float:
    boxes = (word.box for word in words if is_centred_in(word.box, _BODY))
    sizes = ((right - left, bottom - top) for left, top, right, bottom in boxes)
    covered = sum(width * height for width, height in sizes if min(width, height) < _WATERMARK_SIZE)
    return covered / ((_BODY[2] - _BODY[0]) * (_BODY[3] - _BODY[1]))


def needs_ocr(survey: Survey) -> Reason | None:
    """Why the page needs OCR; None when its text layer will do, or the page is blank."""
    if survey.unmapped_share > _MOST_UNMAPPED or is_nonsense(survey.text):
        return "nonsense"
    if not survey.text.strip():
        return "missing" if survey.picture_share or survey.shapes else None
    if survey.text_share is not None and survey.text_share < _LEAST_COVERED:
        return "partial"
    is_drawn = survey.picture_share >= _SCAN_SHARE or survey.shapes >= _OUTLINED_TEXT_SHAPES
    if is_drawn and len(survey.text) < _STAMP_CHARS:
        return "partial"
    return "pictured" if LARGE_PICTURES <= survey.picture_share < _WHOLE_PAGE else None


def is_nonsense(text: str) -> bool:
    """Whether the characters look like a font's own codes instead of a language."""
    characters = "".join(text.split())
    odd = sum(c == "\ufffd" or unicodedata.category(c) in _ODD_CATEGORIES for c in characters)
    if odd > _MOST_ODD * len(characters):
        return True
    if len(characters) < _FEWEST_TO_JUDGE:
        return False
    if len(_ACCENTED.findall(characters)) > len(characters) / 2:
        return True  # another script's bytes, read as Western European
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.lower()))
    letters = "".join(_LATIN_WORD.findall(unaccented))
    if len(letters) < max(_FEWEST_TO_JUDGE, len(characters) / 2):
        return False  # mostly numbers, or another script
    vowels, common = (
        sum(map(letters.count, kind)) / len(letters) for kind in ("aeiouy", "aeinorst")
    )
    return vowels < _FEWEST_VOWELS or common < _FEWEST_COMMON
