"""A new user's first minutes in a browser, on the default CPU models' real weights."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import REAL_MODEL_MS
from tests.support.files import text_picture, write_pdf
from vlm_demo.ui.assets import load_examples

pytestmark = [pytest.mark.browser, pytest.mark.real]
SETTINGS = {"device": "cpu", "detail": "low", "max_tokens": 48}


@pytest.fixture(scope="module")
def url(page_server):
    with page_server(**SETTINGS, tabs="chat,reason,compare") as url:
        yield url


def test_the_page_names_what_runs_and_each_example_is_answered_in_one_click(visit, url):
    user = visit(url)
    card = user.page.locator(".panel-card:visible")
    expect(card).to_contain_text("small model, chosen for this hardware")
    user.wait_until_idle()
    card.locator("input").click()
    leading = user.page.get_by_role("option").first
    expect(leading).to_contain_text("qwen2-vl-2b")
    expect(leading).to_contain_text("4.4 GB")
    user.page.keyboard.press("Escape")

    for example in load_examples("chat"):
        user.log.get_by_text(example.question).click()
        user.wait_for_answers(1, REAL_MODEL_MS)
        expect(user.answers).to_contain_text(example.answer)
        expect(user.facts).to_contain_text("smolvlm-500m")
        user.start_anew()
    expect(card).to_contain_text("Loaded on CPU")
    expect(card).to_contain_text("with int8 · SDPA attention")


def test_a_number_on_a_late_page_is_answered_and_highlighted(visit, url, tmp_path):
    pages = ["The council met again and talked about roads."] * 60  # alike, so read only once
    pages[52] = "The lighthouse has 417 steps."
    user = visit(url)
    user.ask("How many steps does the lighthouse have?", write_pdf(tmp_path / "town.pdf", pages))
    user.wait_for_answers(1, REAL_MODEL_MS)
    expect(user.answers).to_contain_text("417")
    user.log.get_by_role("button", name="Open page 53 of town.pdf").click()
    expect(user.page.get_by_role("dialog").locator("mark[title='417']")).to_be_in_viewport()


def test_each_example_fills_the_three_columns_and_a_planted_wrong_sum_is_flagged(visit, url):
    user = visit(url, "reason")
    for number, example in enumerate(load_examples("reason")):
        if number:
            user.start_anew("question")
        user.log.get_by_text(example.question).click()
        expect(user.button("Summarise again")).to_be_visible(timeout=REAL_MODEL_MS)
        expect(user.log.locator(".direct .answer-text")).not_to_be_empty()
        expect(user.log.locator(".step-title").last).to_have_text("2Calculate")
        answer, reason = user.log.locator(".summary .answer-text p").all_inner_texts()[:2]
        assert example.answer.lower() in answer.lower()
        assert len(reason.split()) > 4
        expect(user.log.locator(".mark")).to_be_visible()

    user.edit(1, "Together that is 30 + 12 = 52 boxes.")
    expect(user.log.locator(".chain .problem")).to_have_text("Arithmetic: 30 + 12 is 42, not 52.")
    expect(user.log.locator(".earlier .step")).to_have_count(2)
    expect(user.button("Summarise again")).to_be_visible(timeout=REAL_MODEL_MS)
    expect(user.log.locator(".summary .answer-text")).not_to_contain_text("52 boxes")

    user.edit(0, "The flat white is 9.75.")
    expect(user.log.locator(".chain .problem").first).to_have_text(
        "Picture: The chain gives 9.75 for Flat white, but the picture shows 4.00.",
        timeout=REAL_MODEL_MS,
    )
    user.log.locator(".summary").get_by_text("What the model saw").click()
    expect(user.log.locator(".summary pre")).to_contain_text("most expensive")


def test_500m_is_compared_with_256m(visit, url, tmp_path):
    text_picture("8264").save(tmp_path / "number.png")
    user = visit(url, "compare")
    user.ask("What number is shown?", tmp_path / "number.png")
    user.wait_for_answers(2, REAL_MODEL_MS)
    expect(user.log.locator("h3")).to_have_text(["A · smolvlm-500m", "B · smolvlm-256m"])
    expect(user.answers).to_contain_text(["8264", "8264"])
    user.page.get_by_label("Shade tokens by probability").check()
    tip = user.log.locator(".token-shade").first.get_attribute("data-tip")
    assert tip.count("%") == 6
