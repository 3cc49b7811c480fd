"""Fields, labels and the user's own columns, in every format, out and back in again."""

import csv
import json
import os
import re
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from openpyxl import load_workbook
from PIL import Image

from tests.support.fake_server import fake_server, says
from tests.support.files import write_pdf
from tests.support.scripted import prompt_of
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import FileStore
from vlm_demo.prompt.files import Files
from vlm_demo.tasks.batch.exports import FORMS, export_dataset
from vlm_demo.tasks.batch.finding import open_dataset
from vlm_demo.tasks.batch.results import read_rows
from vlm_demo.tasks.extract.fields import parse_fields

FORMATS = ["jsonl", "csv", "xlsx", "parquet"]
FIELDS = "vendor,date:date,total:money"
INVOICES = {"a": ("Acme", "03/04/2021", "12.50"), "b": ("Bolt", "25/04/2021", "7.00")}


def write_invoice(name, vendor, day, total):
    write_pdf(Path(f"set/{name}.pdf"), [f"{vendor}\nInvoice date: {day}\nTotal due: {total}"])


def read_invoice(prompt):
    known = [*INVOICES.values(), ("Cork", "04/25/2021", "1.00")]
    values = next(each for each in known if each[0] in prompt)
    return json.dumps(dict(zip(("vendor", "date", "total"), values, strict=True)))


@pytest.fixture
def batch(command, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    for name, values in INVOICES.items():
        write_invoice(name, *values)
    Image.new("RGB", (64, 48), "red").save("red.png")
    Path("labels.csv").write_text(
        "file,vendor,date,total,shop\nset/a.pdf,ACME,2021-04-03,12.5,=x\nset/b.pdf,Bolt,,8,007\n"
    )
    model.script = lambda r: read_invoice(prompt_of(r)) if r.sampling.json_schema else "Red"

    def run(dataset, out, *flags):
        model.requests.clear()
        return command("batch", dataset, "--out", out, "--model", "smolvlm-256m", *flags)

    return run


def rows_of(name):
    return list(read_rows(Path(name)))


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_table_of_documents_is_scored_by_its_own_columns_and_keeps_the_rest(batch, suffix):
    result = batch("labels.csv", f"out.{suffix}", "--fields", FIELDS, "--json")
    assert json.loads(result.out)["fields"] == {"vendor": 100, "date": 50, "total": 50}
    first, second = rows_of(f"out.{suffix}")
    assert (first["files"], first["shop"], second["shop"]) == (["set/a.pdf"], "=x", "007")
    assert (first["date"], float(first["total"])) == ("2021-04-03", 12.5)  # as the later one shows
    assert (first["details"]["date"]["text"], first["details"]["date"]["page"]) == ("03/04/2021", 1)
    assert len(first["details"]["total"]["box"]) == 4
    assert second["field_scores"] == {"vendor": 100, "date": 0, "total": 0}
    assert second["field_labels"]["date"] is None
    if suffix == "xlsx":
        sheet = load_workbook("out.xlsx").active
        cells = {name.value: cell for name, cell in zip(sheet[1], sheet[2], strict=True)}
        assert (cells["shop"].data_type, cells["total"].value) == ("s", 12.5)
    if suffix == "csv":
        row = next(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
        assert (row["file"], row["shop"]) == ("set/a.pdf", "'=x")


@pytest.mark.parametrize("out", ["out.csv", "out.xlsx"])
def test_a_file_added_to_a_finished_folder_runs_alone(batch, model, out):
    batch("set", out, "--fields", FIELDS)
    write_invoice("aa", "Cork", "04/25/2021", "1.00")
    assert (batch("set", out, "--fields", FIELDS).status, len(model.requests)) == (0, 1)
    rows = rows_of(out)
    assert [row["vendor"] for row in rows] == ["Acme", "Cork", "Bolt"]
    assert rows[0]["details"]["date"]["confidence"] == "low"  # the others now disagree

    result = batch("set", out, "--fields", FIELDS, "--labels", "labels.csv", "--json")
    assert (json.loads(result.out)["fields"]["vendor"], model.requests) == (100, [])
    assert [row.get("shop") for row in rows_of(out)] == ["=x", None, "007"]

    Path("set/aa.pdf").unlink()
    before, result = Path(out).read_bytes(), batch("set", out, "--fields", FIELDS)
    assert ("row aa.pdf is gone" in result.err, Path(out).read_bytes()) == (True, before)


def test_a_zip_and_a_schema_run_through_a_server_where_a_bad_file_fails_alone(command, batch):
    Path("set/bad.pdf").write_text("%PDF-1.7 and no more")
    shutil.make_archive("set", "zip", "set")
    types = {"vendor": "string", "date": "string", "total": "number"}
    Path("s.json").write_text(
        json.dumps({"properties": {n: {"type": t} for n, t in types.items()}})
    )
    with fake_server() as server:
        server.replies = [lambda body: says(read_invoice(json.dumps(body["messages"])))]
        result = command("batch", "set.zip", "--schema", "s.json", "--server", server.url)
    rows = rows_of("generated_predictions.jsonl")
    assert (result.status, [row["total"] for row in rows]) == (2, [12.5, 7, None])
    assert "bad.pdf" in rows[2]["error"]


def test_a_field_may_have_the_name_of_one_of_our_columns(batch, model):
    values = dict.fromkeys(["model", "details", "expected", "habits"], "Acme")
    values |= {"score": "12.50", "pages": None}
    model.script = lambda request: json.dumps(values)
    Path("t.csv").write_text("file,model,score\nset/a.pdf,Acme,9\n")
    for out in ("out.jsonl", "out.csv"):
        assert "50.00" in batch("t.csv", out, "--fields", ",".join(values)).out
        [row] = rows_of(out)
        assert {name: row[name] for name in values} == values
        assert row["field_details"]["details"]["page"] == 1


def test_a_row_names_its_pages_and_search_is_scored_on_the_others(batch, model):
    write_pdf(Path("long.pdf"), ["The barn is red."] * 4 + ["Zebras graze."])
    ask = {"pdf": "long.pdf", "question": "What do zebras do?", "ground_truth": "red"}
    more = [{"pages": "4"}, {"evidence_pages": [5]}, {"evidence_page": 2}]
    Path("t.jsonl").write_text("\n".join(json.dumps(ask | {"split": 0.5} | m) for m in more))
    report = json.loads(batch("t.jsonl", "out.jsonl", "--json", "--metric", "contains").out)
    first = rows_of("out.jsonl")[0]
    assert (first["pages"], first["split"]) == ([{"file": "long.pdf", "page": 4}], 0.5)
    assert (first["score"], first["usage"]["completion_tokens"]) == (100, 1)
    assert report["search"] == {"rows": 2, "top_1": 50, "top_3": 50}


def test_a_row_has_the_evidence_and_confidence_that_ask_gives(batch, command):
    batch("set/a.pdf", "out.jsonl", "-q", "What is the total due?")
    asked = command("ask", "set/a.pdf", "-q", "What is the total due?", "--json")
    [row], answer = rows_of("out.jsonl"), json.loads(asked.out)
    for key in ("confidence", "reasons", "evidence", "pages", "usage"):
        assert row[key] == answer[key]


def test_a_corrected_label_is_scored_without_asking_again(batch, model):
    Path("t.csv").write_text("image,question,truthful\nred.png,Colour?,red\n")
    assert "Nothing is scored" in batch("t.csv", "out.csv").err
    Path("t.csv").write_text("image,question,answer\nred.png,New?,blue\nred.png,Colour?,red\n")
    assert (batch("t.csv", "out.csv").status, len(model.requests)) == (0, 1)
    assert [(row["id"], row["score"]) for row in rows_of("out.csv")] == [
        ("1", "0.0"),
        ("2", "100.0"),
    ]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_kill_at_any_write_loses_and_doubles_nothing(batch, model, monkeypatch, suffix):
    out, moments = f"out.{suffix}", []

    def run(*numbers):
        Path("t.csv").write_text("question\n" + "".join(f"Q{n}\n" for n in numbers))
        return batch("t.csv", out)

    def photograph(descriptor):
        moments.append({path: path.read_bytes() for path in Path().glob(f"{out}*")})

    model.script = lambda request: prompt_of(request)[-2:]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", photograph)
        run(2, 3)
        run(1, 2, 3, 4)
    for moment in (each for each in moments if each[Path(out)]):  # an empty file starts afresh
        for path, content in moment.items():
            path.write_bytes(content)
        done = set(re.findall(rb'"predict": "(Q\d)', moment[Path(f"{out}.vlm-demo")]))
        assert (run(1, 2, 3, 4).status, len(model.requests)) == (0, 4 - len(done))
        assert [(str(row["id"]), row["predict"]) for row in rows_of(out)] == [
            (n, f"Q{n}") for n in "1234"
        ]


def test_a_workbook_that_was_edited_is_not_overwritten(batch):
    batch("red.png", "out.xlsx", "-q", "Colour?")
    book = load_workbook("out.xlsx")
    book.active["D2"] = "Crimson"
    book.save("out.xlsx")
    assert "was changed" in batch("red.png", "out.xlsx", "-q", "Colour?").err
    assert rows_of("out.xlsx")[0]["predict"] == "Crimson"


def test_parquet_results_embed_their_pictures_as_the_hub_does(batch):
    batch("red.png", "out.parquet", "-q", "Colour?")
    table = pq.read_table("out.parquet")
    assert table["image"].to_pylist() == [
        {"bytes": Path("red.png").read_bytes(), "path": "red.png"}
    ]
    assert b'"image": {"_type": "Image"}' in table.schema.metadata[b"huggingface"]


def exported(table, form, fields=()):
    path, files = Path(f"export{FORMS[form][1]}"), Files(FileStore(None), Limits())
    dataset = open_dataset(table, None, "" if fields else None, fields)
    try:
        return path, export_dataset(dataset, form, path, SimpleNamespace(files=files))
    finally:
        files.close()


@pytest.mark.parametrize("form", FORMS)
def test_an_export_of_questions_asks_the_same_as_its_dataset(batch, model, form):
    write_pdf(Path("two.pdf"), ["First", "Second"])
    rows = [
        {"image": "red.png", "question": "=Colour?", "answers": ["Red", "007"], "split": "a"},
        {"image": ["red.png"], "question": "And?", "history": [["Hi", "Yo"]], "answer": "+1"},
        {"image": "red.png", "question": "Which?", "A": "Red", "B": "Blue", "answer": "A"},
        {"pdf": "two.pdf", "question": "What?", "pages": 2, "answer": "Red", "system": "Be brief"},
        {"image": "gone.png", "question": "Lost?", "answer": "Yes"},
    ]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    batch("t.jsonl", "before.jsonl", "--max-samples", 4)
    path, [note] = exported("t.jsonl", form)
    for name in ("red.png", "two.pdf"):
        Path(name).unlink()
    assert (batch(path, "after.jsonl").status, "Row 5: gone.png does not" in note) == (0, True)
    before, after = rows_of("before.jsonl"), rows_of("after.jsonl")
    same = ["question", "label"] + ["prompt", "score", "labels", "split"] * (form != "llamafactory")
    for key in same:
        assert [row.get(key) or None for row in after] == [row.get(key) or None for row in before]
    if form == "llamafactory":
        zipfile.ZipFile(path).extractall("data")
        assert batch("dataset", "named.jsonl").status == 0
        assert rows_of("named.jsonl")[3]["files"] == ["files/two-2.png"]
        assert rows_of("named.jsonl")[1]["prompt"] == before[1]["prompt"]


@pytest.mark.parametrize("form", FORMS)
def test_an_export_of_fields_keeps_absent_apart_from_unlabelled(batch, form):
    labels = [{"vendor": "Acme", "total": 12.5}, {"date": None}]
    rows = ({"file": f"set/{name}.pdf"} | each for name, each in zip("ab", labels, strict=True))
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    path, _ = exported("t.jsonl", form, parse_fields(FIELDS))
    shutil.rmtree("set")
    if form == "llamafactory":
        batch(path, "out.jsonl")
        assert [json.loads(row["label"]) for row in rows_of("out.jsonl")] == labels
    else:
        batch(path, "out.jsonl", "--fields", FIELDS)
        scores = [row["field_scores"] for row in rows_of("out.jsonl")]
        assert scores == [{"vendor": 100, "total": 100}, {"date": 0}]
