"""Reason and Compare in a browser, on real SmolVLM weights."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import REAL_MODEL_MS
from tests.support.files import text_picture
from vlm_demo.ui.assets import load_examples

pytestmark = [pytest.mark.browser, pytest.mark.real]
EXAMPLES = load_examples("reason")


def wait_for_summary(user):
    expect(user.button("Summarise again")).to_be_visible(timeout=REAL_MODEL_MS)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.file.name)
def test_an_example_fills_the_three_columns(visit, real_server, example):
    user = visit(real_server, "reason")
    user.log.get_by_text(example.question).click()
    wait_for_summary(user)
    expect(user.log.locator(".direct .answer-text")).not_to_be_empty()
    expect(user.log.locator(".step")).to_have_count(3)
    answer, reason = user.log.locator(".summary .answer-text p").all_inner_texts()[:2]
    assert example.answer.lower() in answer.lower()
    assert len(reason.split()) > 4
    expect(user.log.locator(".mark")).to_be_visible()


def test_a_planted_wrong_sum_is_flagged_and_the_summary_reruns(visit, real_server):
    user = visit(real_server, "reason")
    user.log.get_by_text(EXAMPLES[0].question).click()
    wait_for_summary(user)
    user.button("Edit").nth(1).click()
    user.log.get_by_label("Edited text").fill("Together that is 30 + 12 = 52 boxes.")
    user.button("Save and summarise").click()
    expect(user.log.locator(".chain .problem")).to_have_text("Arithmetic: 30 + 12 is 42, not 52.")
    expect(user.log.locator(".earlier .step")).to_have_count(3)
    wait_for_summary(user)
    expect(user.log.locator(".summary .answer-text")).not_to_be_empty()
    user.log.locator(".summary").get_by_text("What the model saw").click()
    expect(user.log.locator(".summary pre")).to_contain_text("30 + 12 is 42, not 52.")


def test_stop_ends_all_columns(visit, real_server, tmp_path):
    text_picture("Stop 17").save(tmp_path / "sign.png")
    user = visit(real_server, "reason")
    user.ask("Describe this sign at length.", tmp_path / "sign.png")
    expect(user.log.locator(".step")).to_be_visible(timeout=REAL_MODEL_MS)
    user.button("Stop").click()
    expect(user.log.locator(".working")).to_have_count(0)
    expect(user.log.locator(".chain .facts")).to_contain_text("stopped")
    expect(user.log.locator(".summary .facts")).to_contain_text("stopped")


def test_500m_is_compared_with_256m(visit, real_server, tmp_path):
    text_picture("8264").save(tmp_path / "number.png")
    user = visit(real_server, "compare")
    user.ask("What number is shown?", tmp_path / "number.png")
    user.wait_for_answers(2, REAL_MODEL_MS)
    expect(user.log.locator("h3")).to_have_text(["A · smolvlm-500m", "B · smolvlm-256m"])
    expect(user.answers).to_contain_text(["8264", "8264"])
    user.page.get_by_label("Shade tokens by probability").check()
    tip = user.log.locator(".token-shade").first.get_attribute("data-tip")
    assert tip.count("%") == 6
