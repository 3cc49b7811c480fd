"""What is not yet sent outlasts a reload and a lost server, in a browser."""

import pytest
from playwright.sync_api import expect

from tests.support.files import write_pdf
from tests.support.guarded import AUTH, PASSWORDS, guarded_server
from tests.support.scripted import prompt_of
from vlm_demo.core.options import Sampling

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "chat"}
LOW = '\\"low\\"'  # that detail, as `stored` shows it


def stored(page):
    return page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def reload_with(user, text):
    user.wait_until(lambda: text in stored(user.page))
    user.page.reload()


def test_a_reload_keeps_the_question_file_model_and_settings(user, models, tmp_path):
    user.attach(write_pdf(tmp_path / "r.pdf", ["One", "Two", "Three"], password="hunter2"))
    user.files.get_by_label("Password").fill("hunter2")
    user.button("Unlock").click()
    user.button("Page 2").click()
    expect(user.files).to_contain_text("page 2 of 3")
    user.choose("chat-model", "second")
    settings = user.unfold("chat-settings")
    settings.get_by_label("System prompt").fill("Be brief.")
    settings.get_by_label("number input for Temperature").fill("0.5")
    settings.get_by_label("Length").fill("77")
    settings.get_by_label("low", exact=True).check()
    user.box.fill('What is "this" <b>?')
    for _ in range(2):  # the settings stay folded in between
        reload_with(user, LOW)
        expect(user.box).to_have_value('What is "this" <b>?')
        expect(user.files).to_contain_text("page 2 of 3 · not sent yet")
        expect(user.page.locator("#chat-model input")).to_have_value("second")
    assert "hunter2" not in stored(user.page)

    user.box.press("Enter")
    user.wait_for_answers(1)
    (request,) = models["second"].requests
    assert (request.detail, request.sampling) == ("low", Sampling(max_tokens=77, temperature=0.5))
    assert prompt_of(request).startswith("[system]Be brief.")
    assert prompt_of(request).count("<picture>") == 1


def test_a_reload_keeps_the_tab_on_view_and_the_files_and_controls_of_the_others(
    visit, page_server, models, chart
):
    with page_server(models, tabs="transcribe,batch,reason") as url:
        user = visit(url, "transcribe")
        page = user.page
        method = page.locator("#transcribe-method").get_by_label("layout")
        question = page.locator("#batch-asking").get_by_role("textbox").first
        method.check()
        for tab in ("transcribe", "reason", "batch"):
            user.open_tab(tab)
            user.attach(chart)
            expect(user.files).to_contain_text("chart.png")
            user.choose(f"{tab}-model", "second")
            if tab == "reason":
                user.unfold("reason-settings").get_by_label("low", exact=True).check()
                user.wait_until(lambda: LOW in stored(page))
        question.fill("What number?")
        reload_with(user, "What number?")
        expect(question).to_have_value("What number?")
        user.wait_until_idle()
        user.button("Run").click()
        expect(user.log).to_contain_text("Another answer.")

        user.open_tab("transcribe")
        expect(user.files).to_contain_text("chart.png")
        expect(method).to_be_checked()
        expect(page.locator("#transcribe-model input")).to_have_value("second")
        user.open_tab("reason")
        user.ask("Why?")
        user.wait_for_answers(3)
        asked = [each for each in models["second"].requests if "<picture>Why?" in prompt_of(each)]
        assert {each.detail for each in asked} == {"low"}


def test_a_choice_made_since_the_last_answer_wins_and_a_sent_file_does_not_return(
    visit, page_server, models, chart
):
    with page_server(models, tabs="compare") as url:
        user = visit(url, "compare")
        user.choose("compare-model-a", "second")
        user.ask("One", chart)
        user.wait_for_answers(2)
        user.choose("compare-model-a", "first")
        user.page.get_by_label("Shade tokens by probability").check()
        user.box.fill("Two")
        reload_with(user, ":true")
        expect(user.box).to_have_value("Two")
        expect(user.input.get_by_role("listitem")).to_have_count(0)
        expect(user.page.locator("#compare-model-a input")).to_have_value("first")
        expect(user.log.locator(".token-shade")).to_have_count(4)


def test_a_question_sent_to_a_lost_server_comes_back_and_outlasts_its_restart(
    visit, page_server, place, models, model, chart
):
    place["tabs"] = "chat,reason"
    with page_server(models, **place) as url:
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


def test_a_question_that_a_proxy_refuses_comes_back_above_the_next(user):
    held = []
    expect(user.page.locator("#saved-status")).to_have_text("Saving your work")
    user.wait_until_idle()
    user.page.route("**/queue/join*", lambda route: held.append(route))
    user.ask("First?")
    user.wait_until(lambda: held)
    user.box.fill("Second?")
    user.page.route("**/health", lambda route: route.fulfill(status=502))
    for route in held:
        route.fulfill(status=502, body="<h1>Bad Gateway</h1>")
    expect(user.box).to_have_value("First?\nSecond?")
    expect(user.notice).to_contain_text("The server cannot be reached")


def test_a_question_on_its_way_outlasts_a_reload_but_one_that_arrived_is_not_doubled(user, model):
    expect(user.page.locator("#saved-status")).to_have_text("Saving your work")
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
    expect(user.questions).to_have_text(["Slow?"])


def test_edits_that_are_not_yet_sent_outlast_a_reload(visit, page_server, models, model):
    model.script, tabs = lambda _: "1. Look: It is 42.", ("reason", "chat")
    with page_server(models, tabs="chat,reason") as url:
        user = visit(url)
        for tab in tabs:
            user.open_tab(tab)
            user.ask("One?")
            expect(user.button("Download HTML")).to_be_visible()
            user.wait_until_idle()
            user.button("Edit").first.click()
            user.log.get_by_label("Edited text").fill(f"Reworded on {tab}")
        user.page.reload()
        expect(user.log.get_by_label("Edited text")).to_be_visible()
        for tab in tabs:
            user.open_tab(tab)
            user.wait_until_idle()
            editor = user.log.get_by_label("Edited text")
            expect(editor).to_have_value(text := f"Reworded on {tab}")
            editor.press("Enter")
            user.wait_until(lambda text=text: text in model.last_prompt)


def test_a_draft_waits_for_its_own_user_and_never_passes_to_another(browser, tmp_path):
    with (
        guarded_server(tmp_path, auth=AUTH, **SETTINGS) as server,
        browser.new_context() as context,
    ):
        page = context.new_page()
        box = page.locator("#chat-input textarea")

        def log_in(user):
            page.get_by_label("User name").fill(user)
            page.get_by_label("Password").fill(PASSWORDS[user])
            page.get_by_label("Password").press("Enter")
            expect(page.locator("#saved-status")).to_have_text("Saving your work")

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
