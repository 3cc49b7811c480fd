"""The Batch tab in a browser, with a scripted model."""

import csv
import io
import json
import threading

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture, write_pdf
from tests.support.scripted import prompt_of
from vlm_demo.tasks.streams import Action

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "batch"}


@pytest.fixture
def user(user):
    user.rows = user.log.locator("tr.result")
    user.pane = user.page.locator("#batch-cell")
    return user


def upload(user, folder, table=None, pictures=("a.png",)):
    for name in pictures:
        text_picture(name, (200, 120)).save(folder / name)
    if table:
        (folder / "quiz.csv").write_text(table)
    user.attach(*(folder / name for name in [*pictures, *["quiz.csv"] * bool(table)]))
    expect(user.progress).to_contain_text("Ready to run")


def download(user, kind):
    file = user.downloaded(user.button(f"Download results as {kind}"))
    return file.path().read_text(encoding="utf-8-sig")


def reasoning(request):
    prompt = prompt_of(request)
    if "Someone made these notes" in prompt:
        return "185\nThe bar says so." if "April" in prompt else "Plums"
    if "step by step" in prompt:
        return "1. Look: The <b>bars</b> have labels.\nFinal answer: 185"
    return "Pears" if "fewest" in prompt else "Plums"


def test_reasoned_answers_are_scored_opened_and_corrected(user, model, visit, url):
    model.script = reasoning
    user.page.locator("#batch-mode").get_by_label("reason").check()
    user.log.locator("button.example").last.click()
    expect(user.progress).to_contain_text("5 of 5 rows done")
    expect(user.button("Run again")).to_be_visible()
    outcomes = user.rows.locator(".badge")
    assert sorted(outcomes.all_inner_texts()) == ["Broken", "Fixed", "Wrong", "Wrong", "Wrong"]
    user.rows.filter(has_text="Fixed").get_by_role("button").click()
    expect(user.pane).to_contain_text("The <b>bars</b> have labels.")
    user.wait_until(lambda: user.pane.locator(".whole img").evaluate("it => it.naturalWidth"))
    user.button("Compare").click()
    expect(user.log).to_contain_text("fixed 1 and broke 1")
    expect(user.log.locator(".chart .bar")).to_have_count(6)
    user.log.get_by_label("Metric").select_option("anls")
    expect(user.log.locator(".score.lead")).to_contain_text("ANLS")

    user.button("Review").click()
    user.rows.filter(has_text="Broken").get_by_role("button").click()
    expect(user.pane.locator("textarea")).to_have_value("Pears")
    user.pane.get_by_role("button", name="Plums").click()  # the label was wrong
    expect(user.rows.filter(has_text="Fixed")).to_have_count(2)
    user.page.reload()
    expect(user.rows).to_have_count(5)
    address = user.downloaded(user.button("Download results as CSV")).url
    assert user.page.request.get(address).ok
    stranger = visit(url, "batch")
    expect(stranger.log.locator(".welcome")).to_be_visible()
    assert not stranger.page.request.get(address).ok


def test_stop_keeps_the_rows_done_and_continue_adds_the_rest(user, model, tmp_path, monkeypatch):
    go_on, booked = threading.Event(), []
    monkeypatch.setattr(Action, "expect", lambda _, *work: booked.append(work))

    def script(request):
        if "Q2" in prompt_of(request):
            go_on.wait(30)
        yield "=1+1"

    model.script = script
    rows = "".join(f"images/a.png;Q{n}?;=1+1\n" for n in (0, 1, 2, 3))
    upload(user, tmp_path, f"Image;Question;Answer\n{rows}{tmp_path}/a.png;Outside?;x\n")
    user.page.keyboard.press("Tab")
    user.button("Run").press("Enter")
    expect(user.progress).to_contain_text("2 of 5 rows done")
    expect(user.button("Stop")).to_be_focused()
    user.page.keyboard.press("Enter")
    expect(user.button("Continue")).to_be_focused()
    go_on.set()
    user.page.keyboard.press("Enter")
    expect(user.rows.locator(".badge")).to_have_text(["Failed", *["Right"] * 4])
    assert booked == [(5, 512), (3, 512)]
    lines = [json.loads(line) for line in download(user, "JSONL").splitlines()]
    assert [line["id"] for line in lines] == [1, 2, 3, 4, 5]
    assert "outside the upload" in lines[-1]["error"]
    assert next(csv.DictReader(io.StringIO(download(user, "CSV"))))["predict"] == "'=1+1"


def test_failed_rows_are_retried_with_their_files_and_passwords(user, model, tmp_path):
    model.script = lambda _: "Yes"
    write_pdf(tmp_path / "locked.pdf", ["The fee is 250."], password="pw")
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    rows = "late.png,Q,Yes\na.png,Q,No\nlocked.pdf,Q,Yes\ncut.png,Q,Yes\n"
    upload(user, tmp_path, f"file,question,answer\n{rows}")
    user.attach(tmp_path / "locked.pdf", tmp_path / "cut.png")
    files = user.files
    expect(files.get_by_label("Password")).to_be_visible()
    user.button("Run").click()
    expect(user.rows.locator(".badge")).to_have_text(["Failed", "Failed", "Failed", "Wrong"])
    user.rows.first.get_by_role("button").click()
    expect(user.pane).to_contain_text("late.png was not uploaded")
    expect(user.button("Retry failed rows")).to_be_visible()

    files.get_by_label("Password").fill("pw")
    files.get_by_role("button", name="Unlock").click()
    expect(files.get_by_label("Password")).to_have_count(0)
    for name in ("late.png", "cut.png"):
        text_picture(name, (200, 120)).save(tmp_path / name)
    user.attach(tmp_path / "late.png", tmp_path / "cut.png")
    expect(files).to_contain_text("late.png")
    user.button("Retry failed rows").click()
    expect(user.log).to_contain_text("4 of 4 checked, the model right on 3")
    expect(user.pane).not_to_contain_text("not uploaded")
    assert sum("The fee is 250." in prompt_of(request) for request in model.requests) == 1
    assert len(model.requests) == 4
    scores = [row["score"] for row in csv.DictReader(io.StringIO(download(user, "CSV")))]
    assert scores == ["100.0", "0.0", "100.0", "100.0"]


@pytest.mark.parametrize("is_example", [False, True])
def test_files_added_after_a_table_run_alone(user, model, tmp_path, is_example):
    model.script = lambda _: "1250"
    if is_example:
        user.log.locator("button.example").last.click()
    else:
        upload(user, tmp_path, "id;image;question;answer\n<b>7;a.png;Q;1,250\n")
        user.button("Run").click()
        user.button("Compare").click()
        expect(user.log).to_contain_text("row <b>7's was read as 1.25, not 1250")
        user.button("Review").click()
    expect(user.button("Run again")).to_be_visible()
    user.attach(*(write_pdf(tmp_path / name, [name]) for name in ("one.pdf", "two.pdf")))
    if is_example:  # which gives way
        expect(user.files.locator("li span")).to_have_text(["one.pdf", "two.pdf"])
    else:  # with nothing to ask of them yet, the table runs again
        expect(user.files).to_contain_text("two.pdf")
        user.button("Run again").click()
        expect(user.progress).to_contain_text("No row names one.pdf")
        user.wait_until_idle()
    model.script = lambda _: '{"total": "5"}'
    user.page.locator("#batch-asking").get_by_label("Fields").fill("total")
    user.button("Run again").click()
    expect(user.rows.locator("th")).to_have_text(["one.pdf", "two.pdf"])
    user.button("Clear").click()
    expect(user.log.locator(".welcome")).to_be_visible()
    upload(user, tmp_path)
    user.page.locator("#batch-asking").get_by_label("Fields").fill("")
    user.button("Run").click()
    expect(user.notice).to_contain_text("Type a question or some fields")
