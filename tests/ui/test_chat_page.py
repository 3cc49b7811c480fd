"""The Chat tab in a browser, with scripted answers."""

import base64

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture, write_pdf
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.errors import ModelError
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import Sampling

pytestmark = pytest.mark.browser
BACKENDS = {}


@pytest.fixture(scope="module")
def url(page_server):
    BACKENDS.update(first=None, second=None)
    with page_server(BACKENDS, limits=Limits(file_mb=1)) as url:
        yield url


@pytest.fixture
def model(url):
    BACKENDS.update(first=ScriptedBackend(), second=ScriptedBackend(lambda _: "From the second."))
    return BACKENDS["first"]


@pytest.fixture
def user(visit, url, model):
    return visit(url)


def last_prompt(model):
    return prompt_of(model.requests[-1])


@pytest.mark.parametrize("size", [0, 3000, 1_500_000], ids=["empty", "cut off", "over the limit"])
def test_a_bad_file_is_dropped_the_question_stays_and_a_good_file_works(
    user, model, chart, tmp_path, size
):
    bad = tmp_path / "bad.jpg"
    text_picture("42").save(bad)
    bad.write_bytes(bad.read_bytes()[:size].ljust(size, b"\0"))
    user.ask("What number?", bad)
    expect(user.notice).to_contain_text("bad.jpg")
    expect(user.input.get_by_role("listitem")).to_have_count(0)
    expect(user.box).to_have_value("What number?")
    user.attach(chart)
    user.box.press("Enter")
    user.wait_for_answers(1)
    assert [prompt_of(request) for request in model.requests] == ["[user]<picture>What number?"]
    expect(user.notice).to_be_hidden()


def test_an_answer_runs_no_html_fetches_nothing_and_copies_unchanged(user, model):
    answer = (
        "<total> went from $1,200 to $3,400, so $x^2$ grew.\n\n"
        '![a](http://127.0.0.1:1/a.png) <img src="http://127.0.0.1:1/b.png"> <b>no</b> **yes**'
    )
    model.script = lambda _: answer
    user.ask("<img src=x onerror=alert(1)> **mine** $a$")
    user.wait_for_answers(1)
    expect(user.answers).to_contain_text("<total> went from $1,200 to $3,400")
    expect(user.log).to_contain_text("<img src=x onerror=alert(1)> **mine** $a$")
    expect(user.log.locator(".katex")).to_have_count(1)
    expect(user.log.locator("img, b")).to_have_count(0)
    expect(user.log.locator("strong")).to_have_text("yes")
    user.button("Copy").click()
    assert user.page.evaluate("navigator.clipboard.readText()") == answer


def test_a_locked_pdf_asks_for_its_password_and_then_pages_are_picked(user, model, tmp_path):
    user.ask(
        "Total?", write_pdf(tmp_path / "l.pdf", [f"Sheet {n}" for n in range(1, 16)], password="pw")
    )
    expect(user.notice).to_contain_text("l.pdf")
    for password in ("wrong", "pw"):
        user.files.get_by_label("Password").fill(password)
        with user.page.expect_response("**/queue/join*"):
            user.button("Unlock").click()
    user.button("Page 2").click()
    user.button("Later ›").click()
    user.button("Page 14").click()
    expect(user.files).to_contain_text("pages 2, 14 of 15")
    user.box.press("Enter")
    user.wait_for_answers(1)
    assert [word for word in last_prompt(model).split("\n") if "Sheet" in word] == [
        "Sheet 2",
        "Sheet 14",
    ]

    user.files.get_by_label("Pages, such as").fill("99")
    user.button("Pick").click()
    expect(user.files.locator(".problem")).to_contain_text("99")
    user.files.get_by_label("Pages, such as").fill("3")
    user.button("Pick").click()
    expect(user.files).to_contain_text("page 3 of 15")
    user.button("Retry").click()
    user.wait_until(lambda: len(model.requests) == 2)
    assert "Sheet 3" in last_prompt(model) and "Sheet 2" not in last_prompt(model)


def test_a_follow_up_keeps_the_context_on_another_model_and_an_edit_starts_from_there(
    user, model, chart
):
    user.ask("First?", chart)
    user.wait_for_answers(1)
    user.choose("chat-model", "second")
    user.ask("Next?")
    user.wait_for_answers(2)
    second = BACKENDS["second"]
    assert last_prompt(second) == "[user]<picture>First?\n[assistant]An answer.\n[user]Next?"

    user.button("Edit").first.click()
    editor = user.log.get_by_label("Edited text")
    expect(editor).to_have_value("First?")
    editor.fill("Changed <b>?")
    editor.press("Enter")
    expect(user.answers).to_have_text(["From the second."])
    assert last_prompt(second) == "[user]<picture>Changed <b>?"


def test_settings_reach_the_model_and_higher_detail_is_one_click(user, model, chart):
    settings = user.unfold("chat-settings")
    settings.get_by_label("System prompt").fill("Be brief.")
    settings.get_by_label("Length").fill("1")
    settings.get_by_label("Seed").fill("7")
    settings.get_by_label("number input for Temperature").fill("0.5")
    settings.get_by_label("low", exact=True).check()
    user.ask("What?", chart)
    user.wait_for_answers(1)
    request = model.requests[0]
    assert request.sampling == Sampling(max_tokens=1, temperature=0.5, top_p=1, seed=7)
    expect(user.facts).to_contain_text("first token in 0.5 s · 20.0 tokens/s · cut short")

    user.log.get_by_text("What the model saw").click()
    expect(user.log.locator(".seen pre")).to_have_text("[system]Be brief.\n[user]<picture>What?")
    expect(user.log.locator(".seen")).to_contain_text("103 prompt tokens")
    expect(user.log.locator(".seen img")).to_have_js_property("naturalWidth", 512)
    user.button("Ask again in medium detail").click()
    expect(user.button("Ask again in high detail")).to_be_visible()
    assert [request.detail for request in model.requests] == ["low", "medium"]


def test_a_failure_keeps_its_text_and_the_next_question_works(user, model):
    model.script = lambda _: ["Half an", ModelError("It ran out of memory.")]
    user.ask("One")
    expect(user.log.locator(".problem")).to_have_text("It ran out of memory.")
    expect(user.answers).to_have_text("Half an")
    model.script = lambda _: "Fine."
    user.ask("Two")
    expect(user.answers).to_have_text(["Half an", "Fine."])


def test_clearing_mid_answer_stops_it_and_the_text_does_not_come_back(user, model, chart):
    model.script, model.delay_s = lambda _: "word " * 500, 0.05
    user.ask("Long", chart)
    expect(user.answers).to_contain_text("word word")
    user.button("New conversation").click()
    user.wait_until(model.streams[0].cancelled.is_set)
    model.script = lambda _: "Fresh."
    expect(user.answers).to_have_count(0)
    user.ask("New")
    expect(user.answers).to_have_text(["Fresh."])
    assert last_prompt(model) == "[user]New"


def test_files_can_be_dropped_or_pasted_anywhere_and_removed_later(user, model, chart, tmp_path):
    deliver = """([kind, name, data]) => {
        const files = new DataTransfer();
        files.items.add(new File([Uint8Array.from(atob(data), c => c.charCodeAt(0))], name));
        const init = {bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files};
        document.querySelector("#chat-log").dispatchEvent(
            kind === "drop" ? new DragEvent(kind, init) : new ClipboardEvent(kind, init));
    }"""
    for kind, path in (("drop", chart), ("paste", write_pdf(tmp_path / "r.pdf", ["Sheet"]))):
        user.page.evaluate(deliver, [kind, path.name, base64.b64encode(path.read_bytes()).decode()])
        expect(user.files).to_contain_text(path.name)
    user.ask("Both?")
    user.wait_for_answers(1)
    assert last_prompt(model).count("<picture>") == 2
    user.button("Remove").first.click()
    expect(user.files).not_to_contain_text("r.pdf")
    user.ask("And now?")
    user.wait_for_answers(2)
    assert last_prompt(model).count("<picture>") == 1


def test_a_phone_needs_no_sideways_scrolling(visit, url, model, chart):
    model.script = lambda _: "x" * 300 + "\n\n|" + "column|" * 20 + "\n|" + "-|" * 20
    user = visit(url, viewport={"width": 375, "height": 740}, color_scheme="dark")
    user.ask("Wide?", chart)
    user.wait_for_answers(1)
    assert user.page.evaluate("document.documentElement.scrollWidth") <= 375
    reply = user.log.locator(".reply").bounding_box()
    assert reply["x"] + reply["width"] <= 375


def test_an_example_is_one_click_and_leaves_the_box_alone(user, model):
    user.box.fill("A draft")
    user.log.get_by_text("In this PDF").click()
    user.wait_for_answers(1)
    assert "184 tonnes" in last_prompt(model)
    expect(user.box).to_have_value("A draft")


def test_a_reload_keeps_the_conversation_for_that_tab_alone(visit, url, user, model, chart):
    user.ask("First?", chart)
    user.wait_for_answers(1)
    user.page.reload()
    expect(user.answers).to_have_text("An answer.")
    user.ask("Next?")
    user.wait_for_answers(2)
    assert last_prompt(model).startswith("[user]<picture>First?")
    expect(visit(url).log).to_contain_text("Ask about your own files")


def test_a_reader_can_scroll_up_and_type_on_while_an_answer_streams(user, model):
    model.script, model.delay_s = lambda _: "line\n\n" * 500, 0.05
    user.ask("Long")
    expect(user.box).to_have_value("")
    user.box.press_sequentially("next question")
    scroller = user.log.locator(".bubble-wrap")
    user.wait_until(lambda: scroller.evaluate("e => e.scrollTop") > 500)
    scroller.hover()
    user.page.mouse.wheel(0, -100_000)
    user.page.wait_for_timeout(1500)
    # Not always the very top: text that arrives as the wheel starts to turn shortens its way.
    top, height = scroller.evaluate("e => [e.scrollTop, e.scrollHeight]")
    user.wait_until(lambda: scroller.evaluate("e => e.scrollHeight") > height)
    assert scroller.evaluate("e => e.scrollTop") == top
    user.box.press("Enter")
    expect(user.notice).to_contain_text("still answering")
    user.button("Stop").click()
    expect(user.notice).to_be_hidden()
    expect(user.box).to_have_value("next question")
    assert last_prompt(model) == "[user]Long"


def test_a_typed_page_range_counts_without_pressing_pick(user, model, tmp_path):
    user.attach(write_pdf(tmp_path / "r.pdf", ["One", "Two"]))
    field = user.files.get_by_label("Pages, such as")
    field.fill("9")
    user.ask("Total?")
    expect(user.notice).to_contain_text("no page 9")
    expect(field).to_have_value("9")
    expect(user.box).to_have_value("Total?")
    field.fill("2")
    user.box.press("Enter")
    user.wait_for_answers(1)
    assert "Two" in last_prompt(model) and "One" not in last_prompt(model)
