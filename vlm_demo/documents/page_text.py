"""What one page says: its text layer, OCR where that cannot be trusted, or both."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from vlm_demo.documents.ocr import Scan, Unread, scripts
from vlm_demo.media.file import Survey

# "missing": no text. "nonsense": text that is not what the page shows. "partial": some true
# text, such as a stamp, on a page whose body is a picture. "pictured": ample text, beside
# pictures that may hold more.
Reason = Literal["missing", "nonsense", "partial", "pictured"]

LARGE_PICTURES = 0.2  # of the page's area; they may be tables or text
_STAMP_CHARS = 400
_SCAN_SHARE = 0.3
_WHOLE_PAGE = 0.9  # the text must then lie on the picture, which is a backdrop or was read before
_LEAST_COVERED = 0.1  # of the body; about eight lines of ordinary print
_OUTLINED_TEXT_SHAPES = 150  # letters that were turned into curves
_MOST_UNMAPPED = 0.25
_FEWEST_TO_JUDGE = 30
_FEWEST_VOWELS = 0.22  # of the letters; languages in Latin script have a third or more
_FEWEST_COMMON = 0.33  # the eight commonest letters make half or more
_MOST_ODD = 0.3
_ODD_KINDS = {"Co", "Cn", "Cc", "Cs"}
_LATIN_WORD = re.compile("[a-z]{3,}")
_ACCENTED = re.compile("[\xa1-\xff]")
_LONGEST_LABEL = 12
_CONFIRMED_SHARE = 0.6


@dataclass(frozen=True)
class PageText:
    layer: str = ""
    label: str = ""  # the page number that the file declares
    reason: Reason | None = None  # why the page needs OCR
    comments: tuple[str, ...] = ()  # which end the layer
    is_scan_layer: bool = False
    ocr: str | None = None  # what OCR adds to the layer; None until it has run
    is_blank: bool = False  # by what OCR saw
    unread: Unread = None
    scripts_tried: tuple[str, ...] = ()  # on what is unread; installing another may help

    @classmethod
    def surveyed(cls, survey: Survey) -> "PageText":
        text, reason = survey.text.strip(), needs_ocr(survey)
        return cls(text, survey.label, reason, survey.comments, survey.is_scan_layer)

    def declared_number(self, page: int) -> str:
        """The file's own label for the page, if that is more than its place."""
        is_usable = len(self.label) <= _LONGEST_LABEL and re.fullmatch(r"[\w .-]+", self.label)
        return self.label if is_usable and self.label != str(page) else ""

    @property
    def awaits_ocr(self) -> bool:
        if self.unread:
            return self.scripts_tried != scripts()
        return self.reason is not None and self.ocr is None

    @property
    def is_textless(self) -> bool:
        """It has ink, such as a photo, but nothing to search."""
        return self.ocr is not None and not (self.text or self.is_blank or self.unread)

    @property
    def trusted_layer(self) -> str:
        return "" if self.reason == "nonsense" else self.layer

    @property
    def text(self) -> str:
        comments = () if self.trusted_layer else self.comments
        return "\n".join(filter(None, (self.trusted_layer, self.ocr, *comments)))

    def with_ocr(self, scan: Scan) -> "PageText":
        rows = [[line.text for line in row] for row in scan.rows()]
        if self.reason == "nonsense" and _confirms(_as_text(rows), self.layer):
            return replace(self, reason=None)  # part numbers, say, only look like nonsense
        known = _squeezed(self.trusted_layer)
        added = _as_text([text for text in row if _squeezed(text) not in known] for row in rows)
        # Beside a text layer, a doubtful line is more often a logo or a signature.
        is_missed = scan.unread == "most" if known else scan.unread is not None
        return replace(
            self,
            ocr=added,
            is_blank=scan.is_blank and not known,
            unread=scan.unread if is_missed else None,
            scripts_tried=scripts() if is_missed else (),
        )


def needs_ocr(survey: Survey) -> Reason | None:
    """Why the page needs OCR; None when its text layer will do, or the page is blank."""
    if survey.unmapped_share > _MOST_UNMAPPED or is_nonsense(survey.text):
        return "nonsense"
    if not survey.text.strip():
        return "missing" if survey.picture_share or survey.shapes else None
    is_drawn = survey.picture_share >= _SCAN_SHARE or survey.shapes >= _OUTLINED_TEXT_SHAPES
    is_stamp = len(survey.text) < _STAMP_CHARS
    if (is_drawn and is_stamp) or survey.text_share < _LEAST_COVERED:
        return "partial"
    return "pictured" if LARGE_PICTURES <= survey.picture_share < _WHOLE_PAGE else None


def is_nonsense(text: str) -> bool:
    """Whether the characters look like a font's own codes instead of a language."""
    characters = "".join(text.split())
    counts = Counter(characters)
    odd = sum(counts[c] for c in counts if c == "\ufffd" or unicodedata.category(c) in _ODD_KINDS)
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


def _as_text(rows: Iterable[list[str]]) -> str:
    return "\n".join("  ".join(row) for row in rows if row)


def _confirms(read: str, layer: str) -> bool:
    words, seen = re.findall(r"\w{3,}", layer.casefold()), _squeezed(read)
    return sum(word in seen for word in words) > _CONFIRMED_SHARE * len(words)


def _squeezed(text: str) -> str:
    return "".join(text.casefold().replace("~", "").split())
