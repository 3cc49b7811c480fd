"""In a browser: nothing that comes later rewrites or loses what was asked and answered."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.files import write_pdf
from tests.support.scripted import ScriptedBackend, prompt_of
from tests.support.server import free_port
from tests.tasks.reason.test_guided import SmallModel
from vlm_demo.core.errors import ModelError

pytestmark = pytest.mark.browser
BACKENDS = {"first": None, "second": None}
CHAIN = "1. June: It is 310.\n2. March: It is 120.\nFinal answer: 190"


@pytest.fixture(scope="module")
def url(page_server):
    with page_server(BACKENDS) as url:
        yield url


@pytest.fixture(autouse=True)
def model():
    def numbered(request):
        return CHAIN if "step by step" in prompt_of(request) else f"Answer {next(letters)}."

    letters = iter("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    BACKENDS.update(first=ScriptedBackend(numbered), second=ScriptedBackend(lambda _: "Other."))
    return BACKENDS["first"]


def edit(user, index, text):
    user.button("Edit").nth(index).click()
    editor = user.log.get_by_label("Edited text")
    editor.fill(text)
    editor.press("Enter")


def expect_version(user, number, count):
    expect(user.log.locator(".versions span")).to_have_text(f"Version {number} of {count}")
    expect(user.log.locator(".versions button:enabled").first).to_be_visible()


def questions(user):
    return user.log.locator(".question-text")


def ask_all(user, *texts):
    for count, text in enumerate(texts, 1):
        user.ask(text)
        user.wait_for_answers(count)


def test_a_stopped_edit_is_there_when_the_conversation_is_opened_again(visit, url, model):
    user = visit(url)
    ask_all(user, "One", "Two")
    model.script, model.delay_s = lambda _: "endless " * 500, 0.1
    edit(user, 0, "Changed")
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


def test_a_retry_or_edit_that_fails_shows_its_error_and_keeps_the_answers(visit, url):
    user, answers = visit(url), [f"Answer {letter}." for letter in "ABCD"]
    ask_all(user, "One", "Two", "Three", "Four")
    user.choose("chat-model", "second")
    BACKENDS["second"].script = lambda _: [ModelError("It cannot load.")]
    user.button("Retry").click()
    expect(user.notice).to_contain_text("It cannot load.")
    expect(user.answers).to_have_text(answers)
    edit(user, 0, "Changed")
    expect(user.log.locator(".versions")).to_have_count(2)
    expect(user.notice).to_contain_text("It cannot load.")
    expect(user.answers).to_have_text(answers)
    assert [turn["answer"] for turn in json.loads(user.download("JSON"))["turns"]] == answers

    user.button("Next version").first.press("Enter")
    expect(questions(user)).to_have_text(["Changed"])
    expect(user.log.locator(".problem")).to_have_text("It cannot load.")
    expect(user.button("Previous version")).to_be_focused()
    user.page.keyboard.press("Enter")
    expect(user.answers).to_have_text(answers)


def test_a_later_pick_leaves_an_earlier_question_its_page(visit, url, model, tmp_path):
    user = visit(url)
    user.attach(write_pdf(tmp_path / "r.pdf", ["Apples", "Pears", "Plums"]))
    for count, page in enumerate("31", 1):
        user.files.get_by_label("Pages, such as").fill(page)
        user.button("Pick").click()
        expect(user.files).to_contain_text(f"page {page} of 3")
        user.ask("What grows?")
        user.wait_for_answers(count)
    assert "Apples" in prompt_of(model.requests[-1])
    expect(user.log.locator(".question figcaption")).to_contain_text(["page 3 of 3"])
    edit(user, 0, "What else?")
    expect_version(user, 2, 2)
    assert re.findall("Apples|Plums", prompt_of(model.requests[-1])) == ["Plums"]
    expect(user.files).to_contain_text("page 3 of 3")
    user.button("Previous version").click()
    expect(user.files).to_contain_text("page 1 of 3")


def test_a_removed_file_stays_with_its_turn_after_a_restart(visit, page_server, model, tmp_path):
    place = {"data_dir": tmp_path / "data", "port": free_port()}
    with page_server(BACKENDS, **place) as url:
        user = visit(url)
        user.ask("What grows?", write_pdf(tmp_path / "r.pdf", ["Apples"]))
        user.wait_for_answers(1)
        user.button("Remove").click()
        expect(user.files).not_to_contain_text("r.pdf")
        user.ask("Something else")
        user.wait_for_answers(2)
        assert "<picture>" not in prompt_of(model.requests[-1])
        expect(user.page.locator("#saved-opener")).to_have_text("Saved work (1)")
    for copy in (tmp_path / "data" / "files").iterdir():
        copy.unlink()  # as after a day
    with page_server(BACKENDS, **place):
        user.page.reload()
        expect(user.log.locator(".question figure img")).to_be_visible()
        expect(user.files).not_to_contain_text("r.pdf")
        user.button("Open page 1 of r.pdf").click()
        expect(user.page.get_by_role("dialog").get_by_alt_text("Page 1")).to_be_visible()


@pytest.fixture
def small_url(page_server, monkeypatch):
    """Its models are small enough to be guided, so the app does their sums."""
    monkeypatch.setattr("vlm_demo.backends.router.ModelRouter.billion_parameters", lambda *_: 0.5)
    with page_server(BACKENDS) as url:
        yield url


def test_a_summary_that_needs_no_model_replaces_the_last_one_everywhere(visit, small_url, chart):
    BACKENDS["first"] = small = SmallModel(None, None)
    small.says = {"value of June?": (" 310", 0.9), "value of March?": (" 120", 0.9)}
    user = visit(small_url, "reason")
    summary = user.log.locator(".summary .answer-text p").first
    user.ask("How much higher is June than March?", chart)
    expect(summary).to_have_text("190")
    edit(user, 2, "310 - 120 = 200.")
    expect_version(user, 2, 2)
    edit(user, 0, "The value of June is 400.")
    expect_version(user, 3, 3)
    user.button("Continue").first.click()
    expect_version(user, 4, 4)
    for _ in range(2):
        expect(summary).to_have_text("280")
        user.log.locator(".summary").get_by_role("button", name="Copy").click()
        copied = user.page.evaluate("navigator.clipboard.readText()")
        assert copied.startswith("280") and json.loads(user.download("JSON"))["summary"] == copied
        user.page.reload()


def test_the_first_run_outlasts_eleven_revisions(visit, url, chart):
    user = visit(url, "reason")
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
    for number in range(11, 0, -1):
        user.button("Previous version").click()
        expect_version(user, number, 12)
    expect(user.log.locator(".summary .answer-text")).to_have_text("Answer B.")


def test_a_comparison_stopped_before_any_text_keeps_the_finished_answers(visit, url, model):
    user = visit(url, "compare")
    user.ask("Total?")
    user.wait_for_answers(2)
    model.delay_s = BACKENDS["second"].delay_s = 60
    user.button("Retry").click()
    expect(user.log.locator(".working")).to_have_text(["Reading"] * 2)
    user.input.locator(".stop-button").click()
    expect_version(user, 1, 2)
    expect(user.answers).to_have_text(["Answer A.", "Other."])

    model.delay_s = BACKENDS["second"].delay_s = 0
    edit(user, 0, "Sum?")
    expect_version(user, 3, 3)
    expect(questions(user)).to_have_text(["Sum?"])
    assert "Turn 1, version 3 of 3" in user.download("Markdown")
