"""The Batch tab's review and downloads, through its own handlers and without a browser."""

import json
from types import SimpleNamespace

import pytest

from tests.support.files import write_pdf
from tests.support.miniatures import miniature
from tests.support.tabs import ADA
from vlm_demo.tasks.batch.exports import FORMS
from vlm_demo.tasks.batch.finding import open_dataset
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.results import read_rows
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.ui.tabs.batch import BatchTab
from vlm_demo.ui.tabs.batch_view import RESULT_FORMATS
from vlm_demo.ui.tabs.review import review_of
from vlm_demo.ui.tabs.review_pane import _apply, _value
from vlm_demo.ui.widgets.controls import Click


@pytest.mark.slow
def test_the_invoice_example_is_corrected_and_downloads_in_every_form(start, tmp_path):
    started = start(BatchTab, model=(str(miniature("smolvlm")),))
    tab, values = started.tab, started.values
    values[tab._settings._controls["max_tokens"]] = 2
    list(tab._click(values, ADA, SimpleNamespace(action="example", id="0", value="")))
    session = tab.session(ADA)
    assert session.job.wait(300) and not session.job.problem
    assert "8 of 25 checked" in tab._log_html(session)

    review = review_of(session)
    date = next(c for c in review.cells if (c.row["id"], c.field.name) == (2, "date"))
    assert (date.row["files"], date.is_doubtful) == (["bluebell-laundry.jpg"], True)
    _apply(session, review, Click("save", f"{review.run.id}/{date.id}", "3 April 2025"))

    def downloaded(what):
        name, write = tab._download(session, what, values)
        write(tmp_path / name)
        return tmp_path / name

    for form in RESULT_FORMATS:
        row = list(read_rows(downloaded(f"results.{form}")))[1]
        assert str(row["date"])[:10] == "2025-04-03", form
    for form in FORMS:
        path = downloaded(f"dataset.{form}")
        rows = open_dataset(str(path), None, "", review.run.options.fields).rows()
        assert "2025-04-03" in json.dumps([(row.expected, row.labels) for row in rows]), form


def test_a_form_and_undo_stay_with_their_document_when_a_file_is_added(start, backends, tmp_path):
    session = start(BatchTab).tab.session(ADA)
    session.add([str(write_pdf(tmp_path / "b.pdf", ["Bolt"]))])
    session.start("Who?", BatchOptions("first"))
    assert session.job.wait(60)
    review = review_of(session).refresh(session.metric)
    form = f"{review.run.id}/{review.chosen.id}"
    _apply(session, review, Click("save", form, "Bolt"))
    session.add([str(write_pdf(tmp_path / "a.pdf", ["Acme"]))])
    session.take_up()
    assert session.job.wait(60)
    for click, label in ((Click("save", form, "Nut"), "Nut"), (Click("undo", "", ""), "Bolt")):
        _apply(session, review.refresh(session.metric), click)
        labels = {cell.document: cell.label for cell in review.cells if cell.is_checked}
        assert (labels, len(review.rows)) == ({"b.pdf": label}, 2)


def test_a_value_that_is_accepted_as_shown_is_not_read_again():
    assert _value(Field("litres", "number"), "1.125", [1.125]) == 1.125
    assert _value(Field("total", "money"), "7.50", [7.5]) == 7.5
    assert _value(Field("code"), " 007 ", ["7"]) == "007"
