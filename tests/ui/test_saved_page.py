"""Saved work in a browser, with scripted answers."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture, write_pdf
from vlm_demo.history.database import HistoryError
from vlm_demo.history.store import History
from vlm_demo.ui.visitor import Sessions

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "chat,transcribe"}


@pytest.fixture
def data(url):
    return Path(os.environ["GRADIO_TEMP_DIR"]).parent


@pytest.fixture
def chart(tmp_path, request):
    text_picture(request.node.name[5:25]).save(tmp_path / "chart.png")
    return tmp_path / "chart.png"


def sidebar(user):
    if not user.page.locator("#saved").is_visible():
        user.page.locator("#saved-opener").click()
    return user.page.locator("#saved")


def titles(user):
    return sidebar(user).locator(".saved-title")


def on_disk(folder, content):
    return [path for path in folder.rglob("*") if path.is_file() and content in path.read_bytes()]


def test_a_restart_brings_back_every_tab_with_its_files(visit, page_server, place, models, chart):
    place["tabs"] = "chat,reason,compare"
    with page_server(models, **place) as url:
        user = visit(url)
        user.choose("chat-model", "second")
        user.unfold("chat-settings").get_by_label("System prompt").fill("Be brief.")
        for count, tab in enumerate(("chat", "reason", "compare"), 1):
            user.open_tab(tab)
            user.ask(f"Asked on {tab}", chart)
            expect(user.button("Download HTML")).to_be_visible()
            expect(user.page.locator("#saved-opener")).to_have_text(f"Saved work ({count})")
        user.wait_until_idle()
    for copy in (place["data_dir"] / "files").iterdir():
        copy.unlink()  # as after a day

    with page_server(models, **place):
        user.page.reload()
        expect(user.log.locator(".pane").first).to_be_visible()
        for tab, panes in (("compare", 2), ("reason", 3)):
            user.open_tab(tab)
            expect(user.log.locator(".pane")).to_have_count(panes)
            expect(user.files).to_contain_text("chart.png")
        user.open_tab("chat")
        expect(user.answers).to_have_text("Another answer.")
        user.ask("And then?")
        user.wait_for_answers(2)
        assert models["second"].last_prompt == (
            "[system]Be brief.\n[user]<picture>Asked on chat\n"
            "[assistant]Another answer.\n[user]And then?"
        )
        user.wait_until_idle()

    with page_server(models, **place):  # no reload this time
        user.ask("Still there?")
        user.wait_for_answers(3)
        expect(titles(user)).to_have_count(3)


def test_a_page_that_outlives_its_session_never_looks_emptied(
    visit, page_server, models, tmp_path, monkeypatch
):
    every, create = [], Sessions.__init__
    monkeypatch.setattr(Sessions, "__init__", lambda *args: every.append(args[0]) or create(*args))
    write_pdf(tmp_path / "two.pdf", ["First page", "Second page"])
    with page_server(models, tabs="compare") as url:
        user = visit(url, "compare")
        user.ask("What is it?", tmp_path / "two.pdf")
        user.wait_for_answers(2)
        expect(user.page.locator("#saved-opener")).to_have_text("Saved work (1)")
        user.wait_until_idle()
        for sessions in every:
            sessions._by_page_load.clear()  # as after a restart, or a night's sleep

        user.files.locator(".page").last.click()
        expect(user.notice).to_contain_text("reload the page")
        expect(user.files).to_contain_text("two.pdf")
        user.button("Open page 2 of two.pdf").first.click()
        expect(user.page.get_by_role("dialog")).to_contain_text("reload the page")
        user.page.keyboard.press("Escape")
        user.page.get_by_label("Mark the words that differ").check()
        expect(user.log.locator("mark")).to_have_text(["An", "Another"])


def test_a_server_killed_mid_answer_loses_no_finished_turn(
    visit, page_server, place, models, model, chart, tmp_path
):
    place["tabs"], folder, left = "chat", place["data_dir"], tmp_path / "left"
    with page_server(models, **place) as url:
        user = visit(url)
        user.ask("One", chart)
        user.wait_for_answers(1)
        finished = user.answers.inner_text(), user.facts.inner_text()
        model.script, model.delay_s = lambda _: "word " * 2000, 0.05
        user.ask("Two")
        expect(user.answers.nth(1)).not_to_be_empty()
        shutil.copytree(folder / "history", left / "history")  # as a kill would leave it
        user.page.goto("about:blank")
    model.script = lambda _: "Fine."
    with page_server(models, **place | {"data_dir": left}):
        user.page.goto(url)
        expect(user.questions).to_have_text(["One", "Two"])
        assert (user.answers.first.inner_text(), user.facts.first.inner_text()) == finished
        expect(user.facts.last).to_contain_text("stopped")
        user.ask("Three")
        user.wait_for_answers(3)
        assert model.last_prompt.startswith("[user]<picture>One\n[assistant]")


def test_the_sidebar_opens_renames_and_deletes_by_keyboard(user, data, chart):
    keys = user.page.keyboard
    user.ask("A private <i>question</i>", chart)
    user.wait_for_answers(1)
    user.start_anew()
    user.ask("Something else")
    user.wait_for_answers(1)
    user.page.get_by_role("tab", name="Transcribe").click()

    user.page.locator("#saved-opener").press("Enter")
    expect(titles(user)).to_have_text(["Something else", "A private <i>question</i>"])
    titles(user).last.press("Enter")
    expect(user.questions).to_have_text("A private <i>question</i>")
    expect(user.log).to_be_visible()
    expect(titles(user).last).to_have_attribute("aria-current", "true")
    keys.press("Tab")
    keys.press("Enter")
    keys.type('Secret "plans"\n')
    expect(titles(user).last).to_have_text('Secret "plans"')
    expect(titles(user).last).to_be_focused()

    for key in ("Tab", "Tab", "Enter", "Escape"):  # asks first, and can be called off
        keys.press(key)
    expect(titles(user)).to_have_count(2)
    assert on_disk(data, chart.read_bytes()) and on_disk(data, b"A private")
    for key in ("Enter", "Shift+Tab", "Enter"):
        keys.press(key)
    expect(titles(user)).to_have_text(["Something else"])
    expect(user.answers).to_have_count(0)
    assert [on_disk(data, each) for each in (chart.read_bytes(), b"A private", b"plans")] == [
        []
    ] * 3
    keys.press("Escape")
    expect(user.page.locator("#saved")).to_be_hidden()


def test_two_browsers_see_nothing_of_each_other(visit, url, model, chart):
    owner, other = visit(url), visit(url)
    for user, question in ((owner, "The owner's"), (other, "The other's")):
        user.ask(question, chart)
        user.wait_for_answers(1)
        expect(titles(user)).to_have_text([question])
    entry_id = titles(owner).get_attribute("data-id")
    for action in ("open", "rename", "delete"):
        other.page.evaluate("document.getElementById('saved-problem').innerHTML = ''")
        click = {"action": action, "id": entry_id, "value": "chat"}
        other.page.evaluate("click => vlmDemo.tell('saved', click)", click)
        expect(sidebar(other)).to_contain_text("no longer here")
    expect(other.log).not_to_contain_text("owner")

    other.button("Delete The other's").click()
    other.button("Delete for good").click()
    expect(titles(other)).to_have_count(0)
    owner.ask("Is my file still there?")
    owner.wait_for_answers(2)
    assert model.last_prompt.startswith("[user]<picture>The owner's")
    expect(titles(owner)).to_have_text(["The owner's"])


def test_two_tabs_on_one_conversation_lose_nothing(user):
    user.ask("Shared")
    user.wait_for_answers(1)
    expect(titles(user)).to_have_count(1)
    with user.page.expect_popup() as opened:  # like Duplicate, it copies the tab's storage
        user.page.evaluate("window.open(location.href)")
    twin = opened.value
    expect(twin.locator("#chat-log .question-text")).to_have_text(["Shared"])
    twin.locator("#chat-input textarea").fill("From the twin")
    twin.locator("#chat-input textarea").press("Enter")
    expect(twin.locator("#chat-log .facts")).to_have_count(2)

    user.ask("From the first")
    user.wait_for_answers(2)
    expect(user.notice).to_contain_text("as a copy")
    expect(user.questions).to_have_text(["Shared", "From the first"])
    expect(titles(user)).to_have_text(["Shared (copy)", "Shared"])
    titles(user).last.click()
    expect(user.questions).to_have_text(["Shared", "From the twin"])


def test_on_a_phone_a_locked_pdf_asks_for_its_password_again(visit, url, data, model, tmp_path):
    def unlock(user):
        user.files.get_by_label("Password").fill("hunter2")
        user.button("Unlock").click()
        expect(user.files.locator("img")).to_have_count(1)

    user = visit(url, viewport={"width": 390, "height": 800})
    write_pdf(tmp_path / "pay.pdf", ["Confidential salaries"], password="hunter2")
    user.attach(tmp_path / "pay.pdf")
    unlock(user)
    user.ask("What is it?")
    user.wait_for_answers(1)
    assert on_disk(data, b"hunter2") + on_disk(data, b"Confidential") == []

    user.page.evaluate("sessionStorage.clear()")  # as in a new tab
    user.page.reload()
    titles(user).click()
    expect(user.page.locator("#saved")).to_be_hidden()
    user.ask("And?")
    expect(user.notice).to_contain_text("pay.pdf is locked")
    unlock(user)
    user.box.press("Enter")
    user.wait_for_answers(2)
    assert "Confidential salaries" in model.last_prompt


def test_a_failed_save_is_shown_and_made_up_for(user, monkeypatch):
    def full(*_):
        raise HistoryError("The server's disk is full.")

    status = user.page.locator("#saved-status")
    expect(status).to_have_text("Saving your work")
    with monkeypatch.context() as patch:
        patch.setattr(History, "save", full)
        user.ask("One")
        user.wait_for_answers(1)
        expect(user.notice).to_contain_text("Not saved. The server's disk is full.")
        expect(status).to_have_text("Not saving")
        user.button("New conversation").click()
        expect(user.notice).to_contain_text("leave it unsaved")
    user.ask("Two")
    user.wait_for_answers(2)
    expect(status).to_have_text("Saving your work")
    user.start_anew()
    titles(user).click()
    expect(user.answers).to_have_count(2)


def test_with_saving_off_nothing_is_kept_but_export_works(
    visit, page_server, models, tmp_path, chart
):
    (tmp_path / "examples.toml").write_text('[[reason]]\nfile = "chart.png"\nquestion = "Mine?"')
    settings = {
        "title": "Our <b>lab</b>",
        "description": "R&D <i>",
        "tabs": "reason,chat,transcribe",
    }
    settings |= {"examples": tmp_path / "examples.toml", "data_dir": tmp_path / "data"}
    with page_server(models, save=False, **settings) as url:
        user = visit(url)
        expect(user.page.locator(".masthead")).to_contain_text("Our <b>lab</b>R&D <i>Not saving")
        expect(user.page.get_by_role("tab")).to_have_text(["Reason", "Chat", "Transcribe"])
        expect(user.page.locator(".example")).to_have_text(["Mine?"])
        user.open_tab("transcribe")  # which has no examples to offer
        expect(user.log.locator(".welcome p")).to_have_text(re.compile(r"Add a file\.$"))
        user.open_tab("chat")
        user.ask("What is <script>this</script>?", chart)
        user.wait_for_answers(1)
        (turn,) = json.loads(user.download("JSON"))["turns"]
        assert (turn["files"], turn["answer"]) == (["chart.png"], "An answer.")
        assert "An answer." in user.download("Markdown")
        sent = user.downloaded(user.button("Download HTML"))
        assert sent.suggested_filename == "what-is-script-this-script.html"
        expect(sidebar(user)).to_contain_text("Saving is turned off")
        assert not (tmp_path / "data" / "history").exists()
        assert on_disk(tmp_path / "data", b"An answer.") == []

    colleague = user.page.context.new_page()
    requests = []
    colleague.on("request", lambda request: requests.append(request.url))
    colleague.set_content(sent.path().read_text())
    expect(colleague.locator(".question .text")).to_have_text("What is <script>this</script>?")
    assert colleague.evaluate("[document.images[0].naturalWidth, document.scripts.length]") == [
        640,
        0,
    ]
    assert requests == []
