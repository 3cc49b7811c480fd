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
        read = _as_text(lines)
        if self.reason == "nonsense" and _confirms(read, self.layer):
            return replace(self, reason=None)  # part numbers, say, only look like nonsense
        known = _squeezed(self.trusted_layer)
        return replace(self, ocr=_as_text([x for x in lines if _squeezed(x.text) not in known]))


def in_rows(lines: Sequence[Line]) -> list[list[Line]]:
    """Lines that stand side by side, as a table's cells do, go on one row from left to right."""
    rows: list[list[Line]] = []
    for line in lines:
        middle = (line.box[1] + line.box[3]) / 2
        if not (rows and rows[-1][-1].box[1] < middle < rows[-1][-1].box[3]):
            rows.append([])
        rows[-1].append(line)
    return [sorted(row, key=lambda line: line.box[0]) for row in rows]


def _as_text(lines: Sequence[Line]) -> str:
    return "\n".join("  ".join(line.text for line in row) for row in in_rows(lines))


def _confirms(read: str, layer: str) -> bool:
    words, seen = re.findall(r"\w{3,}", layer.casefold()), _squeezed(read)
    return sum(word in seen for word in words) > _CONFIRMED_SHARE * len(words)


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())
