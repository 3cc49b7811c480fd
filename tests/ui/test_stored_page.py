"""Runs and transcriptions under Saved work, in a browser."""

import threading

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture, write_pdf
from tests.support.scripted import ScriptedBackend, prompt_of

pytestmark = pytest.mark.browser


def test_both_kinds_outlive_the_page_and_the_server(page_server, place, visit, tmp_path):
    gate = threading.Event()

    def script(request):
        assert "Q1" in prompt_of(request) or gate.wait(60)
        yield "Yes"

    served = {"backends": {"first": ScriptedBackend(script)}, "tabs": "transcribe,batch", **place}
    text_picture("a", (64, 48)).save(tmp_path / "a.png")
    (tmp_path / "quiz.csv").write_text("image,question,answer\na.png,Q1,Yes\na.png,Q2,No\n")
    with page_server(**served) as url:
        user = visit(url, "transcribe")
        page = user.page
        page.locator("#transcribe-method").get_by_label("layout").check()
        user.attach(write_pdf(tmp_path / "minutes.pdf", ["The minutes of the annual meeting"]))
        expect(user.files).to_contain_text("minutes.pdf")
        user.button("Transcribe").click()
        expect(user.answers).to_contain_text("annual meeting", timeout=120_000)
        user.open_tab("batch")
        user.attach(tmp_path / "quiz.csv", tmp_path / "a.png")
        expect(user.files).to_contain_text("quiz.csv")
        user.button("Run").click()
        expect(user.progress).to_contain_text("1 of 2 rows done")

        page.goto(f"{url}gradio_api/none")
        page.evaluate("sessionStorage.clear()")  # as in a new browser tab
        page.goto(url)
        user.open_tab("batch")
        expect(user.progress).to_contain_text(" left")
        page.locator("#saved-opener").click()
        expect(page.locator("#saved-list li").first).to_contain_text("Batch · running")
        page.goto(f"{url}gradio_api/none")

    gate.set()
    with page_server(**served):
        page.goto(url)
        user.open_tab("batch")
        expect(user.progress).to_contain_text("2 of 2 rows done")
        page.locator("#saved-opener").click()
        expect(page.locator(".saved-title")).to_have_text(["quiz.csv · first", "minutes.pdf"])
        user.button("Rename minutes.pdf").click()
        page.get_by_label("New name").fill("<b>May")
        page.keyboard.press("Enter")
        user.button("<b>May").click()
        expect(page.locator("#transcribe-method").get_by_label("layout")).to_be_checked()
        assert user.download("Markdown").strip().endswith("The minutes of the annual meeting")
        user.button("Delete <b>May").click()
        user.button("Delete for good").click()
        expect(page.locator("#transcribe-log .welcome")).to_be_visible()
        expect(page.locator(".saved-title")).to_have_count(1)
        page.goto("about:blank")
