"""The page by keyboard alone and on small screens, with scripted answers."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture, write_pdf

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "chat"}
PHONE, SHORT_LAPTOP = {"width": 375, "height": 740}, {"width": 1280, "height": 640}
WIDE_ANSWER = (
    f"{'w' * 120}\n\n{'| Heading ' * 9}|\n{'|---' * 9}|\n{'| 1,240 ' * 9}|\n\n"
    f"```\n{'code ' * 30}\n```\n\n$${'x + ' * 40}1$$"
)


def tab_to(user, control, key="Tab"):
    expect(control).to_be_visible()
    for _ in range(40):
        user.page.keyboard.press(key)
        if control.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"{key} never reached {control}")


def test_a_question_is_asked_and_edited_by_keyboard_alone(user, models, tmp_path):
    model = models["second"]
    page, keyboard = user.page, user.page.keyboard
    page.on("filechooser", lambda _: None)  # now, as listening starts later than a key is pressed
    picker = page.locator("#chat-model input")
    tab_to(user, picker)
    keyboard.press("ArrowDown")
    expect(picker).to_have_attribute("aria-activedescendant", re.compile("-1$"))
    keyboard.press("Enter")
    expect(picker).to_have_value("second")
    expect(picker).to_be_focused()
    expect(page.get_by_role("listbox")).to_have_count(0)

    tab_to(user, user.input.get_by_label("Upload a file"), "Shift+Tab")
    with page.expect_file_chooser() as chooser:
        keyboard.press("Enter")
    chooser.value.set_files(write_pdf(tmp_path / "report.pdf", ["Apples", "Pears"]))
    second_page = user.files.get_by_role("button", name="Page 2")
    tab_to(user, second_page)
    expect(page.get_by_role("listbox")).to_have_count(0)  # the picker was passed on the way
    expect(second_page).to_have_css("outline-style", "solid")
    keyboard.press("Space")
    expect(second_page).to_have_attribute("aria-pressed", "true")
    expect(second_page).to_be_focused()

    tab_to(user, user.box, "Shift+Tab")
    keyboard.type("Which fruit?\n")
    user.wait_for_answers(1)
    prompt = model.last_prompt
    assert "Pears" in prompt and "Apples" not in prompt
    expect(user.log.locator('[aria-label*="<div"]')).to_have_count(0)

    tab_to(user, user.button("Edit"), "Shift+Tab")
    keyboard.press("Enter")
    keyboard.press("Escape")
    expect(user.button("Edit")).to_be_focused()
    model.script = lambda _: "Pears."
    keyboard.press("Enter")
    keyboard.type(" Be brief.\n")
    expect(user.answers).to_have_text("Pears.")
    expect(user.box).to_be_focused()

    user.wait_until_idle()
    picker.press("Escape")  # a dropdown shut by keyboard opens at a click
    expect(picker).to_have_attribute("aria-expanded", "false")
    user.choose("chat-model", "first")
    expect(picker).to_have_value("first")


def test_a_refused_request_leaves_the_conversation_in_view_and_the_question_in_the_box(
    user, tmp_path
):
    user.ask("First?")
    user.wait_for_answers(1)
    user.attach(write_pdf(tmp_path / "a.pdf", ["Words"]))
    expect(user.files).to_contain_text("a.pdf")
    user.wait_until_idle()
    refusal = {"error": "You are not logged in: reload the page."}
    user.page.route("**/queue/join*", lambda route: route.fulfill(status=401, json=refusal))
    user.button("Retry").click()
    expect(user.page.get_by_text(refusal["error"]).first).to_be_visible()
    expect(user.log.get_by_text("Error", exact=True)).to_be_hidden()
    user.button("Copy").click()

    refusal["error"] = "No!"
    user.ask("Second?")
    expect(user.page.get_by_text("No!").first).to_be_visible()
    expect(user.box).to_have_value("Second?")
    user.wait_until_idle()
    user.page.unroute("**/queue/join*")
    user.box.press("Enter")
    user.wait_for_answers(2)
    expect(user.log.locator(".question").last).to_contain_text("a.pdf")


def test_no_tab_scrolls_sideways_on_a_phone(visit, page_server, model, tmp_path):
    model.script = lambda _: WIDE_ANSWER
    text_picture("42").save(picture := tmp_path / f"{'long' * 30}.png")
    with page_server({"first": model}) as url:
        user = visit(url, viewport=PHONE)
        for tab in ("batch", "transcribe", "chat", "compare", "reason"):
            user.open_tab(tab)
            expect(user.log.locator(".welcome")).to_be_visible()
            assert user.overflow() <= 0, tab
            if tab in ("transcribe", "batch"):
                continue
            user.ask("q" * 120, picture)
            expect(user.log.get_by_label("Download JSON")).to_be_visible()
            assert user.overflow() <= 0, tab
            reply = user.log.locator(".reply").first.bounding_box()
            assert reply["x"] + reply["width"] <= PHONE["width"], tab
        direct, chain, summary = (each.bounding_box() for each in user.log.locator(".pane").all())
        assert direct["y"] < chain["y"] < summary["y"]


def test_on_a_short_screen_the_message_box_stays_in_view_and_an_example_gives_it_the_focus(
    visit, url, tmp_path
):
    user = visit(url, viewport=SHORT_LAPTOP)
    user.page.locator("#saved-opener").click()
    expect(user.log.get_by_role("heading")).to_be_in_viewport(ratio=1)
    (tmp_path / "empty.png").touch()
    user.ask("One\ntwo\nthree", tmp_path / "empty.png", write_pdf(tmp_path / "a.pdf", ["Words"]))
    expect(user.notice).to_contain_text("empty.png")
    expect(user.input).to_be_in_viewport(ratio=1)

    user.box.fill("")
    tab_to(user, user.log.locator(".example").first, "Shift+Tab")
    user.page.keyboard.press("Enter")
    user.wait_for_answers(1)
    expect(user.box).to_be_focused()
