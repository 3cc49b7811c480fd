"""What one piece of work must not leave behind for the next, or take from it, in a browser."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.errors import ModelError
from vlm_demo.server.cleanup import Cleanup

pytestmark = pytest.mark.browser
BACKENDS = {"first": None, "second": None}


@pytest.fixture(scope="module")
def tidiers():
    made, create = [], Cleanup.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cleanup, "__init__", lambda *args: made.append(args[0]) or create(*args))
        yield made


@pytest.fixture(scope="module")
def url(page_server, tidiers):
    with page_server(BACKENDS) as url:
        yield url


@pytest.fixture(autouse=True)
def model():
    BACKENDS.update(first=ScriptedBackend(), second=ScriptedBackend())
    return BACKENDS["first"]


@pytest.mark.parametrize(("tab", "answers"), [("chat", 1), ("compare", 2)])
def test_an_example_leaves_the_prompt_once_the_visitor_brings_a_file(
    visit, url, model, chart, tab, answers
):
    user = visit(url, tab)
    user.log.locator(".example").first.click()
    user.wait_for_answers(answers)
    user.page.evaluate("sessionStorage.removeItem('vlmDemoSecret')")  # as after a restart
    user.wait_until(lambda: user.page.evaluate(f"vlmDemo.bookmark('{tab}')"))
    user.page.reload()
    user.wait_for_answers(answers)
    user.ask("Why?")
    user.wait_for_answers(2 * answers)
    assert prompt_of(model.requests[-1]).startswith("[user]<picture>")

    user.ask("And mine?", chart)
    user.wait_for_answers(3 * answers)
    assert prompt_of(model.requests[-1]) == "[user]<picture>And mine?"
    expect(user.files.locator("strong")).to_have_text(["chart.png"])
    expect(user.log.locator(".question figcaption").filter(has_text="rentals")).to_have_count(1)


def test_on_reason_neither_an_example_nor_a_chain_outlives_its_question(visit, url, model, chart):
    user = visit(url, "reason")
    chain = user.unfold("reason-own-chain").locator("textarea")
    chain.fill("1. Look: Plums lead.")
    user.page.locator("#reason-own-chain").get_by_role("button").first.click()
    user.log.locator(".example").first.click()
    expect(user.button("Summarise again")).to_be_visible()
    expect(user.log.locator(".step")).to_contain_text("Plums lead.")
    user.ask("And mine?", chart)
    expect(user.log.locator(".question-text")).to_have_text("And mine?")
    user.wait_for_answers(3)
    prompts = [prompt_of(request) for request in model.requests[2:]]
    assert [(p.count("<picture>"), "Plums" in p) for p in prompts] == [(1, False)] * 3
    expect(chain).to_have_value("")


def test_on_transcribe_the_visitors_file_takes_the_examples_place(visit, url, chart):
    user = visit(url, "transcribe")
    user.log.locator(".example").click()
    expect(user.files).to_contain_text("ferries.pdf")
    user.attach(chart)
    expect(user.files.locator("strong")).to_have_text(["chart.png"])


def test_neither_deleting_nor_tidying_takes_a_file_from_another_tab(visit, url, tidiers, chart):
    user = visit(url)
    page = user.page
    text_picture("Nobody else's").save(chart)
    user.ask("Mine?", chart)
    user.wait_for_answers(1)
    user.open_tab("batch")
    page.locator("#batch-input input[type=file]").set_input_files(chart)
    expect(page.locator("#batch-files")).to_contain_text("chart.png")
    page.locator("#saved-opener").click()
    user.button("Delete Mine?").click()
    user.button("Delete for good").click()
    expect(page.locator(".saved-title")).to_have_count(0)
    for path in Path(os.environ["GRADIO_TEMP_DIR"]).glob("received/*/*/*"):
        os.utime(path, (0, 0))
    tidiers[0].tidy()

    page.locator("#batch-asking").get_by_role("textbox").first.fill("What number?")
    user.button("Run").click()
    expect(page.locator("#batch-log")).to_contain_text("An answer.")


def test_a_visitor_is_not_told_to_run_a_command(visit, url, model, caplog):
    message = "big/model is gated: accept its terms, then log in with `hf auth login`."
    model.script = lambda _: [ModelError(message)]
    user = visit(url)
    user.ask("Hello?")
    expect(user.log.get_by_role("alert")).to_contain_text("big/model is gated. Whoever runs")
    assert "auth login" not in user.download("Markdown") + user.log.inner_text()
    assert message in caplog.messages
