"""Logging in, proxies and frames, in a browser."""

import os
import time

import pytest
from playwright.sync_api import expect

from tests.support.files import text_picture
from tests.support.guarded import AUTH, PASSWORDS, guarded_server
from tests.support.proxy import other_website, reverse_proxy

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with guarded_server(folder, auth=AUTH, root_path="/tools/vlm", tabs="chat") as server:
        yield server


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def log_in(page, user="ann"):
    page.get_by_label("User name").fill(user)
    page.get_by_label("Password").fill(PASSWORDS[user])
    page.get_by_label("Password").press("Enter")


@pytest.mark.parametrize("keep_prefix", [False, True], ids=["prefix removed", "prefix kept"])
def test_behind_a_proxy_a_user_logs_in_asks_and_leaves_with_no_outside_request(
    server, page, tmp_path, keep_prefix
):
    text_picture("42").save(tmp_path / "chart.png")
    requests, blocked = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda line: "Security Policy" in line.text and blocked.append(line.text))
    with reverse_proxy(server.settings.port, "/tools/vlm", keep_prefix) as proxy:
        page.goto(f"{proxy}/tools/vlm/")
        expect(page.get_by_label("User name")).to_be_focused()
        page.keyboard.type("ann")
        page.keyboard.press("Tab")
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("not right")
        expect(page.get_by_label("Password")).to_be_focused()
        page.keyboard.type(f"{PASSWORDS['ann']}\n")

        page.locator("#chat-input input[type=file]").set_input_files(tmp_path / "chart.png")
        preview = page.locator("#chat-files img").first
        expect(preview).not_to_have_js_property("naturalWidth", 0)
        page.locator("#chat-input textarea").fill("What is this?")
        page.locator("#chat-input textarea").press("Enter")
        expect(page.locator("#chat-log .answer-text").last).to_have_text("An answer.")
        assert server.model.requests[-1].owner == "user:ann"

        page.get_by_role("link", name="Log out").click()
        log_in(page, "bo")
        expect(page.locator(".account")).to_contain_text("bo")
        expect(page.locator("#chat-log .welcome")).to_be_visible()
    assert [url for url in requests if not url.startswith((proxy, "data:", "blob:"))] == []
    assert blocked == []


def test_logging_out_closes_previews_and_leads_every_tab_to_the_login(server, page, tmp_path):
    text_picture("42").save(tmp_path / "chart.png")
    page.goto(server.url + "tools/vlm/")
    log_in(page)
    page.locator("#chat-input input[type=file]").set_input_files(tmp_path / "chart.png")
    preview = page.locator("#chat-files img").first
    expect(preview).not_to_have_js_property("naturalWidth", 0)
    address = preview.evaluate("image => image.src")
    for path in server.settings.data_dir.glob("uploads/**/*.*"):
        os.utime(path, (0, time.time() - 5 * 3600))  # a browser trusts an old file for longer
    viewer, second = page.context.new_page(), page.context.new_page()
    assert viewer.goto(f"{address}?old").status == 200
    second.goto(server.url + "tools/vlm/")
    expect(second.get_by_role("link", name="Log out")).to_be_visible()
    for tab in (page, second):
        # In the second, a toast about a refused request may lie over the link.
        tab.get_by_role("link", name="Log out").dispatch_event("click")
        expect(tab.get_by_label("User name")).to_be_visible()
    assert page.goto(f"{address}?old").status == 401


def test_a_frame_that_keeps_no_cookies_offers_the_direct_link_and_says_why(server, page):
    frame_html = f'<iframe src="{server.url}tools/vlm/" width="900" height="700"></iframe>'
    with other_website(frame_html) as site:
        page.goto(site)
        frame = page.frame_locator("iframe")
        expect(frame.get_by_role("link", name="open it in a new tab")).to_be_visible()
        log_in(frame)
        expect(frame.get_by_role("alert")).to_contain_text("block cookies")
        with page.context.expect_page() as opened:
            frame.get_by_role("link", name="Open in a new tab").click()
        log_in(opened.value)
        expect(opened.value.locator("#chat-input textarea")).to_be_editable()

        blocked = opened.value.evaluate(  # whatever gets into the page, it loads from no other host
            """site => new Promise(done => {
                addEventListener("securitypolicyviolation", event => done(event.blockedURI));
                new Image().src = `${site}/a.png`;
            })""",
            site,
        )
        assert blocked == f"{site}/a.png"
