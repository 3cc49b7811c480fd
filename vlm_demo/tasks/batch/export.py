"""Results as lines of JSONL, or of a CSV that a spreadsheet opens safely."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Protocol

from vlm_demo.core.errors import InputError
from vlm_demo.core.numbers import parse_number
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.scores import row_scores
from vlm_demo.tasks.resumable import Record

# Also after a semicolon, a tab or a line break, where a spreadsheet set to another list separator
# would start a cell. A dash and a space there is a bullet.
_FORMULA = re.compile(r'^(?=\s*[=+\-@＝＋－＠]|[\t\r])|(?<=[;\t\r\n])(?=[ "]*(?:[=+@]|-\S))')


class Format(Protocol):
    header: bytes

    def line(self, row: Record) -> bytes: ...


class JsonLines:
    header = b""

    def line(self, row: Record) -> bytes:
        text = json.dumps(row, ensure_ascii=False)
        # Some readers end a line at these too.
        text = re.sub("[\x85\u2028\u2029]", lambda found: json.dumps(found[0])[1:-1], text)
        return f"{text}\n".encode(errors="replace")


class Csv:
    def __init__(self, options: BatchOptions, delimiter: str, is_scored: bool) -> None:
        self._delimiter = delimiter
        reasoning = ("direct", "chain", "summary", "agree") if options.mode == "reason" else ()
        answers = options.fields or ("files", "question", "predict", "label", *reasoning)
        scores = ("score", *["direct_score"] * bool(reasoning)) if is_scored else ()
        self._columns = ("id", *answers, *scores, "error", "notes")
        self.header = codecs.BOM_UTF8 + self._cells(self._columns)  # or Excel garbles accents

    def line(self, row: Record) -> bytes:
        return self._cells(row.get(column) for column in self._columns)

    def _cells(self, values: Iterable[object]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter).writerow(map(safe_cell, values))
        return text.getvalue().encode(errors="replace")


def format_for(name: str, options: BatchOptions, is_scored: bool = False) -> Format:
    suffix = PurePath(name).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet"):
        raise InputError(f"{name} cannot be written; give a name that ends in .csv or .jsonl.")
    delimiter = {".csv": ",", ".tsv": "\t"}.get(suffix)
    return Csv(options, delimiter, is_scored) if delimiter else JsonLines()


def with_scores(row: Record, metric: str) -> Record:
    """From 0 to 100, so that a column's mean is the run's score."""
    scores = zip(("score", "direct_score"), row_scores(row, metric) or (), strict=False)
    return row | {name: round(100 * value, 2) for name, value in scores if value is not None}


def safe_cell(value: object) -> str:
    """An apostrophe goes before anything that could be a formula. A negative number stays."""
    if isinstance(value, list):
        value = " | ".join(map(str, value))
    text = "" if value is None else str(value).replace("\0", "")
    return text if text.startswith("-") and parse_number(text) else _FORMULA.sub("'", text)
