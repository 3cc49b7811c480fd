"""A new user's first minutes, on the default CPU model's real weights."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import REAL_MODEL_MS
from tests.support.files import text_picture
from vlm_demo.ui.assets import load_examples

pytestmark = [pytest.mark.browser, pytest.mark.real]
EXAMPLES = load_examples("chat")


def test_an_uploaded_number_is_read_and_the_page_names_what_runs(visit, real_server, tmp_path):
    user = visit(real_server)
    card = user.page.locator(".panel-card:visible")
    expect(card).to_contain_text("small model, chosen for this hardware")
    card.locator("input").click()
    leading = user.page.get_by_role("option").first
    expect(leading).to_contain_text("qwen2-vl-2b")
    expect(leading).to_contain_text("4.4 GB")
    user.page.keyboard.press("Escape")

    text_picture("5907").save(tmp_path / "number.png")
    user.ask("What number is shown?", tmp_path / "number.png")
    user.wait_for_answers(1, REAL_MODEL_MS)
    expect(user.answers).to_contain_text("5907")
    expect(user.facts).to_contain_text("smolvlm-500m")
    expect(card).to_contain_text("Loaded on CPU")
    expect(card).to_contain_text("SDPA attention")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.file.name)
def test_each_example_is_answered_correctly_in_one_click(visit, real_server, example):
    user = visit(real_server)
    user.log.get_by_text(example.question).click()
    user.wait_for_answers(1, REAL_MODEL_MS)
    expect(user.answers).to_contain_text(example.answer)
