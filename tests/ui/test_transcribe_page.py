"""The Transcribe tab in a browser: a scripted model, and the real layout method."""

import json
import re
import threading

import pymupdf
import pytest
from playwright.sync_api import expect

from tests.support.files import write_pdf
from tests.support.pages import scan
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.limits import Limits
from vlm_demo.ui.assets import load_examples

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "transcribe", "limits": Limits(file_mb=0.2)}
HEADER = (
    "---\nprimary_language: en\nis_rotation_valid: true\nrotation_correction: 0\n"
    "is_table: true\nis_diagram: false\n---\n"
)
TABLE = (
    '<table><tr><th colspan="2">Both<img src="/missing.png"></th></tr>'
    r"<tr><td>$5</td><td>\(x^2\)</td></tr></table>"
)


@pytest.fixture
def user(user):
    user.pages = user.log.locator(".transcript")
    return user


def use_model(user, models, script):
    models["first"] = ScriptedBackend(script, context_tokens=20_000)
    user.page.locator("#transcribe-method").get_by_label("model").check()
    expect(user.page.locator("#transcribe-advice")).to_contain_text("first reads each page")


def download(user, label):
    return user.downloaded(user.button(f"Download {label}")).path().read_text()


def drop(user, path):
    user.log.evaluate(
        """(log, [name, bytes]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
            log.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        [path.name, list(path.read_bytes())],
    )


def test_the_example_is_transcribed_in_one_click(user):
    (example,) = load_examples("transcribe")
    user.log.get_by_text(example.question).click()
    expect(user.progress).to_contain_text("2 of 2 pages done", timeout=120_000)
    expect(user.pages.first.get_by_role("cell", name="86,300")).to_be_visible()
    expect(user.pages.last.locator(".answer-text")).to_contain_text(example.answer)
    expect(user.log.locator(".badge")).to_have_text(["Made by layout"] * 2)


def test_stop_keeps_finished_pages_and_continue_does_the_rest(user, models, tmp_path):
    allowed, asked = threading.Event(), []

    def script(request):
        asked.append(int(re.search(r"Sheet (\d+)", prompt_of(request))[1]))
        if asked[-1] == 3:
            allowed.wait(60)
        return f"{HEADER}Sheet {asked[-1]}\n\n{TABLE}"

    use_model(user, models, script)
    user.attach(write_pdf(tmp_path / "long.pdf", [f"Sheet {n}" for n in range(1, 13)]))
    expect(user.files).to_contain_text("every page is read")
    user.button("Transcribe").click()
    expect(user.pages).to_have_count(2)
    expect(user.pages.first.locator("th")).to_have_attribute("colspan", "2")
    expect(user.pages.first.locator("td .katex")).to_have_count(1)
    expect(user.pages.first.locator("img")).to_have_count(1)
    user.button("Stop").click()
    assert download(user, "Markdown") == f"Sheet 1\n\n{TABLE}\n\nSheet 2\n\n{TABLE}\n"
    allowed.set()

    user.page.reload()
    expect(user.progress).to_contain_text("2 of 12 pages done")
    user.button("Continue").click()
    expect(user.progress).to_contain_text("12 of 12 pages done")
    record = json.loads(download(user, "Dolma JSONL"))
    assert record["attributes"]["method"] == ["model"] * 12
    assert asked == [1, 2, 3, *range(3, 13)]

    expect(user.pages).to_have_count(5)
    user.log.get_by_role("button", name="Later").first.click()
    expect(user.pages.first).to_contain_text("long.pdf, page 6")
    user.log.get_by_label("Page number").fill("2")
    user.button("Go").click()
    expect(user.pages.first).to_contain_text("long.pdf, page 1")
    user.button("Last »").first.click()
    expect(user.pages.locator("h3")).to_have_text(["long.pdf, page 11", "long.pdf, page 12"])

    user.button("Page 2").click()
    expect(user.progress).to_contain_text("1 of 1 page done")
    expect(user.pages.locator("h3")).to_have_text(["long.pdf, page 2"])
    assert download(user, "Markdown") == f"Sheet 2\n\n{TABLE}\n"
    user.page.get_by_label("Mark where each page begins").check()
    assert download(user, "Markdown") == f"<!-- page 2 -->\n\nSheet 2\n\n{TABLE}\n"


def test_files_of_one_stem_get_their_own_downloads_and_their_notes(user, models, tmp_path):
    use_model(
        user,
        models,
        lambda request: HEADER + ("Typed" if "Minutes" in prompt_of(request) else "Shot"),
    )
    with pymupdf.open(write_pdf(tmp_path / "plain.pdf", ["Minutes"])) as document:
        document.embfile_add("prices.xlsx", b"cells")
        document.save(tmp_path / "mixed.pdf")
    scan().save(tmp_path / "mixed.png")
    user.attach(tmp_path / "mixed.pdf", tmp_path / "mixed.png")
    expect(user.files).to_contain_text("mixed.png")
    user.button("Transcribe").click()
    assert [download(user, f"mixed.{kind}.md") for kind in ("pdf", "png")] == ["Typed\n", "Shot\n"]
    expect(user.progress).to_contain_text("prices.xlsx")


def test_fallback_cut_short_and_blank_pages_are_marked(user, models, tmp_path):
    use_model(user, models, lambda _: HEADER + "round and round we go " * 400)
    drop(user, write_pdf(tmp_path / "loop.pdf", ["The minutes of the annual meeting", ""]))
    expect(user.files).to_contain_text("loop.pdf")
    user.button("Transcribe").click()
    marks = ["Made by layout", "Fallback: the model failed", "Cut short", "Blank page"]
    expect(user.log.locator(".badge")).to_have_text(marks)
    expect(user.pages.first.locator(".answer-text")).to_contain_text("annual meeting")


def test_bad_files_are_dropped_and_a_locked_one_is_unlocked_and_picked(user, tmp_path):
    user.button("Transcribe").click()
    expect(user.notice).to_contain_text("Add a PDF or a picture first")
    (tmp_path / "empty.png").touch()
    (tmp_path / "huge.pdf").write_bytes(bytes(300_000))
    texts = ["The first sheet of minutes", "The second sheet of minutes"]
    locked = write_pdf(tmp_path / "locked.pdf", texts, password="sesame")
    user.attach(tmp_path / "empty.png", tmp_path / "huge.pdf", locked)
    expect(user.notice).to_contain_text(re.compile(r"empty\.png.*huge\.pdf.*limit"))
    expect(user.files.locator(".file-card")).to_have_count(1)

    user.files.get_by_label("Password").fill("sesame")
    user.button("Unlock").click()
    user.button("Page 2").click()
    expect(user.files).to_contain_text("page 2 of 2")
    user.button("Transcribe").click()
    expect(user.progress).to_contain_text("1 of 1 page done")
    expect(user.answers).to_have_text(texts[1])
    user.button("Remove").click()
    expect(user.pages).to_have_count(0)
