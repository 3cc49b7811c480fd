import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from vlm_demo.tasks.batch.results import write_rows

RELEASED = Path(__file__).with_name("released_batch")


@pytest.fixture
def report(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, **runs):
        for name, rows in runs.items():
            write_rows(lambda rows=rows: rows, Path(name.replace("_", ".")))
        names = [name.replace("_", ".") for name in runs]
        result = command("report", *names, *flags, "--out", "r.html", "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


def answers(marks, numbers=None):
    rows = enumerate(zip(numbers or range(len(marks)), marks, strict=True), 1)
    return [
        {"id": place, "question": f"Q{n}", "predict": f"{n}" if mark == "1" else "no"}
        | {"label": f"{n}", "files": [], "split": "ab"[n % 2]}
        for place, (n, mark) in rows
    ]


def documents(*marks):
    source = {"file": "a.png", "page": 1, "box": [0.1, 0.1, 0.5, 0.5], "confidence": "high"}
    rows = []
    for number, each in enumerate(marks):
        values = dict(zip("xyz", each, strict=True))
        rows.append(
            {"id": f"d{number}", "question": "", "files": ["a.png"], "predict": "{}", **values}
            | {"details": {name: {"value": v, "text": v, **source} for name, v in values.items()}}
            | {"field_labels": dict.fromkeys(values, "1")}
            | {"field_scores": {name: 100 * int(value) for name, value in values.items()}}
            | {"seconds": number, "usage": {"prompt_tokens": 90, "completion_tokens": 9}}
        )
    return rows


def test_two_runs_get_intervals_groups_and_an_exact_paired_test(report):
    found = report(a_jsonl=answers("0" * 9 + "111"), b_csv=answers("1" * 9 + "011"))
    first, [comparison] = found["runs"][0], found["comparisons"]
    assert (first["file"], first["rows"], first["accuracy"]) == ("a.jsonl", 12, 0.25)
    assert first["interval"] == [0.0889, 0.5323]
    assert first["by"] == {"split": {"a": 0.1667, "b": 0.3333}}
    assert (comparison["b"], comparison["better"], comparison["worse"]) == ("b.csv", 9, 1)
    assert comparison["p_value"] == pytest.approx(22 / 1024)
    assert "B is ahead by more than chance" in Path("r.html").read_text()


def test_questions_about_one_document_are_not_taken_for_independent(report):
    def about(marks, each):
        return [row | {"files": [f"{n // each}.pdf"]} for n, row in enumerate(answers(marks))]

    before, after = "0" * 10 + "1" * 20 + "0" * 30, "1" * 30 + "0" * 30
    found = report(a_jsonl=about(before, 10), b_jsonl=about(after, 10))
    [comparison] = found["comparisons"]
    assert comparison["p_value"] == pytest.approx(2 / 1024)
    assert comparison["documents"] == {"count": 6, "better": 1, "worse": 0, "p_value": 1}
    assert "could be chance" in comparison["verdict"]
    assert found["runs"][1]["interval"] == [0.1704, 0.8296]  # as for 5 rows, not 60
    found = report(a_jsonl=about(before, 60), b_jsonl=about(after, 60))
    assert "1 document, too few" in found["comparisons"][0]["verdict"]


def test_runs_without_labels_show_the_rows_that_they_answer_differently(report):
    first, second = ([row | {"label": ""} for row in answers(each)] for each in ("110", "100"))
    assert report(a_jsonl=first, b_csv=second)["comparisons"][0]["changed"] == ["2"]
    assert "Rows that changed" in Path("r.html").read_text()


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_later_labels_need_no_types_for_yes_or_no_and_line_items(report, suffix):
    values = {"paid": True, "items": [{"name": "Pen", "amount": 1.5}]}
    source = {"page": 1, "confidence": "high"}
    row = {"id": 1, "files": ["a.png"], "predict": "{}", **values}
    row["details"] = {name: {"value": value, **source} for name, value in values.items()}
    Path("l.csv").write_text("file;paid;items\na.png;yes;[{'name': 'pen', 'amount': '1.50'}]")
    [run] = report("--labels", "l.csv", **{f"a_{suffix}": [row]})["runs"]
    assert run["fields"] == {"paid": 1, "items": 1}


def test_rows_are_paired_by_what_they_ask_and_not_by_their_numbers(report):
    found = report(a_jsonl=answers("1100"), b_jsonl=answers("1001", [9, 3, 1, 0]))
    assert [found["comparisons"][0][key] for key in ("rows", "better", "worse")] == [3, 0, 1]
    found = report(a_jsonl=answers("11"), b_jsonl=answers("00", [5, 6]))
    assert "no scored row in common" in found["comparisons"][0]["verdict"]


def test_a_reworded_question_is_still_the_same_row(report):
    reworded = [row | {"question": "Now?"} for row in answers("11")]
    assert report(a_jsonl=answers("00"), b_jsonl=reworded)["comparisons"][0]["better"] == 2


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx", "parquet"])
def test_the_fields_of_a_document_count_once_and_show_their_crops(report, suffix):
    Image.new("RGB", (64, 64)).save("a.png")
    runs = {
        "a_jsonl": documents("000", "000", "100"),
        f"b_{suffix}": documents("111", "111", "010"),
    }
    found = report(**runs)
    second, [comparison] = found["runs"][1], found["comparisons"]
    assert second["fields"] == {"x": 0.6667, "y": 1, "z": 0.6667}
    assert (second["batch"]["median_s"], second["batch"]["tokens"]["prompt_tokens"]) == (1, 90)
    assert second["batch"]["confidence"]["high"]["score"] == 77.78
    assert (comparison["better"], comparison["worse"]) == (2, 0)
    assert comparison["p_value"] == pytest.approx(0.5)
    assert 'src="data:image/jpeg' in Path("r.html").read_text()


def test_the_file_fetches_nothing_and_users_text_stays_text(report):
    markup = '<script src="x.js"></script>'
    rows = [
        row | {"id": markup, "predict": markup, markup: row["id"] % 2} for row in answers("000")
    ]
    report(a_jsonl=rows, b_jsonl=[*answers("11"), rows[2] | {"error": markup}])
    page = Path("r.html").read_text()
    assert "&lt;script" in page
    assert not re.search(r"<script|<link|url\(|https?:|<[^>]* (src|href)=\"(?!data:)", page)


def test_outputs_of_the_first_release_need_no_journal_and_take_later_labels(report):
    for name in ("out.jsonl", "out.csv"):
        shutil.copy(RELEASED / name, name)
    found = report("out.jsonl", "out.csv")
    assert [(run["rows"], run["accuracy"]) for run in found["runs"]] == [(4, 1), (4, 1)]
    assert found["comparisons"][0]["rows"] == 3

    Path("old.csv").write_text("id,total,error,notes\na.png,$5.00,,\nb.png,6,,\n")
    old = {"id": "a.png", "predict": '{"total": "4"}', "files": ["a.png"], "total": "4"}
    Path("old.jsonl").write_text(json.dumps(old | {"label": "", "question": ""}))
    Path("l.csv").write_text("file,total\na.png,5\nb.png,7\n")
    found = report("old.jsonl", "old.csv", "--labels", "l.csv", "--fields", "total:money")
    assert [run["fields"] for run in found["runs"]] == [{"total": 0}, {"total": 0.5}]
    assert found["comparisons"][0]["better"] == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("gone.jsonl", "gone.jsonl does not exist"),
        ("t.csv", "not the output of a run"),
        ("a.jsonl --out a.jsonl", "ends in .html"),
        ("a.jsonl --by shop", "column named shop"),
    ],
)
def test_bad_input_is_one_line(report, command, flags, cause):
    report(a_jsonl=answers("1"))
    Path("t.csv").write_text("question,answer\nQ,1\n")
    result = command("report", *flags.split())
    assert (result.status, result.err.count("\n"), cause in result.err) == (2, 1, True)


@pytest.mark.slow
def test_it_imports_no_torch(report):
    report(a_jsonl=answers("1"))
    code = "from vlm_demo.cli.main import main, sys; main(['report', 'a.jsonl'])"
    code += "; sys.exit('torch' in sys.modules)"
    root = str(Path(__file__).parents[2])
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[0] = {root!r}; {code}"], check=True
    )
    assert Path("report.html").exists()
