"""What one page says: its text layer, OCR, or both."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from vlm_demo.documents.ocr import Scan, Unread, scripts
from vlm_demo.documents.text_quality import Reason, Survey, needs_ocr

_CONFIRMED_SHARE = 0.6


@dataclass(frozen=True)
class PageText:
    layer: str = ""
    label: str = ""  # the page number that the file declares
    reason: Reason | None = None  # why the page needs OCR
    comments: tuple[str, ...] = ()  # which end the layer
    ocr: str | None = None  # what OCR adds to the layer; None until it has run
    is_blank: bool = False  # by what OCR saw
    unread: Unread = None
    scripts_tried: tuple[str, ...] = ()  # on what is unread; installing another may help

    @classmethod
    def surveyed(cls, survey: Survey) -> "PageText":
        return cls(survey.text.strip(), survey.label, needs_ocr(survey), survey.comments)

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


def _as_text(rows: Iterable[list[str]]) -> str:
    return "\n".join("  ".join(row) for row in rows if row)


def _confirms(read: str, layer: str) -> bool:
    words, seen = re.findall(r"\w{3,}", layer.casefold()), _squeezed(read)
    return sum(word in seen for word in words) > _CONFIRMED_SHARE * len(words)


def _squeezed(text: str) -> str:
    return "".join(text.casefold().replace("~", "").split())
