import json
from pathlib import Path

import pytest

from tests.support.files import write_pdf

PAGES = ["Welcome", "Staff numbers", "Revenue was 40", "Outlook", "The auditor is Quill", "Index"]


@pytest.fixture
def report(tmp_path):
    return write_pdf(tmp_path / "report.pdf", PAGES)


def test_each_question_gets_one_json_line_with_the_best_page_first(command, report):
    run = command("search", report, "-q", "Revenue?", "-q", "last page", "--top", 3, "--json")
    rows = [json.loads(line) for line in run.out.splitlines()]
    assert [(row["question"], row["pages"]) for row in rows] == [
        ("Revenue?", [3, 4, 2]),
        ("last page", [6, 5, 1]),
    ]
    assert (run.status, run.err) == (0, "")


def test_the_search_keeps_to_picked_pages_and_says_when_nothing_matches(command, report):
    run = command("search", report, "-q", "Revenue?", "--pages", "5-6")
    assert run.out == "Revenue?\t5, 6\n"
    assert "no page's text matches" in run.err


def test_bad_input_is_refused_in_one_line(command, report, tmp_path):
    locked = write_pdf(tmp_path / "locked.pdf", PAGES, password="pw")
    for arguments in ([report, "-q", " "], [report, "-q", "a", "--top", 0], [locked, "-q", "a"]):
        run = command("search", *arguments)
        assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert command("search", locked, "-q", "auditor", "--password", "pw").out[:9] == "auditor\t5"


def test_a_model_that_is_turned_off_is_not_pulled(command):
    run = command("models", "pull", "embedder")
    assert (run.status, "unset VLM_DEMO_EMBEDDER" in run.err) == (2, True)


@pytest.mark.real
def test_the_pulled_models_find_a_page_from_another_language(command, report, monkeypatch):
    for kind in ("RERANKER", "EMBEDDER"):
        monkeypatch.delenv(f"VLM_DEMO_{kind}")
    assert Path(command("models", "pull", "reranker").out.strip(), "model.safetensors").is_file()
    run = command(
        "search",
        report,
        "-q",
        "Какой была выручка?",
        "-q",
        "Wer ist der Wirtschaftsprüfer?",
        "--top",
        1,
    )
    assert ([line[-1] for line in run.out.splitlines()], run.err.count("without")) == (
        ["3", "5"],
        0,
    )
