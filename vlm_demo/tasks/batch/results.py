"""A run's rows as a file: JSONL, or a flat table in CSV, Excel or Parquet."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from vlm_demo.core.errors import InputError
from vlm_demo.media.disk import file_version
from vlm_demo.tasks.batch.cells import ABSENT, listed, native, safe_cell, text_of
from vlm_demo.tasks.batch.datasets import Locate
from vlm_demo.tasks.batch.finding import is_picture
from vlm_demo.tasks.batch.lines import RESERVED, details_of, others_of, own, with_details
from vlm_demo.tasks.batch.parquet import IMAGE, write_parquet
from vlm_demo.tasks.batch.tables import Table
from vlm_demo.tasks.batch.workbooks import write_workbook
from vlm_demo.tasks.resumable import Record, replacing

Rows = Callable[[], Iterable[Record]]  # gives them afresh each time

_JOINED = " | "
_REASONING = ("direct", "chain", "summary", "agree")
_CHECKS = ("confidence", "reasons", "evidence", "found_pages")
_COSTS = ("pages", "model", "seconds", "prompt_tokens", "completion_tokens")
_ASPECTS = ("value", "text", "page", "box", "confidence", "expected", "score")  # of a field
_TOKENS = _COSTS[-2:]


@dataclass(frozen=True)
class Format:
    name: str  # of the file
    columns: Sequence[str] = ()  # unless it is JSONL
    locate: Locate | None = None  # for the pictures that Parquet embeds
    is_flat: bool = False  # the rows are not a run's, and have a value for each column as they are

    def __post_init__(self) -> None:
        if self.suffix in (".xls", ".xlsm", ".ods", ".zip"):
            advice = "give a name that ends in .csv, .xlsx, .jsonl or .parquet"
            raise InputError(f"{self.name} cannot be written; {advice}.")

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix.lower()

    @property
    def has_lines(self) -> bool:
        """Whether a row can be added to its end."""
        return self.suffix not in (".xlsx", ".parquet")

    def write(self, file: BinaryIO, rows: Rows) -> None:
        if self.suffix == ".xlsx":
            write_workbook(file, self.columns, map(self._values, rows()))
        elif self.suffix == ".parquet":
            most = max((len(self._pictures(row)) for row in rows()), default=0)
            features = {"images": [IMAGE]} if most > 1 else {"image": IMAGE} if most else {}

            def with_pictures() -> Iterator[Record]:
                return (self.cells(r) | dict.fromkeys(features, self._pictures(r)) for r in rows())

            write_parquet(file, self.columns, with_pictures, features)
        else:
            file.writelines(self.lines(rows()))

    def lines(self, rows: Iterable[Record]) -> Iterator[bytes]:
        if self.suffix in (".csv", ".tsv"):
            yield codecs.BOM_UTF8 + self._delimited(self.columns)  # or Excel garbles accents
        yield from map(self.line, rows)

    def line(self, row: Record) -> bytes:
        if self.suffix in (".csv", ".tsv"):
            return self._delimited(self._values(row))
        text = json.dumps(row, ensure_ascii=False)
        # Some readers end a line at these too.
        text = re.sub("[\x85\u2028\u2029]", lambda found: json.dumps(found[0])[1:-1], text)
        return f"{text}\n".encode(errors="replace")

    def cells(self, row: Record) -> Record:
        details, files = details_of(row), row.get("files", [])
        cells = row | (own(row, "usage") or {}) | {"file": _JOINED.join(files)}
        cells |= {key: _JOINED.join(own(row, key) or ()) for key in ("files", "notes", "reasons")}
        pages = own(row, "pages") or ()
        cells["pages"] = ", ".join(
            f"{p['file']} " * (len(files) > 1) + f"{p['page']}" for p in pages
        )
        for name, detail in details.items():
            known = {"score": row.get("field_scores", {}).get(name)}
            if name in row.get("field_labels", ()):
                known["expected"] = (
                    ABSENT if (label := row["field_labels"][name]) is None else label
                )
            cells[name] = row.get(name)
            cells |= {f"{name} ({aspect})": value for aspect, value in (detail | known).items()}
        return cells

    def _values(self, row: Record) -> list[Any]:
        return list(map((row if self.is_flat else self.cells(row)).get, self.columns))

    def _delimited(self, values: Iterable[object]) -> bytes:
        text, delimiter = io.StringIO(), "," if self.suffix == ".csv" else "\t"
        csv.writer(text, delimiter=delimiter).writerow(map(safe_cell, values))
        return text.getvalue().encode(errors="replace")

    def _pictures(self, row: Record) -> dict[str, Path]:
        found = {}
        for name in filter(is_picture, () if row.get("error") else row["files"]):
            with suppress(InputError):  # a file that is done may have been cleared away
                if self.locate:
                    found[name] = file_version(self.locate(name), name).path
        return found


def first_columns(fields: Sequence[str], is_reasoned: bool, is_scored: bool) -> list[str]:
    """All that the first releases wrote, whose files keep them."""
    answers = fields or ("files", "question", "predict", "label", *_REASONING * is_reasoned)
    scores = ("score", *["direct_score"] * is_reasoned) * is_scored
    return ["id", *answers, *scores, "error", "notes"]


def columns_for(rows: Iterable[Record]) -> list[str]:
    """The answers first, then the user's own columns, then sources and costs."""
    fields, others, keys = dict[str, Any](), dict[str, Any](), set[str]()
    for row in rows:
        fields |= details_of(row)
        others |= others_of(row)
        keys.update(key for key, value in row.items() if value or key == "direct_answer")
    is_scored = ("field_labels" if fields else "label") in keys
    columns = first_columns(list(fields), "direct_answer" in keys, is_scored)
    aspects = _ASPECTS if is_scored else _ASPECTS[:-2]
    if fields:
        columns[1:1] = ["file", *(key for key in ("question", "label") if key in keys)]
        more = [f"{name} ({aspect})" for name in fields for aspect in aspects]
    else:
        more = [*["labels"] * ("labels" in keys), *["metric"] * is_scored, *_CHECKS]
    return list(dict.fromkeys([*columns, *others, *more, *_COSTS]))


def write_rows(rows: Rows, path: Path, locate: Locate | None = None) -> None:
    form = Format(path.name, columns_for(rows()), locate)
    with replacing(path) as file:
        form.write(file, rows)


def read_rows(path: Path, name: str = "") -> Iterator[Record]:
    """As JSONL has them, from any output of any release, and from LlamaFactory's."""
    name = name or str(path)
    for number, record in enumerate(Table(path, name).records(), 1):
        if isinstance(record, InputError):
            raise record
        if not isinstance(record, dict) or not (
            "predict" in record or {"id", "error"} <= {*record}
        ):
            raise InputError(f'{name} is not the output of a run: row {number} has no "predict".')
        is_flat = isinstance(record.get("notes"), str)
        # pandas gives every row every key.
        given = {key: v for key, v in record.items() if v is not None or key not in RESERVED}
        row = {"id": number, "question": "", "files": []} | native(given)
        row = _nested(row) if is_flat else row
        texts = {key: record.get(key, row.get(key)) for key in ("predict", "label")}
        yield row | {key: text_of(text) for key, text in texts.items()}


def _nested(cells: Record) -> Record:
    names, mark = list(cells)[3:], " (confidence)"  # after those that every row is given
    fields = [name.removesuffix(mark) for name in names if name.endswith(mark)]
    if "predict" in cells:
        fields = []
    elif not fields:
        fields = names[: names.index("error")]  # the first releases named a folder's file by its id
        cells = cells | {"files": [] if str(cells["id"]).isdecimal() else cells["id"]}
    aspects = {f"{name} ({aspect})" for name in fields for aspect in _ASPECTS}
    dropped = {*aspects, *_TOKENS, *_CHECKS, "file", "pages", "image", "images"}
    given = {key: value for key, value in cells.items() if value not in ("", None)}
    row: Record = {"question": "", "files": []}
    row |= {key: value for key, value in given.items() if key not in dropped}
    ours = {key: value for key, value in given.items() if key not in fields}
    ours["files"] = ours.get("files") or given.get("file")
    row |= {k: str(ours[k]).split(_JOINED) for k in ("files", "notes", "reasons") if ours.get(k)}
    row |= {k: native(listed(ours[k])) for k in ("labels", "evidence", "found_pages") if k in ours}
    row |= {key: ours[key] for key in ["confidence"] if key in ours}
    row |= {key: _number(ours[key]) for key in ["seconds"] if key in ours}
    if _TOKENS[0] in ours:
        row["usage"] = {key: _number(ours.get(key)) for key in _TOKENS}
    options = dict(re.findall(r"^([A-Z])\. (.+)$", str(row["question"]), re.MULTILINE))
    row |= {"options": options} if {"A", "B"} <= options.keys() else {}
    details = {}
    for name in fields:
        found = {aspect: given.get(f"{name} ({aspect})") for aspect in _ASPECTS}
        row[name], label, score = given.get(name), found.pop("expected"), found.pop("score")
        found |= {"page": _number(found["page"]), "box": native(listed(found["box"])) or None}
        details[name] = found if found["confidence"] else {"value": row[name]}
        if label is not None:
            row.setdefault("field_labels", {})[name] = None if label == ABSENT else label
        if score is not None:
            row.setdefault("field_scores", {})[name] = _number(score)
    return with_details(row, details) if details else row


def _number(cell: object) -> float | None:
    with suppress(ValueError):  # a spreadsheet may have saved it again, with a decimal comma
        return float(str(cell).replace(",", "."))
    return None
