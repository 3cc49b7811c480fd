"""In a browser: nothing that comes later rewrites or loses what was asked and answered."""

import json
import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support.charts import bar_chart
from tests.support.files import write_pdf
from tests.support.scripted import prompt_of
from tests.tasks.reason.test_guided import SmallModel
from vlm_demo.core.errors import ModelError
from vlm_demo.documents.documents import Documents

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "chat"}
CHAIN = "1. June: It is 310.\n2. March: It is 120.\nFinal answer: 190"


@pytest.fixture(autouse=True)
def _numbered_answers(model):
    def numbered(request):
        return CHAIN if "step by step" in prompt_of(request) else f"Answer {next(letters)}."

    letters = iter("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    model.script = numbered


def expect_version(user, number, count):
    expect(user.log.locator(".versions span")).to_have_text(f"Version {number} of {count}")
    expect(user.log.locator(".versions button:enabled").first).to_be_visible()


def ask_all(user, *texts):
    for count, text in enumerate(texts, 1):
        user.ask(text)
        user.wait_for_answers(count)


def test_a_stopped_edit_is_there_when_the_conversation_is_opened_again(user, url, model):
    ask_all(user, "One", "Two")
    model.script, model.delay_s = lambda _: "endless " * 500, 0.1
    user.edit(0, "Changed")
    expect(user.answers).to_contain_text(["endless"])
    user.input.locator(".stop-button").click()
    expect_version(user, 2, 2)
    stopped = user.answers.inner_text()

    context = user.page.context
    user.page.close()
    page = context.new_page()
    page.goto(url)
    page.locator("#saved-opener").click()
    page.locator(".saved-title").click()
    expect(page.locator("#chat-log .question-text")).to_have_text(["Changed"])
    expect(page.locator("#chat-log .answer-text")).to_have_text(stopped)
    expect(page.locator("#chat-log .facts")).to_contain_text("stopped")
    page.get_by_label("Previous version").click()
    expect(page.locator("#chat-log .answer-text")).to_have_text(["Answer A.", "Answer B."])


def test_a_retry_or_edit_that_fails_shows_its_error_and_keeps_the_answers(user, models):
    answers = [f"Answer {letter}." for letter in "ABCD"]
    ask_all(user, "One", "Two", "Three", "Four")
    user.choose("chat-model", "second")
    models["second"].script = lambda _: [ModelError("It cannot load.")]
    user.button("Retry").click()
    expect(user.notice).to_contain_text("It cannot load.")
    expect(user.answers).to_have_text(answers)
    user.edit(0, "Changed")
    expect(user.log.locator(".versions")).to_have_count(2)
    expect(user.notice).to_contain_text("It cannot load.")
    expect(user.answers).to_have_text(answers)
    assert [turn["answer"] for turn in json.loads(user.download("JSON"))["turns"]] == answers

    user.button("Next version").first.press("Enter")
    expect(user.questions).to_have_text(["Changed"])
    expect(user.log.locator(".problem")).to_have_text("It cannot load.")
    expect(user.button("Previous version")).to_be_focused()
    user.page.keyboard.press("Enter")
    expect(user.answers).to_have_text(answers)


def test_a_later_pick_leaves_an_earlier_question_its_page(user, model, tmp_path):
    user.attach(write_pdf(tmp_path / "r.pdf", ["Apples", "Pears", "Plums"]))
    for count, page in enumerate("31", 1):
        user.files.get_by_label("Pages, such as").fill(page)
        user.button("Pick").click()
        expect(user.files).to_contain_text(f"page {page} of 3")
        user.ask("What grows?")
        user.wait_for_answers(count)
    assert "Apples" in model.last_prompt
    expect(user.log.locator(".question figcaption")).to_contain_text(["page 3 of 3"])
    user.edit(0, "What else?")
    expect_version(user, 2, 2)
    assert re.findall("Apples|Plums", model.last_prompt) == ["Plums"]
    expect(user.files).to_contain_text("page 3 of 3")
    user.button("Previous version").click()
    expect(user.files).to_contain_text("page 1 of 3")


def test_a_removed_file_stays_with_its_turn_after_a_restart(
    visit, page_server, place, models, model, tmp_path
):
    with page_server(models, **SETTINGS, **place) as url:
        user = visit(url)
        user.ask("What grows?", write_pdf(tmp_path / "r.pdf", ["Apples"]))
        user.wait_for_answers(1)
        user.button("Remove").click()
        expect(user.files).not_to_contain_text("r.pdf")
        user.ask("Something else")
        user.wait_for_answers(2)
        assert "<picture>" not in model.last_prompt
        expect(user.page.locator("#saved-opener")).to_have_text("Saved work (1)")
    for copy in (tmp_path / "data" / "files").iterdir():
        copy.unlink()  # as after a day
    with page_server(models, **SETTINGS, **place):
        user.page.reload()
        expect(user.log.locator(".question figure img")).to_be_visible()
        expect(user.files).not_to_contain_text("r.pdf")
        user.button("Open page 1 of r.pdf").click()
        expect(user.page.get_by_role("dialog").get_by_alt_text("Page 1")).to_be_visible()


@pytest.fixture
def on_tab(visit, page_server, models):
    with ExitStack() as servers:
        yield lambda tab: visit(servers.enter_context(page_server(models, tabs=tab)), tab)


def test_a_summary_that_needs_no_model_replaces_the_last_one_everywhere(
    on_tab, models, chart, monkeypatch
):
    # So small a model is guided, and the app does its sums.
    monkeypatch.setattr("vlm_demo.backends.router.ModelRouter.billion_parameters", lambda *_: 0.5)
    models["first"] = SmallModel()
    picture, words = bar_chart(unprinted=[310])
    picture.save(chart)
    monkeypatch.setattr(Documents, "words", lambda *_: words)
    user = on_tab("reason")
    summary = user.log.locator(".summary .answer-text p").first
    user.ask("How much higher is June than March?", chart)
    expect(summary).to_have_text("190")
    user.edit(2, "310 - 120 = 200.")
    expect_version(user, 2, 2)
    user.edit(0, "The value of June is 400.")
    expect_version(user, 3, 3)
    user.button("Continue").first.click()
    expect_version(user, 4, 4)
    for reloads in (False, True):
        if reloads:
            user.page.reload()
        expect(summary).to_have_text("280")
        user.log.locator(".summary").get_by_role("button", name="Copy").click()
        copied = user.clipboard()
        assert copied.startswith("280") and json.loads(user.download("JSON"))["summary"] == copied


def test_the_first_run_outlasts_eleven_revisions(on_tab, chart):
    user = on_tab("reason")
    user.ask("Total?", chart)
    for count in range(2, 13):
        user.button("Summarise again").click()
        expect_version(user, count, count)
    user.page.evaluate("sessionStorage.clear()")  # as in a new tab
    user.page.reload()
    user.page.locator("#saved-opener").click()
    user.page.locator(".saved-title").click()
    expect(user.log.locator(".earlier").last).to_contain_text("first run")
    assert json.loads(user.download("JSON"))["earlier"][0]["summary"] == "Answer B."
    user.button("Previous version").click()
    expect_version(user, 11, 12)


def test_a_comparison_stopped_before_any_text_keeps_the_finished_answers(on_tab, models, model):
    user = on_tab("compare")
    user.ask("Total?")
    user.wait_for_answers(2)
    model.delay_s = models["second"].delay_s = 60
    user.button("Retry").click()
    expect(user.log.locator(".working")).to_have_text(["Reading"] * 2)
    user.input.locator(".stop-button").click()
    expect_version(user, 1, 2)
    expect(user.answers).to_have_text(["Answer A.", "Another answer."])

    model.delay_s = models["second"].delay_s = 0
    user.edit(0, "Sum?")
    expect_version(user, 3, 3)
    expect(user.questions).to_have_text(["Sum?"])
    assert "Turn 1, version 3 of 3" in user.download("Markdown")
