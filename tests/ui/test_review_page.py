"""Extract, check, correct and compare on the Batch tab, in a browser."""

import csv
import io
import json
import threading
import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.files import write_pdf
from tests.support.scripted import prompt_of

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "batch"}
INVOICES = {
    "a.pdf": {"vendor": "Acme Tools", "date": "12 March 2025", "total": "40.00"},
    "b.pdf": {"vendor": "Bolt <b>Ltd", "date": "04/03/2025", "total": "1,250.50"},
    "c.pdf": {"vendor": "Cobalt", "date": "2 May 2025", "total": "7.00"},
}


def invoices(folder):
    pages = {name: "".join(f"{k}: {v}\n" for k, v in i.items()) for name, i in INVOICES.items()}
    return [write_pdf(folder / name, [text, "Terms"]) for name, text in pages.items()]


def reading(**misread):
    """Of the invoice in the prompt; `misread` has what it says otherwise, by file."""

    def script(request):
        name = next(n for n, each in INVOICES.items() if each["vendor"] in prompt_of(request))
        return json.dumps({"items": [], "paid": None} | INVOICES[name] | misread.get(name[0], {}))

    return script


class Reviewer:
    def __init__(self, user):
        self.user, page = user, user.page
        self.pane, self.keys = page.locator("#batch-cell"), page.keyboard
        self.value = self.pane.locator("textarea")
        self.fields = page.locator("#batch-asking").get_by_label("Fields")

    def run(self, files, fields):
        self.user.attach(*files)
        expect(self.user.progress).to_contain_text("Ready to run")
        self.fields.fill(fields)
        self.user.button("Run").click()

    def cell(self, document, column):
        return self.user.log.locator("tr.result", has_text=document).locator(".cell").nth(column)

    def is_at(self, title):
        expect(self.pane.get_by_role("heading")).to_have_text(title)

    def download(self, what):
        return self.user.downloaded(self.user.button(f"Download {what}")).path()

    def results(self):
        text = self.download("results as CSV").read_text("utf-8-sig")
        return {row["id"]: row for row in csv.DictReader(io.StringIO(text))}


def test_corrections_outlive_a_restart_and_score_the_next_run(
    visit, page_server, place, models, tmp_path
):
    models["first"].script = reading(c={"total": "999.99"}, a={"vendor": None})
    models["second"].script = reading()
    with page_server(models, **SETTINGS, **place) as url:
        me = Reviewer(user := visit(url, "batch"))
        me.run(invoices(tmp_path), "vendor:text, date:date, total:money")
        expect(user.button("Run again")).to_be_visible()
        expect(user.log.locator(".result th")).to_have_text(["b.pdf", "c.pdf", "a.pdf"])
        expect(me.cell("b.pdf", 0)).to_have_text("Bolt <b>Ltd")
        me.is_at("date of b.pdf")
        expect(me.pane).to_contain_text("Doubtful")
        crop = me.pane.locator(".crop img")
        user.wait_until(lambda: crop.evaluate("picture => picture.naturalWidth"))

        me.value.fill("soon")
        me.keys.press("Enter")
        expect(me.pane.get_by_role("alert")).to_contain_text("takes a date")
        expect(me.value).to_have_value("soon")
        me.value.fill("3 April 2025")
        me.keys.press("Enter")
        me.is_at("total of c.pdf")
        expect(me.value).to_be_focused()
        me.keys.type("70")
        me.keys.press("Enter")
        me.is_at("vendor of b.pdf")
        me.keys.press("Control+z")
        me.is_at("total of c.pdf")
        expect(me.cell("c.pdf", 2)).to_contain_text("doubtful")
        me.keys.type("$7")
        me.keys.press("Enter")
        me.is_at("vendor of b.pdf")
        me.keys.press("Enter")  # accepts it
        me.is_at("total of b.pdf")
        expect(me.cell("b.pdf", 0)).to_contain_text("right")
        for key in ("Escape", "ArrowDown", "ArrowDown", "ArrowLeft", "ArrowLeft", "Enter"):
            me.keys.press(key)
        me.is_at("vendor of a.pdf")
        me.keys.type("Acme Tools")
        me.keys.press("Enter")
        expect(user.log).to_contain_text("4 of 9 checked")
        user.wait_until_idle()

    with page_server(models, **SETTINGS, **place):
        user.page.reload()
        expect(me.cell("b.pdf", 1)).to_contain_text("2025-04-03")
        rows = me.results()
        assert (rows["b.pdf"]["date"], rows["c.pdf"]["total"]) == ("2025-04-03", "7")
        assert (rows["a.pdf"]["vendor"], rows["a.pdf"]["vendor (value)"]) == ("Acme Tools", "")
        with zipfile.ZipFile(me.download("dataset as LlamaFactory")) as exported:
            assert "dataset_info.json" in exported.namelist()

        user.button("Compare").click()
        user.wait_until_idle()
        user.choose("batch-model", "second")
        user.button("Run again").click()
        expect(user.log.get_by_label("Compare with")).to_contain_text("Run 1: first")
        expect(user.progress).to_contain_text("3 of 3 rows done second")
        expect(user.log.locator(".report")).to_contain_text("chance")
        report = me.download("the report").read_text()
        assert "Acme Tools" in report and "data:image/" in report and "<b>Ltd" not in report


def test_typing_and_its_cell_stay_while_the_run_goes_on(user, model, tmp_path):
    go_on, read = threading.Event(), reading()

    def script(request):
        if "Acme" not in prompt_of(request):
            go_on.wait(30)
        yield read(request)

    model.script = script
    me = Reviewer(user)
    me.run(invoices(tmp_path), "vendor:text, date:date")
    me.is_at("vendor of a.pdf")
    me.value.fill("Acme To")
    go_on.set()
    expect(user.log.locator(".result th")).to_have_text(["b.pdf", "a.pdf", "c.pdf"])
    user.wait_until_idle()
    me.keys.type("ys")
    me.pane.get_by_label("Next page").click()
    expect(me.pane).to_contain_text("page 2 of 2")
    me.value.press("Enter")
    expect(me.cell("a.pdf", 0)).to_contain_text("Acme Toys Acme Tools")
    me.is_at("date of b.pdf")  # the doubtful one that has arrived meanwhile
    me.pane.get_by_role("button", name="Whole page").click()
    expect(user.page.locator("#batch-page mark")).to_be_visible()
    me.keys.press("Escape")
    user.page.set_viewport_size({"width": 360, "height": 740})
    user.wait_until(lambda: user.overflow() <= 0)


def test_a_set_from_the_editor_is_saved_and_its_line_items_are_corrected(user, model, tmp_path):
    model.script = reading(a={"items": [{"what": "total", "price": "40.00"}]})
    me, editor = Reviewer(user), user.page.locator("#batch-editor")
    me.fields.fill("total:money")
    editor.get_by_role("button", name="Edit fields").click()
    editor.get_by_label("Description").fill("With <i>tax")
    editor.get_by_role("button", name="Add field").click()
    me.keys.type("items")
    editor.get_by_label("Type").last.select_option("table")
    editor.get_by_label("Name of the set").fill("My <set>")
    user.button("Use these fields").click()
    expect(editor.get_by_role("alert")).to_contain_text("needs columns")
    for name, kind in (("what", "text"), ("price", "money")):
        editor.get_by_role("button", name="Add column").click()
        me.keys.type(name)
        editor.get_by_label("Type").last.select_option(kind)
    user.button("Use these fields").click()
    expect(me.fields).to_have_value("total:money, items:table")

    (tmp_path / "other.json").write_text('{"properties": {"paid": {"type": "boolean"}}}')
    user.attach(tmp_path / "other.json")
    expect(me.fields).to_have_value("paid:boolean")
    editor.get_by_role("button", name="Edit fields").click()
    user.button("My <set>").click()
    expect(editor.get_by_label("Description").first).to_have_value("With <i>tax")
    user.button("Delete “My <set>”").click()
    expect(editor).not_to_contain_text("Saved sets")
    user.button("Cancel").click()
    user.wait_until_idle()
    me.run(invoices(tmp_path)[:1], "total:money, items:table, paid:boolean")
    me.cell("a.pdf", 1).click()
    assert "With <i>tax" in model.last_prompt

    me.is_at("items of a.pdf")
    me.pane.get_by_label("what").fill("Saw")
    me.pane.get_by_role("button", name="Add row").click()
    me.keys.type("Nails")
    me.pane.get_by_label("price").last.fill("1.250,50")
    me.keys.press("Enter")
    expect(me.cell("a.pdf", 1)).to_contain_text("2 rows")
    me.is_at("paid of a.pdf")
    me.keys.press("Enter")  # it is rightly empty
    expect(me.cell("a.pdf", 2)).to_contain_text("right")
    row = json.loads(me.download("results as JSONL").read_text())
    items = [{"what": "Saw", "price": 40}, {"what": "Nails", "price": 1250.5}]
    assert row["items"] == items
    assert row["field_labels"] == {"items": items, "paid": None}


def test_plain_answers_are_reviewed_across_pages_and_scored_by_a_column(user, model, tmp_path):
    model.script = lambda request: prompt_of(request)[-2:]
    rows = [f"Say {n},{n if n < 35 else ''},{('odd', 'even')[n % 2 == 0]}\n" for n in range(10, 37)]
    (tmp_path / "quiz.csv").write_text("question,answer,kind\n" + "".join(rows))
    me = Reviewer(user)
    me.run([tmp_path / "quiz.csv"], "")
    expect(user.log).to_contain_text("25 of 27 checked")
    me.is_at("Answer of row 26")
    expect(user.log.locator("tr.result")).to_have_count(2)
    me.value.fill("=36\nor so")
    me.keys.press("Enter")
    me.is_at("Answer of row 27")
    me.keys.press("ArrowDown")
    me.is_at("Answer of row 1")
    expect(user.log.locator("tr.result")).to_have_count(25)
    user.button("Later ›").click()
    me.cell("Say 36", 0).click()
    me.is_at("Answer of row 27")
    me.keys.press("Enter")
    me.is_at("Nothing is left to check")
    assert me.results()["26"]["predict"] == "'=36\nor so"
    user.button("Compare").click()
    user.log.get_by_label("Scores by").select_option("kind")
    expect(user.log.locator(".report .line", has_text="odd")).to_contain_text("92.3%")
