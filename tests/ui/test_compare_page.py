"""The Compare tab in a browser, with scripted answers."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.files import write_pdf
from vlm_demo.core.errors import ModelError

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "compare"}


@pytest.fixture(autouse=True)
def _answers(models):
    models["first"].script = lambda _: "The total is $42 <b>."
    models["second"].script = lambda _: "The total is $47 <b>."


def test_both_sides_answer_and_follow_up_in_turn_if_need_be_and_one_can_fail(
    user, models, tmp_path, monkeypatch
):
    user.ask("Total?", write_pdf(tmp_path / "r.pdf", ["Printed words"]))
    user.wait_for_answers(2)
    assert [each.last_prompt for each in models.values()] == ["[user]<picture>Total?"] * 2

    monkeypatch.setattr("vlm_demo.backends.router.ModelRouter.fit_together", lambda *_: False)
    user.page.get_by_label("Send PDF text layers").check()
    user.ask("Sure?")
    user.wait_for_answers(4)
    expect(user.log).to_contain_text("they answer in turn")
    first, second = (each.last_prompt for each in models.values())
    assert "Printed words" in first and first.replace("$42", "$47") == second
    assert user.download("Markdown").count("The total is $47 <b>.") == 2

    models["first"].script = lambda _: [ModelError("It ran out of memory.")]
    user.ask("And now?")
    expect(user.log.locator(".problem")).to_have_text("It ran out of memory.")
    expect(user.answers.filter(has_text="$47")).to_have_count(3)


def test_the_switches_mark_words_and_shade_tokens_on_the_page_and_in_every_download(user, tmp_path):
    user.attach(write_pdf(tmp_path / "r.pdf", ["Sum: 1", "Sum: 42 in all", "Sum: 3"]))
    user.button("Page 2").click()
    expect(user.files).to_contain_text("page 2 of 3")
    user.ask("Total?")
    expect(user.log.locator(".verdict")).to_contain_text("47")
    user.page.get_by_label("Mark the words that differ").check()
    expect(user.log.locator("mark")).to_have_text(["42", "47"])
    user.page.get_by_label("Shade tokens by probability").check()
    expect(user.log.locator(".token-shade")).to_have_count(10)
    expect(user.answers).to_have_text(["The total is $42 <b>.", "The total is $47 <b>."])
    token = user.log.locator(".token-shade").first
    token.hover()
    assert "Chosen at 90.5%" in token.evaluate("e => getComputedStyle(e, '::after').content")

    html, markdown = user.download("HTML"), user.download("Markdown")
    for text in (html, markdown):
        assert text.count("Page used from r.pdf: 2") == 2
        assert text.count("not found in the text") == 1
        assert "Pages picked in r.pdf: 2" in text and "Words that differ: 47" in text
        assert "The 90.5%" in text
    assert "<mark>47</mark>" in html and "<b>" not in html
    (turn,) = json.loads(user.download("JSON"))["turns"]
    assert turn["picked"] == [{"file": "r.pdf", "pages": [2]}]
    assert [side["differing_words"] for side in turn["sides"]] == [["42"], ["47"]]
    assert [len(side.get("not_found", ())) for side in turn["sides"]] == [0, 1]
