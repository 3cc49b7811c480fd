"""What is not yet sent outlasts a reload and a lost server, in a browser."""

import pytest
from playwright.sync_api import expect

from tests.support.files import write_pdf
from tests.support.guarded import AUTH, PASSWORDS, guarded_server
from tests.support.scripted import ScriptedBackend, prompt_of
from tests.support.server import free_port
from vlm_demo.core.options import Sampling

pytestmark = pytest.mark.browser
BACKENDS = {"first": None, "second": None}


@pytest.fixture(scope="module")
def url(page_server):
    with page_server(BACKENDS) as url:
        yield url


@pytest.fixture(autouse=True)
def model():
    BACKENDS.update(first=ScriptedBackend(), second=ScriptedBackend(lambda _: "Another answer."))
    return BACKENDS["first"]


@pytest.fixture
def place(tmp_path):
    """For a server that stops and starts again."""
    return {"data_dir": tmp_path / "data", "port": free_port()}


def stored(page):
    return page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def reload_with(user, text):
    user.wait_until(lambda: text in stored(user.page))
    user.page.reload()


@pytest.mark.parametrize(
    ("tab", "side"), [("chat", ""), ("reason", ""), ("compare", "-a")], ids=lambda name: name
)
def test_a_reload_keeps_the_tab_question_file_model_and_settings(visit, url, tmp_path, tab, side):
    user = visit(url, tab)
    user.attach(write_pdf(tmp_path / "r.pdf", ["One", "Two", "Three"], password="hunter2"))
    user.files.get_by_label("Password").fill("hunter2")
    user.button("Unlock").click()
    user.button("Page 2").click()
    expect(user.files).to_contain_text("page 2 of 3")
    user.choose(f"{tab}-model{side}", "second")
    settings = user.unfold(f"{tab}-settings{side}")
    settings.get_by_label("System prompt").fill("Be brief.")
    settings.get_by_label("number input for Temperature").fill("0.5")
    settings.get_by_label("Length").fill("77")
    settings.get_by_label("low", exact=True).check()
    user.box.fill('What is "this" <b>?')
    for _ in range(2):  # the settings stay folded in between
        reload_with(user, '\\"low\\"')
        expect(user.box).to_be_visible()
        expect(user.box).to_have_value('What is "this" <b>?')
        expect(user.files).to_contain_text("page 2 of 3 · not sent yet")
        expect(user.page.locator(f"#{tab}-model{side} input")).to_have_value("second")
    assert "hunter2" not in stored(user.page)

    user.box.press("Enter")
    expect(user.button("Download HTML")).to_be_visible()
    request = next(each for each in BACKENDS["second"].requests if each.detail == "low")
    assert request.sampling == Sampling(max_tokens=77, temperature=0.5)
    assert prompt_of(request).startswith("[system]Be brief.")
    assert prompt_of(request).count("<picture>") == 1

    user.box.fill("Next")
    reload_with(user, "Next")
    expect(user.box).to_have_value("Next")
    expect(user.input.get_by_role("listitem")).to_have_count(0)


def test_a_choice_made_since_the_last_answer_wins_over_that_answers(visit, url):
    user = visit(url, "compare")
    user.choose("compare-model-a", "second")
    user.ask("One")
    user.wait_for_answers(2)
    user.choose("compare-model-a", "first")
    user.page.get_by_label("Shade tokens by probability").check()
    user.box.fill("Two")
    reload_with(user, "true")
    expect(user.box).to_have_value("Two")
    expect(user.page.locator("#compare-model-a input")).to_have_value("first")
    expect(user.log.locator(".token-shade")).to_have_count(4)


def test_a_reload_keeps_the_files_and_controls_of_transcribe_and_batch(visit, url, chart):
    user = visit(url, "transcribe")
    page = user.page
    user.attach(chart)
    expect(user.files).to_contain_text("chart.png")
    page.locator("#transcribe-method").get_by_label("layout").check()
    user.choose("transcribe-model", "second")
    user.open_tab("batch")
    page.locator("#batch-input input[type=file]").set_input_files(chart)
    expect(page.locator("#batch-files")).to_contain_text("chart.png")
    user.choose("batch-model", "second")
    question = page.locator("#batch-asking").get_by_role("textbox").first
    question.fill("What number?")
    reload_with(user, "What number?")
    expect(question).to_have_value("What number?")
    user.button("Run").click()
    expect(page.locator("#batch-log")).to_contain_text("Another answer.")
    user.open_tab("transcribe")
    expect(user.files).to_contain_text("chart.png")
    expect(page.locator("#transcribe-method").get_by_label("layout")).to_be_checked()
    expect(page.locator("#transcribe-model input")).to_have_value("second")


def test_a_question_sent_to_a_lost_server_comes_back_and_outlasts_its_restart(
    visit, page_server, place, model, chart
):
    with page_server(BACKENDS, **place) as url:
        user = visit(url, "reason")
        user.choose("reason-model", "second")
        user.attach(chart)
        expect(user.files).to_contain_text("chart.png")
        user.wait_until_idle()  # or Gradio would notice the loss first, and send nothing
    user.ask("Is anyone there?")
    expect(user.notice).to_contain_text("The server cannot be reached")
    expect(user.box).to_have_value("Is anyone there?")
    user.box.fill("Is anyone there now?")

    with page_server({"first": model}, **place):  # the chosen model is no longer offered
        expect(user.notice).to_be_hidden()  # the page has reloaded itself
        expect(user.box).to_have_value("Is anyone there now?")
        expect(user.files).to_contain_text("not sent yet")
        user.box.press("Enter")
        expect(user.button("Download HTML")).to_be_visible()
        assert "<picture>Is anyone there now?" in prompt_of(model.requests[0])


def test_a_question_that_a_proxy_refuses_comes_back_above_the_next(visit, url):
    user, held = visit(url), []
    expect(user.page.locator("#saved-status")).to_have_text("Saving conversations")
    user.page.route("**/queue/join*", lambda route: held.append(route))
    user.ask("First?")
    user.wait_until(lambda: held)
    user.box.fill("Second?")
    user.page.route("**/health", lambda route: route.fulfill(status=502))
    for route in held:
        route.fulfill(status=502, body="<h1>Bad Gateway</h1>")
    expect(user.box).to_have_value("First?\nSecond?")
    expect(user.notice).to_contain_text("The server cannot be reached")


def test_a_question_on_its_way_outlasts_a_reload_but_one_that_arrived_is_not_doubled(
    visit, url, model
):
    user = visit(url)
    expect(user.page.locator("#saved-status")).to_have_text("Saving conversations")
    user.page.route(
        "**/queue/join*", lambda route: "Slow?" in route.request.post_data or route.fallback()
    )
    user.ask("Slow?")
    expect(user.box).to_have_value("")
    reload_with(user, "Slow?")
    expect(user.box).to_have_value("Slow?")
    user.page.unroute("**/queue/join*")

    model.script, model.delay_s = lambda _: "word " * 500, 0.05
    user.box.press("Enter")
    expect(user.answers).to_contain_text("word word")
    user.box.fill("Next?")
    reload_with(user, "Next?")
    expect(user.box).to_have_value("Next?")
    expect(user.log.locator(".question-text")).to_have_text(["Slow?"])


@pytest.mark.parametrize("tab", ["chat", "reason"])
def test_an_edit_that_is_not_yet_sent_outlasts_a_reload(visit, url, model, tab):
    model.script = lambda _: "1. Look: It is 42."
    user = visit(url, tab)
    user.ask("One?")
    expect(user.button("Download HTML")).to_be_visible()
    user.button("Edit").first.click()
    editor = user.log.get_by_label("Edited text")
    editor.fill("Reworded")
    user.page.reload()
    user.wait_until_idle()
    expect(editor).to_have_value("Reworded")
    editor.press("Enter")
    user.wait_until(lambda: "Reworded" in prompt_of(model.requests[-1]))


def test_a_draft_waits_for_its_own_user_and_never_passes_to_another(browser, tmp_path):
    with guarded_server(tmp_path, auth=AUTH) as server, browser.new_context() as context:
        page = context.new_page()
        box = page.locator("#chat-input textarea")

        def log_in(user):
            page.get_by_label("User name").fill(user)
            page.get_by_label("Password").fill(PASSWORDS[user])
            page.get_by_label("Password").press("Enter")
            expect(page.locator("#saved-status")).to_have_text("Saving conversations")

        def let_the_login_end():
            context.clear_cookies()
            page.reload()

        page.goto(server.url)
        log_in("ann")
        box.fill("Ann's secret")
        let_the_login_end()
        log_in("ann")
        expect(box).to_have_value("Ann's secret")
        let_the_login_end()
        log_in("bo")
        expect(box).to_have_value("")
        box.fill("Bo's secret")
        assert "Ann" not in stored(page) and "Bo's secret" in stored(page)
        page.get_by_role("link", name="Log out").click()
        expect(page.get_by_label("User name")).to_be_visible()
        assert "secret" not in stored(page)
