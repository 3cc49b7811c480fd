"""The Chat tab in a browser, with scripted answers."""

import base64

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture, write_pdf
from tests.support.scripted import prompt_of
from vlm_demo.core.errors import ModelError
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import Sampling

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "chat", "limits": Limits(file_mb=1)}


def test_bad_files_are_dropped_the_question_stays_and_a_good_file_works(
    user, model, chart, tmp_path
):
    text_picture("42").save(whole := tmp_path / "whole.jpg")
    user.box.fill("What number?")
    for name, size in {"empty.jpg": 0, "cut-off.jpg": 3000, "too-large.jpg": 1_500_000}.items():
        (tmp_path / name).write_bytes(whole.read_bytes()[:size].ljust(size, b"\0"))
        user.attach(tmp_path / name)
        user.box.press("Enter")
        expect(user.notice).to_contain_text(name)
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
    assert user.clipboard() == answer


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
    assert [word for word in model.last_prompt.split("\n") if "Sheet" in word] == [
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
    assert "Sheet 3" in model.last_prompt and "Sheet 2" not in model.last_prompt


def test_a_typed_page_range_counts_without_pressing_pick(user, model, tmp_path):
    def ask_about(pages):
        field.fill(pages)
        user.box.focus()
        user.wait_until_idle()
        user.box.press("Enter")

    user.attach(write_pdf(tmp_path / "r.pdf", ["One", "Two"]))
    user.box.fill("Total?")
    field = user.files.get_by_label("Pages, such as")
    ask_about("9")
    expect(user.notice).to_contain_text("no page 9")
    expect(field).to_have_value("9")
    expect(user.box).to_have_value("Total?")
    ask_about("2")
    user.wait_for_answers(1)
    assert "Two" in model.last_prompt and "One" not in model.last_prompt


def test_a_follow_up_after_a_reload_keeps_the_context_and_an_edit_starts_from_there(
    user, models, chart
):
    user.ask("First?", chart)
    user.wait_for_answers(1)
    user.page.reload()
    expect(user.answers).to_have_text("An answer.")
    user.wait_until_idle()
    user.choose("chat-model", "second")
    user.ask("Next?")
    user.wait_for_answers(2)
    second = models["second"]
    assert second.last_prompt == "[user]<picture>First?\n[assistant]An answer.\n[user]Next?"

    user.button("Edit").first.click()
    editor = user.log.get_by_label("Edited text")
    expect(editor).to_have_value("First?")
    editor.fill("Changed <b>?")
    editor.press("Enter")
    expect(user.answers).to_have_text(["Another answer."])
    assert second.last_prompt == "[user]<picture>Changed <b>?"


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


def test_a_failure_keeps_its_text_and_a_visitor_is_not_told_to_run_a_command(user, model, caplog):
    model.script = lambda _: ["Half an", ModelError("It ran out of memory.")]
    user.ask("One")
    expect(user.log.locator(".problem")).to_have_text("It ran out of memory.")
    expect(user.answers).to_have_text("Half an")
    user.wait_until_idle()
    model.script = lambda _: "Fine."
    user.ask("Two")
    expect(user.answers).to_have_text(["Half an", "Fine."])
    user.wait_until_idle()

    message = "big/model is gated: accept its terms, then log in with `hf auth login`."
    model.script = lambda _: [ModelError(message)]
    user.ask("Three")
    expect(user.log.get_by_role("alert").last).to_contain_text("big/model is gated. Whoever runs")
    assert "auth login" not in user.download("Markdown") + user.log.inner_text()
    assert message in caplog.messages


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
    assert model.last_prompt.count("<picture>") == 2
    user.button("Remove").first.click()
    expect(user.files).not_to_contain_text("r.pdf")
    user.ask("And now?")
    user.wait_for_answers(2)
    assert model.last_prompt.count("<picture>") == 1


def test_a_reader_can_scroll_up_and_type_on_while_an_answer_streams(user, model):
    model.script, model.delay_s = lambda _: "line\n\n" * 500, 0.05
    user.ask("Long")
    expect(user.box).to_have_value("")
    user.box.press_sequentially("next question")
    scroller = user.log.locator(".bubble-wrap")
    user.wait_until(lambda: scroller.evaluate("e => e.scrollTop") > 200)
    scroller.hover()

    def wheel_to_the_top():  # text that arrives as the wheel starts to turn can shorten its way
        user.page.mouse.wheel(0, -100_000)
        user.settle(scroller)
        return scroller.evaluate("e => e.scrollTop") == 0

    user.wait_until(wheel_to_the_top)
    height = scroller.evaluate("e => e.scrollHeight")
    user.wait_until(lambda: scroller.evaluate("e => e.scrollHeight") > height + 100)
    assert scroller.evaluate("e => e.scrollTop") == 0
    user.box.press("Enter")
    expect(user.notice).to_contain_text("still answering")
    user.button("Stop").click()
    expect(user.notice).to_be_hidden()
    expect(user.box).to_have_value("next question")
    assert model.last_prompt == "[user]Long"


def test_an_example_leaves_the_box_alone_and_clearing_mid_answer_stops_it_for_good(user, model):
    model.script, model.delay_s = lambda _: "word " * 2000, 0.05
    user.box.fill("A draft")
    user.log.get_by_text("In this PDF").click()
    expect(user.answers).to_contain_text("word word")
    assert "184 tonnes" in model.last_prompt
    expect(user.box).to_have_value("A draft")

    user.start_anew()
    user.wait_until(model.streams[0].cancelled.is_set)
    model.script = lambda _: "Fresh."
    user.ask("New")
    expect(user.answers).to_have_text(["Fresh."])
    assert model.last_prompt == "[user]New"
