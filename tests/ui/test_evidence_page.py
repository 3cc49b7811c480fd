"""The pages behind an answer, boxes, and indexing, in a browser with scripted answers."""

import threading

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture, write_pdf
from tests.support.scripted import ScriptedBackend
from vlm_demo.documents.contents import Contents
from vlm_demo.documents.documents import Documents

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "chat"}
QUESTION = "What did the new lighthouse cost?"
ANSWER = "The lighthouse cost 1,234.56 euros, up from 987."


def report(path, mark=""):
    pages = [
        f"Minutes of meeting {n + 1}{mark}. The committee talked about roads." for n in range(40)
    ]
    pages[36] = "The new lighthouse was finished in spring and cost 1.234,56 euros."
    return write_pdf(path, pages)


@pytest.fixture(autouse=True)
def _answer(model):
    model.script = lambda _: ANSWER


@pytest.fixture
def checking_pictures(page_server, model):
    with page_server({"first": model}, tabs="chat", check_pictures=True) as url:
        yield url


def open_page(user, number):
    user.log.get_by_role("button", name=f"Open page {number} of").first.click()
    return user.page.get_by_role("dialog")


def test_a_late_page_is_found_highlighted_and_changed_by_keyboard(user, model, tmp_path):
    user.ask(QUESTION, report(tmp_path / "report.pdf"))
    expect(user.log.locator(".verdict")).to_contain_text("987: not found in the text")
    expect(user.log.locator(".not-found")).to_have_text(["987"])

    user.wait_until_idle()
    expect(user.log.locator(".confidence")).to_have_text("Low confidence")
    user.log.locator(".crop").click()
    expect(user.page.get_by_role("dialog").locator(".region-mark")).to_be_in_viewport()
    user.page.keyboard.press("Escape")
    expect(user.log.get_by_role("button", name="report.pdf, page 37")).to_be_focused()

    link = user.log.get_by_role("button", name="Open page 37 of report.pdf")
    link.press("Enter")
    dialog = user.page.get_by_role("dialog", name="report.pdf, page 37 of 40")
    expect(dialog.locator("mark.number")).to_have_attribute("title", "1.234,56")
    expect(dialog.locator("mark.number")).to_be_in_viewport()
    expect(dialog.locator("[aria-current]")).to_have_css("color", "rgb(255, 255, 255)")
    words = dialog.locator("mark.word").evaluate_all("marks => marks.map(mark => mark.title)")
    assert words == ["lighthouse", "cost", "euros."]
    user.page.keyboard.press("ArrowRight")
    expect(user.page.get_by_role("dialog")).to_contain_text("page 38 of 40")
    user.page.keyboard.press("Escape")
    expect(link).to_be_focused()

    dialog = open_page(user, 37)
    pages = dialog.get_by_role("textbox")
    pages.fill("99")
    pages.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("99")
    pages.fill("2")
    pages.press("Enter")
    expect(user.log.locator(".page-link")).to_have_text(["2"])
    expect(user.log.locator(".not-found")).to_have_text(["1,234.56", "987"])
    assert model.last_prompt.count("<picture>") == 1

    user.wait_until_idle()
    user.start_anew()
    model.script = lambda _: "It was **-7**, then 1'234.50, then 12."
    user.ask("What was the result?", write_pdf(tmp_path / "a.pdf", ["Result 7 Tax (12) Total 9"]))
    expect(user.log.locator(".not-found")).to_have_text(["-7", "1'234.50", "12"])


def test_a_picture_has_its_evidence_on_a_phone_and_its_answer_can_be_corrected(
    visit, checking_pictures, tmp_path
):
    user = visit(checking_pictures, viewport={"width": 390, "height": 800})
    text_picture("Cost 1.234,56", (612, 792)).save(tmp_path / "scan.png")
    user.ask(QUESTION, tmp_path / "scan.png")
    user.wait_for_answers(1)
    user.log.locator(".crop").click()
    dialog = user.page.get_by_role("dialog", name="scan.png")
    expect(dialog.locator("mark.number")).to_be_in_viewport(ratio=1)
    mark, sheet = (dialog.locator(part).bounding_box() for part in ("mark.number", "img"))
    assert sheet["width"] <= 390
    assert mark["y"] < sheet["y"] + sheet["height"] / 2 < mark["y"] + mark["height"]
    dialog.get_by_role("button", name="Close").click()
    expect(user.log.locator(".not-found")).to_have_text(["987"])
    assert user.overflow() <= 0

    user.button("Correct it").click()
    user.log.get_by_label("Edited text").fill("1234.56")
    user.page.keyboard.press("Enter")
    expect(user.log.locator(".marking q")).to_have_text("1234.56")
    user.button("Right").click()
    expect(user.button("Right")).to_have_attribute("aria-pressed", "true")
    expect(user.questions).to_have_text([QUESTION])


def test_on_reason_and_compare_both_answers_list_their_pages_and_can_be_asked_again(
    visit, page_server, model, tmp_path
):
    short = write_pdf(tmp_path / "short.pdf", ["It cost 1.234,56 euros", "Nothing"])
    with page_server({"first": model}, tabs="reason,compare") as url:
        user = visit(url, "reason")
        for tab in ("reason", "compare"):
            user.open_tab(tab)
            user.ask(QUESTION, short)
            expect(user.log.locator(".verdict")).to_have_count(2)
            dialog = open_page(user, 1)
            expect(dialog.locator("mark.number")).to_have_count(1)
            dialog.get_by_role("textbox").fill("2")
            dialog.get_by_role("button", name="Ask again").click()
            expect(user.log.locator(".page-link")).to_have_text(["2", "2"])


def test_a_box_is_drawn_with_its_label_and_among_pictures_only_on_one_named_or_chosen(
    user, models, tmp_path
):
    answer = '```json\n[{"bbox_2d": [256, 128, 768, 384], "label": "<b>sign</b>"}]\n```'
    models["first"] = ScriptedBackend(lambda _: answer, family="Qwen2.5-VL")
    text_picture("EXIT", (2048, 1024)).save(tmp_path / "sign.png")
    user.ask("Where is the sign?", tmp_path / "sign.png")
    expect(user.log.locator(".shape")).to_have_text("1 <b>sign</b>")
    expect(user.answers).to_have_text("<b>sign</b> [1]")
    box, image = (user.log.locator(f".grounding {p}").bounding_box() for p in (".shape", "img"))
    for start, length in (("x", "width"), ("y", "height")):
        assert (box[start] - image[start]) / image[length] == pytest.approx(0.25, abs=0.01)
        assert box[length] / image[length] == pytest.approx(0.5, abs=0.01)

    user.wait_until_idle()
    user.start_anew()
    answer = '[{"bbox_2d": [250, 250, 750, 750], "label": "sign"}]'
    models["first"] = ScriptedBackend(lambda _: answer, family="Qwen3-VL")
    for name in ("exit", "stop"):
        text_picture(name, (600, 400)).save(tmp_path / f"{name}.png")
    user.ask("Where is the sign?", tmp_path / "exit.png", tmp_path / "stop.png")
    expect(user.log).to_contain_text("[1] (250, 250) to (750, 750)")
    drawn_on = user.log.locator(".grounding:visible figcaption")
    expect(drawn_on).to_have_count(0)
    user.log.get_by_role("radio", name="exit.png").check()
    expect(drawn_on).to_have_text(["exit.png"])

    user.ask("And in stop.png?")
    expect(drawn_on).to_have_text(["exit.png", "stop.png"])


def test_indexing_shows_progress_and_ends_with_cancel_removal_or_the_tab(
    user, tmp_path, monkeypatch
):
    allowed, jobs = threading.Semaphore(0), []
    survey, index = Contents.survey, Documents.index
    monkeypatch.setattr(Contents, "survey", lambda *a: allowed.acquire(timeout=60) and survey(*a))
    monkeypatch.setattr(Documents, "index", lambda *a: jobs.append(index(*a)) or jobs[-1])
    try:
        user.attach(report(tmp_path / "slow.pdf", mark="b"))
        line, field = user.files.locator(".indexing"), user.files.get_by_role("textbox")
        expect(line).to_contain_text("Indexing page 1 of 40")
        expect(user.files).to_contain_text("each question searches")
        field.press_sequentially("3-")
        allowed.release(4)
        expect(line).to_contain_text("Indexing page 5 of 40")
        expect(field).to_have_value("3-")
        expect(field).to_be_focused()
        field.fill("")

        user.button("Cancel").click()
        expect(line).to_contain_text("Indexed 4 of 40 pages")
        user.button("Resume").click()
        expect(line).to_contain_text("Indexing page 5")
        assert [job.finished for job in jobs] == [True, False]
        user.input.locator(".delete-button").dispatch_event("click")
        user.wait_until(lambda: jobs[1].finished)
        expect(line).to_have_count(0)

        user.attach(report(tmp_path / "other.pdf", mark="c"))
        expect(line).to_contain_text("Indexing page 1 of 40")
        user.page.goto("about:blank")
        assert jobs[2].wait(30)
    finally:
        allowed.release(100)
