"""What one piece of work must not leave behind for the next, or take from it, in a browser."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture
from tests.support.scripted import prompt_of
from vlm_demo.server.cleanup import Cleanup

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "chat,reason,transcribe,batch"}


@pytest.fixture(scope="module", autouse=True)
def tidiers():
    made, create = [], Cleanup.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cleanup, "__init__", lambda *args: made.append(args[0]) or create(*args))
        yield made


def test_an_example_leaves_the_prompt_once_the_visitor_brings_a_file(user, model, chart):
    user.log.locator(".example").first.click()
    user.wait_for_answers(1)
    user.page.wait_for_function("() => vlmDemo.bookmark('chat')")
    user.page.evaluate("sessionStorage.removeItem('vlmDemoSecret')")  # as after a restart
    user.page.reload()
    user.wait_for_answers(1)
    user.ask("Why?")
    user.wait_for_answers(2)
    assert model.last_prompt.startswith("[user]<picture>")

    user.ask("And mine?", chart)
    user.wait_for_answers(3)
    assert model.last_prompt == "[user]<picture>And mine?"
    expect(user.files.locator("strong")).to_have_text(["chart.png"])
    expect(user.log.locator(".question figcaption").filter(has_text="rentals")).to_have_count(1)


def test_on_reason_and_transcribe_no_example_or_chain_outlives_its_question(user, model, chart):
    user.open_tab("reason")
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

    user.open_tab("transcribe")
    user.log.locator(".example").click()
    expect(user.files).to_contain_text("ferries.pdf")
    user.attach(chart)
    expect(user.files.locator("strong")).to_have_text(["chart.png"])


def test_neither_deleting_nor_tidying_takes_a_file_from_another_tab(user, tidiers, chart):
    page = user.page
    text_picture("Nobody else's").save(chart)
    user.ask("Mine?", chart)
    user.wait_for_answers(1)
    user.open_tab("batch")
    user.attach(chart)
    expect(user.files).to_contain_text("chart.png")
    page.locator("#saved-opener").click()
    user.button("Delete Mine?").click()
    user.button("Delete for good").click()
    expect(page.locator(".saved-title")).to_have_count(0)
    for path in Path(os.environ["GRADIO_TEMP_DIR"]).glob("received/*/*/*"):
        os.utime(path, (0, 0))
    tidiers[0].tidy()

    page.locator("#batch-asking").get_by_role("textbox").first.fill("What number?")
    user.button("Run").click()
    expect(user.log).to_contain_text("An answer.")
