"""The page by keyboard alone and on small screens, with scripted answers."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture, write_pdf
from tests.support.scripted import ScriptedBackend, prompt_of

pytestmark = pytest.mark.browser
BACKENDS = {"first": None, "second": None}
PHONE, SHORT_LAPTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 640}
WIDE_ANSWER = (
    f"{'w' * 120}\n\n{'| Heading ' * 9}|\n{'|---' * 9}|\n{'| 1,240 ' * 9}|\n\n"
    f"```\n{'code ' * 30}\n```\n\n$${'x + ' * 40}1$$"
)


@pytest.fixture(scope="module")
def url(page_server):
    with page_server(BACKENDS, reranker="none") as url:
        yield url


@pytest.fixture(autouse=True)
def model():
    BACKENDS.update(first=ScriptedBackend(), second=ScriptedBackend())
    return BACKENDS["second"]


def tab_to(user, control, key="Tab"):
    expect(control).to_be_visible()
    for _ in range(40):
        user.page.keyboard.press(key)
        if control.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"{key} never reached {control}")


def overflow(user):
    return user.page.evaluate("document.documentElement.scrollWidth - innerWidth")


def test_a_question_is_asked_and_edited_by_keyboard_alone(visit, url, model, tmp_path):
    user = visit(url)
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
    prompt = prompt_of(model.requests[-1])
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


def test_a_dropdown_shut_by_keyboard_opens_at_a_click(visit, url):
    user = visit(url)
    picker = user.page.locator("#chat-model input")
    picker.press("Escape")
    expect(picker).to_have_attribute("aria-expanded", "false")
    user.choose("chat-model", "second")
    expect(picker).to_have_value("second")


def test_an_example_started_by_keyboard_leaves_the_focus_in_the_message_box(visit, url):
    user = visit(url, "compare")
    tab_to(user, user.log.locator(".example").first)
    user.page.keyboard.press("Enter")
    user.wait_for_answers(2)
    expect(user.box).to_be_focused()


def test_a_refused_request_leaves_the_conversation_in_view(visit, url):
    user = visit(url)
    user.ask("First?")
    user.wait_for_answers(1)
    refusal = {"error": "You are not logged in: reload the page."}
    user.page.route("**/queue/join*", lambda route: route.fulfill(status=401, json=refusal))
    user.button("Retry").click()
    expect(user.page.get_by_text(refusal["error"]).first).to_be_visible()
    expect(user.log.get_by_text("Error", exact=True)).to_be_attached()
    expect(user.log.get_by_text("Error", exact=True)).to_be_hidden()
    user.button("Copy").click()


def test_a_refused_question_is_back_in_the_box(visit, url, tmp_path):
    user = visit(url)
    user.ask("First?")
    user.wait_for_answers(1)
    user.attach(write_pdf(tmp_path / "a.pdf", ["Words"]))
    expect(user.files).to_contain_text("a.pdf")
    user.page.route(
        "**/queue/join*", lambda route: route.fulfill(status=401, json={"error": "No!"})
    )
    user.ask("Second?")
    expect(user.page.get_by_text("No!").first).to_be_visible()
    expect(user.box).to_have_value("Second?")

    user.page.unroute("**/queue/join*")
    user.box.press("Enter")
    user.wait_for_answers(2)
    expect(user.log.locator(".question").last).to_contain_text("a.pdf")


def test_a_tab_with_no_examples_offers_none(visit, page_server, tmp_path):
    (tmp_path / "examples.toml").touch()
    with page_server(BACKENDS, examples=tmp_path / "examples.toml") as url:
        user = visit(url, "transcribe")
        expect(user.log.locator(".welcome p")).to_have_text(re.compile(r"Add a file\.$"))


def test_no_tab_scrolls_sideways_on_a_phone(visit, url, tmp_path):
    for backend in BACKENDS.values():
        backend.script = lambda _: WIDE_ANSWER
    picture = tmp_path / f"{'long' * 30}.png"
    text_picture("42").save(picture)
    user = visit(url, viewport=PHONE)
    for tab in ("chat", "reason", "compare", "transcribe", "batch"):
        user.open_tab(tab)
        log, composer = (user.page.locator(f"#{tab}-{part}") for part in ("log", "input"))
        expect(log.locator(".welcome")).to_be_visible()
        assert overflow(user) <= 0, tab
        if tab in ("transcribe", "batch"):
            continue
        composer.locator("input[type=file]").set_input_files(picture)
        composer.locator("textarea").fill("q" * 120)
        composer.locator("textarea").press("Enter")
        expect(log.get_by_label("Download JSON")).to_be_visible()
        assert overflow(user) <= 0, tab


def test_the_message_box_stays_in_view_on_a_short_screen(visit, url, tmp_path):
    user = visit(url, viewport=SHORT_LAPTOP)
    user.page.locator("#saved-opener").click()
    expect(user.log.get_by_role("heading")).to_be_in_viewport(ratio=1)
    (tmp_path / "empty.png").touch()
    user.ask("One\ntwo\nthree", tmp_path / "empty.png", write_pdf(tmp_path / "a.pdf", ["Words"]))
    expect(user.notice).to_contain_text("empty.png")
    expect(user.input).to_be_in_viewport(ratio=1)
