"""Workbooks, Parquet, zips and tables of labels."""

import json
import os
import tempfile
import zipfile
from datetime import date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook, drawing
from PIL import Image

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.tasks.batch.finding import open_dataset, uploaded_dataset
from vlm_demo.tasks.batch.lines import Marking, blank
from vlm_demo.tasks.batch.packed import Unpacked
from vlm_demo.tasks.extract.fields import Field, parse_fields

ITEMS = Field("x", "table", columns=parse_fields("name,amount:money"))
PENS = [{"name": "Pen", "amount": 1.5}, {"name": "Ink", "amount": 2}]


def opened(path, question=None, fields="", **more):
    return open_dataset(str(path), None, question, parse_fields(fields) if fields else (), **more)


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_a_workbooks_cells_are_read_as_they_are_shown(tmp_path):
    cells = [
        (42, "00000", "00042"),
        ("007", "@", "007"),
        (1234567, "000\\-0000", "123-4567"),
        (1250, "#,##0", "1250"),
        (21.2, '"$"#,##0.00_)', "21.20"),
        (1.256, "0.0", "1.256"),
        (0.1 + 0.2, "General", "0.3"),
        (0.255, "0%", "25.5%"),
        (123456789012345, "General", "123456789012345"),
        (date(2021, 4, 3), "mm/dd/yy", "2021-04-03"),
        (datetime(2021, 4, 3, 9, 30), "d/m/yy h:mm", "2021-04-03 09:30:00"),
        ("=1+1", "General", "=1+1"),
    ]
    book = Workbook()
    for row in (["Quiz"], [], [None, "Question", "Answer"]):
        book.active.append(row)
    for value, form, _ in cells:
        book.active.append([None, "Q", value, "a note in the margin"])
        book.active.cell(book.active.max_row, 3).number_format = form
    book.save(tmp_path / "a.xlsx")
    assert [row.labels for row in opened(tmp_path / "a.xlsx").rows()] == [(c[2],) for c in cells]


def test_each_shown_sheet_with_the_tables_columns_is_read(tmp_path):
    book = Workbook()
    book.active.append(["File"])
    for title in ("May", "Old", "June"):
        book.create_sheet(title).append(["image", "question"])
        book[title].append(["a.png", f"{title}?"])
    book["Old"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    dataset = opened(tmp_path / "a.xlsx")
    assert [(row.question, row.others["sheet"]) for row in dataset.rows()] == [
        ("May?", "May"),
        ("June?", "June"),
    ]
    assert "read May, June. Passed over Sheet, Old" in dataset.survey()[1][0]


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    book = Workbook()
    for row in (["question", "image"], ["Q", "a.png"], ["R"], [], ["S"]):
        book.active.append(row)
    book.active.merge_cells("B2:B4")
    book.save(tmp_path / "a.xlsx")
    assert [row.files for row in opened(tmp_path / "a.xlsx").rows()] == [["a.png"], ["a.png"], []]


def test_a_row_whose_picture_lies_in_the_workbook_is_not_asked_without_it(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    book = Workbook()
    for row in (["image", "question"], [None, "Q"], ["#VALUE!", "R"], ["a.png", "S"]):
        book.active.append(row)
    book.active.add_image(drawing.image.Image(tmp_path / "a.png"), "A2")
    book.save(tmp_path / "a.xlsx")
    rows = opened(tmp_path / "a.xlsx").rows()
    assert ["pictures inside" in row.problem for row in rows] == [True, True, False]


def test_a_parquet_row_that_nobody_has_labelled_is_not_scored(tmp_path):
    columns = {"file": [1, 2], "total": [5, None], "tax": [None, None]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    rows = opened(tmp_path / "a.parquet", "", "total,tax").rows()
    assert [(r.files, r.expected) for r in rows] == [
        (["1"], {"total": 5, "tax": None}),
        (["2"], {}),
    ]


def test_parquet_gives_its_embedded_pictures_and_its_classes_by_name(tmp_path):
    pictures = [(b"one", "a.png"), (b"two", "a.png"), (b"three", None), (None, "beside.png")]
    columns = {
        "image": [{"bytes": data, "path": name} for data, name in pictures],
        "label": [1, 0, 1, -1],
        "pages": [2.0, None, float("nan"), 3.0],
        "day": [datetime(2021, 4, 3)] * 4,
    }
    features = '{"info": {"features": {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}}}'
    pq.write_table(pa.table(columns, metadata={"huggingface": features}), tmp_path / "a.parquet")
    (tmp_path / "beside.png").write_bytes(b"four")
    dataset = opened(tmp_path / "a.parquet", "What?")
    rows = list(dataset.rows())
    held = [dataset.locate(row.files[0]).read_bytes() for row in rows]
    assert held == [b"one", b"two", b"three", b"four"]
    assert [row.labels for row in rows] == [("dog",), ("cat",), ("dog",), ()]
    assert [row.pages for row in rows] == [{"a.png": "2"}, {}, {}, {"beside.png": "3"}]
    assert rows[0].others["day"] == "2021-04-03"


def test_a_zip_gives_the_rows_of_its_folder(tmp_path):
    names = ["b.png", "a/z.pdf", "Ru\u0308ckgabe.png", "发票.jpg", "a\\y.png", "notes.docx"]
    junk = ["__MACOSX/._b.png", "a/.DS_Store", "empty/", "../out.png", "/root.png", "C:\\c.png"]
    dataset = opened(zipped(tmp_path / "a.zip", {name: name for name in names + junk}), "Q")
    assert dataset.files == ["Rückgabe.png", "b.png", "发票.jpg", "a/y.png", "a/z.pdf"]
    assert dataset.locate("a/z.pdf").read_text() == "a/z.pdf"
    assert "notes.docx" in dataset.notes[0]
    assert "../out.png and 2 more: its path leads out" in dataset.notes[1]
    assert list(tmp_path.iterdir()) == [tmp_path / "a.zip"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_name_is_read_from_a_zip_that_does_not_declare_its_encoding(tmp_path, encoding):
    name = "café.png".encode(encoding)
    path = zipped(tmp_path / "a.zip", {"x" * len(name): "1"})
    path.write_bytes(path.read_bytes().replace(b"x" * len(name), name))
    assert opened(path, "Q").files == ["café.png"]


def test_a_zip_is_held_to_its_limits_and_a_bad_file_fails_alone(tmp_path):
    path = zipped(tmp_path / "a.zip", {"big.png": "x" * 3000, "bad.png": "sound", "ok.png": "1"})
    path.write_bytes(path.read_bytes().replace(b"sound", b"wrong"))
    for limits, cause in ((Limits(zip_files=2), "2 files"), (Limits(zip_mb=0.002), "0.002 MB")):
        with pytest.raises(InputError, match=f"limit of {cause}"):
            opened(path, "Q", limits=limits)
    dataset = opened(path, "Q", limits=Limits(file_mb=0.001))
    for name, cause in (("big.png", "over the limit"), ("bad.png", "damaged")):
        with pytest.raises(InputError, match=cause):
            dataset.locate(name)
    assert dataset.locate("ok.png").read_text() == "1"


def test_what_a_killed_run_unpacked_is_cleared_but_not_what_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    live, left = Unpacked(), tmp_path / "vlm-demo-unpacked-left"
    kept = live.take_out("a", lambda file: file.write(b"1"))
    left.mkdir()
    for folder in (left, kept.parent):
        os.utime(folder, (0, 0))
    Unpacked().take_out("a", lambda file: None)
    assert (kept.exists(), left.exists()) == (True, False)


@pytest.mark.parametrize("is_inside", [False, True])
def test_uploaded_labels_find_their_documents_in_a_zip_and_the_rest_still_run(tmp_path, is_inside):
    members = {name: name for name in ("set/may/1.png", "set/june/1.png", "set/2.png")}
    (tmp_path / "t").write_text("file,total\njune/1.png,5\nmay/1.png,6\n")
    members |= {"set/t.csv": (tmp_path / "t").read_text()} if is_inside else {}
    tables = {} if is_inside else {"t.csv": tmp_path / "t"}
    tables["set.zip"] = zipped(tmp_path / "z", members)
    dataset = uploaded_dataset(tables, {}, "", parse_fields("total"))
    assert [(dataset.locate(row.files[0]).read_text(), row.expected) for row in dataset.rows()] == [
        ("set/june/1.png", {"total": "5"}),
        ("set/may/1.png", {"total": "6"}),
        ("set/2.png", {}),
    ]


def test_a_blank_label_means_absent_unless_its_row_was_never_filled_in(tmp_path):
    (tmp_path / "t.csv").write_text("File;Due Date;total\na;;5\nb;;\nc;?;null\n")
    dataset = opened(tmp_path / "t.csv", "", "due_date,total,tax")
    assert [row.expected for row in dataset.rows()] == [
        {"due_date": None, "total": "5"},
        {},
        {"total": None},
    ]
    assert dataset.survey()[1] == [
        "The table has no column of labels for tax.",
        "The table has labels for 2 of the 3 rows.",
    ]


def test_a_label_that_is_not_of_its_fields_type_is_pointed_out(tmp_path):
    (tmp_path / "t.csv").write_text("file,due\na,2021-04-03\nb,#REF!\n")
    [note] = opened(tmp_path / "t.csv", "", "due:date").survey()[1]
    assert note.startswith("The due of row 2, '#REF!', is not of the type date")


@pytest.mark.parametrize(
    ("field", "label", "value", "score"),
    [
        ("x:date", "44289", '"2021-04-03"', 100),
        ("x", "44289", '"2021-04-03"', 100),
        ("x", "44289", '"44289"', 100),
        ("x:date", "44290", '"2021-04-03"', 0),
        ("x:date", "1617408000000", '"2021-04-03"', 100),
        ("x:money", '"1,2505E+03"', "1250.5", 100),
        ("x:money", '"n/a"', "null", 100),
        ("x:text", '"n/a"', "null", 0),
        ("x:text", '"1.23457E+11"', '"123456789012"', None),
        ("x:text", '"1001.0"', '"1001"', 100),
        ("x:text", "3.10", '"3.10"', 100),
        (ITEMS, json.dumps(str(PENS).replace("}, ", "}\n ")), json.dumps(PENS), 100),
        (ITEMS, '{"name": ["Pen", "Ink"], "amount": [1.5, 2]}', json.dumps(PENS), 100),
    ],
)
def test_a_label_that_a_program_has_respelled_means_the_same(tmp_path, field, label, value, score):
    (tmp_path / "t.jsonl").write_text(f'{{"file": "a.png", "x": {label}}}')
    fields = parse_fields(field) if isinstance(field, str) else (field,)
    dataset, marking = open_dataset(str(tmp_path / "t.jsonl"), None, "", fields), Marking(fields)
    details = {"x": {"value": json.loads(value), "text": value, "confidence": "high"}}
    line = marking.filled(blank(next(dataset.rows()), fields), details)
    assert marking.scored(line).get("score") == score
    assert ["lost digits" in note for note in dataset.survey()[1]] == [True] * (score is None)


@pytest.mark.parametrize(
    ("names", "labelled"),
    [
        ("a/1.png b/1.png", {"a/1.png": "0", "b/1.png": "1"}),
        ("C:\\scans\\B\\1.PNG 1.png c/1.png", {"b/1.png": "0"}),
        ("elsewhere/2.png", {"a/2.png": "0"}),
        ("2", {"a/2.png": "0"}),
    ],
)
def test_a_label_goes_to_the_one_document_that_its_name_can_mean(tmp_path, names, labelled):
    path = zipped(tmp_path / "a.zip", dict.fromkeys(["a/1.png", "a/2.png", "b/1.png"], ""))
    lines = (f"{name},{n}\n" for n, name in enumerate(names.split()))
    (tmp_path / "l.csv").write_text("file,total\n" + "".join(lines))
    rows = opened(path, "", "total", labels=tmp_path / "l.csv").rows()
    assert {row.id: row.expected["total"] for row in rows if row.expected} == labelled


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("total\n5\n", 'column "file"'),
        ("file,total\nb.png,5\n", "none of the documents"),
        ("file,total\na.png,5\na.png,6\n", "two rows for a.png"),
    ],
)
def test_labels_that_cannot_be_joined_are_refused(tmp_path, table, cause):
    (tmp_path / "l.csv").write_text(table)
    with pytest.raises(InputError, match=cause):
        opened(zipped(tmp_path / "a.zip", {"a.png": ""}), "", "total", labels=tmp_path / "l.csv")
