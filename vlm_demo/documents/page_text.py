"""What one page says: its text layer, OCR, or both."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vlm_demo.documents.ocr import Line
from vlm_demo.documents.text_quality import Reason, Survey, needs_ocr

_CONFIRMED_SHARE = 0.6


@dataclass(frozen=True)
class PageText:
    layer: str = ""
    label: str = ""  # the page number that the file declares
    reason: Reason | None = None  # why the page needs OCR
    ocr: str | None = None  # what OCR adds to the layer; None until it has run

    @classmethod
    def surveyed(cls, survey: Survey) -> "PageText":
        return cls(survey.text.strip(), survey.label, needs_ocr(survey))

    @property
    def awaits_ocr(self) -> bool:
        return self.reason is not None and self.ocr is None

    @property
    def trusted_layer(self) -> str:
        return "" if self.reason == "nonsense" else self.layer

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.trusted_layer, self.ocr)))

    def with_ocr(self, lines: Sequence[Line]) -> "PageText":
        read = _rows(lines)
        if self.reason == "nonsense" and _confirms(read, self.layer):
            return replace(self, reason=None)  # part numbers, say, only look like nonsense
        known = _squeezed(self.trusted_layer)
        return replace(self, ocr=_rows([x for x in lines if _squeezed(x.text) not in known]))


def _rows(lines: Sequence[Line]) -> str:
    """Lines that stand side by side, as a table's cells do, go on one row."""
    text, previous = "", None
    for line in lines:
        if previous:
            middle = (line.box[1] + line.box[3]) / 2
            text += "  " if previous.box[1] < middle < previous.box[3] else "\n"
        text += line.text
        previous = line
    return text


def _confirms(read: str, layer: str) -> bool:
    words, seen = re.findall(r"\w{3,}", layer.casefold()), _squeezed(read)
    return sum(word in seen for word in words) > _CONFIRMED_SHARE * len(words)


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())
