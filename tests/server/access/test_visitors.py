"""A server with no login: what other websites and other visitors can reach."""

import html
import io
import re
import socket

import gradio as gr
import pytest

from tests.support.files import text_picture
from tests.support.guarded import Caller, box_with, files_event, guarded_server
from vlm_demo.core.limits import Limits

pytestmark = pytest.mark.slow
CHAT = {"model": "first", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = Limits(file_mb=1, message_chars=1000, disk_mb=8)
    with guarded_server(tmp_path_factory.mktemp("data"), limits=limits) as server:
        yield server


@pytest.fixture
def callers(server):
    with Caller(server.url) as one, Caller(server.url) as other:
        one.get("/config")
        other.get("/config")
        yield one, other


@pytest.fixture
def ann(callers):
    return callers[0]


@pytest.fixture(scope="module")
def picture():
    png = io.BytesIO()
    text_picture("42").save(png, "PNG")
    return png.getvalue()


def test_the_browser_cookie_is_private_lasting_and_fit_for_an_https_frame(server, ann):
    kept = ann.cookies["vlm-demo-browser"]
    plain = ann.get("/").headers["set-cookie"]
    assert plain == f"vlm-demo-browser={kept}; Max-Age=34560000; Path=/; HttpOnly; SameSite=Lax"
    secure = ann.get("/", headers={"X-Forwarded-Proto": "https"}).headers["set-cookie"]
    assert secure.endswith("HttpOnly; Secure; SameSite=None; Partitioned")


def test_a_browser_may_keep_gradios_bundle_but_not_the_page_or_a_missing_file(ann):
    page = ann.get("/")
    script = re.search(r'/assets/[^"]+\.js', page.text)[0]
    assert page.headers["cache-control"] == "no-store"
    assert "immutable" in ann.get(script).headers["cache-control"]
    assert "cache-control" not in ann.get("/assets/missing.js").headers


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_website_is_refused(server, ann, headers):
    before = len(server.model.requests)
    preflight = {**headers, "Access-Control-Request-Method": "POST"}
    responses = [
        ann.post("/v1/chat/completions", json=CHAT, headers=headers),
        ann.post("/chat/completions", json=CHAT, headers=headers),
        ann.options("/v1/chat/completions", headers=preflight),
        ann.post("/gradio_api/queue/join", json={}, headers=headers),
        ann.get("/config", headers=headers),
    ]
    assert {response.status_code for response in responses} == {403}
    responses.append(ann.get("/health", headers=headers))
    assert not [name for each in responses for name in each.headers if "access-control" in name]
    assert len(server.model.requests) == before


def test_our_own_page_a_link_and_a_program_get_through(server, ann):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    assert ann.get("/", headers=link).status_code == 200
    proxied = {"Origin": "http://tools.example:8080", "X-Forwarded-Host": "tools.example"}
    for headers in ({}, {"Origin": server.url.rstrip("/")}, proxied):
        assert ann.post("/v1/chat/completions", json=CHAT, headers=headers).status_code == 200
    form = {"Content-Type": "text/plain"}
    assert ann.post("/v1/chat/completions", json=CHAT, headers=form).status_code == 415


@pytest.mark.parametrize(
    ("host", "forwarded", "status"),
    [
        ("localhost:PORT", False, 200),
        ("[::1]:PORT", False, 200),
        ("tools.example", True, 200),
        ("other.example", False, 403),
        ("other.example:PORT", False, 403),
        ("other.example:PORT", True, 403),
        ("localhost.other.example:PORT", False, 403),
    ],
)
def test_a_strangers_name_for_this_machine_is_refused(server, ann, host, forwarded, status):
    headers = {"Host": host.replace("PORT", str(server.settings.port))}
    if forwarded:
        headers["X-Forwarded-Proto"] = "http"
    assert ann.get("/v1/models", headers=headers).status_code == status


def test_uploads_and_previews_open_for_their_owner_alone(server, callers, picture):
    ann, bo = callers
    upload, index = ann.upload("chart.png", picture), files_event(server.page)
    assert ann.upload("chart.png", picture) == upload != bo.upload("chart.png", picture)
    panel = ann.result(index, [box_with(upload)])["output"]["data"][0]
    preview = html.unescape(re.search(r'src="(gradio_api/file=[^"]+)"', panel)[1])
    with Caller(server.url) as cookieless:
        for address in (f"gradio_api/file={upload}", preview):
            statuses = [each.get(address).status_code for each in (ann, bo, cookieless)]
            assert statuses == [200, 403, 403]
    assert bo.join(index, [box_with(upload)]).status_code == 403


def test_a_browser_without_cookies_gets_files_under_names_nobody_can_guess(server, picture):
    with Caller(server.url) as caller:
        first, second = (caller.upload("chart.png", picture) for _ in range(2))
        assert first != second
        assert caller.get(f"gradio_api/file={first}").content == picture
        assert caller.result(files_event(server.page), [box_with(first)])["success"]


def test_knowing_a_session_hash_gives_none_of_its_events_or_files(server, callers, picture):
    ann, bo = callers
    ann.join(files_event(server.page), [box_with(ann.upload("secret-plan.png", picture))])
    bo.join(files_event(server.page), [None])
    assert "secret-plan" not in str(list(bo.events()))
    assert "secret-plan" in str(list(ann.events()))


def test_nothing_else_of_the_machine_is_served_or_opened(server, ann, picture):
    secret = server.settings.data_dir / "secret.png"
    secret.write_bytes(picture)
    upload = ann.upload("chart.png", picture)
    outside = [secret, f"{upload}/../../../../../secret.png", "README.md", __file__, "/a\0b"]
    for path in map(str, outside):
        quoted = path.replace("..", "%2e%2e").replace("\0", "%00")
        assert ann.get(f"gradio_api/file={quoted}").status_code == 403
        assert ann.get(f"gradio_api/file/{quoted}").status_code == 404
        assert ann.join(files_event(server.page), [box_with(path)]).status_code == 403
    assert ann.get(f"gradio_api/file={upload.rpartition('/')[0]}").status_code == 404


def test_no_address_is_fetched_for_a_visitor(server, ann):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        address = f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"
        assert "not one of your files" in ann.get(f"gradio_api/file={address}").text
        assert ann.get(f"gradio_api/proxy={address}").status_code == 404
        assert ann.join(files_event(server.page), [box_with(address)]).status_code == 403
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize("name", ["page.html", "drawing.svg", "../../up.xhtml", "..", "é" * 300])
def test_an_upload_is_never_an_active_page(ann, name):
    response = ann.get(f"gradio_api/file={ann.upload(name, b'<script>alert(1)</script>')}")
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"].startswith("attachment")
    assert "sandbox" in response.headers["content-security-policy"]


def test_no_event_takes_a_model_that_is_not_offered(server, ann):
    tried = 0
    for index, event in server.page.fns.items():
        for picker in event.inputs if event.fn else ():
            if isinstance(picker, gr.Dropdown) and ("first", "first") in picker.choices:
                data = ["someone/else" if part is picker else None for part in event.inputs]
                refused = not ann.result(index, data)["success"]
                assert refused, event.name
                assert event.preprocess and not picker.allow_custom_value, event.name
                tried += 1
    assert tried >= 10


def test_bodies_are_bounded_whether_or_not_they_declare_a_length(server, ann):
    json_type = {"Content-Type": "application/json"}
    for content in (b" " * 2_000_000, iter([b" " * 500_000] * 4)):
        refusal = ann.post("/gradio_api/queue/join", content=content, headers=json_type)
        assert (refusal.status_code, "1,000 characters" in refusal.text) == (413, True)
    for content in (b"", b"[1]", b"\xff", b"[" * 100_000):
        assert ann.post("/gradio_api/cancel", content=content, headers=json_type).status_code == 400
    refusal = ann.post("/gradio_api/upload", files={"files": ("big.png", bytes(1_100_000))})
    assert (refusal.status_code, refusal.text) == (413, "A file is over the limit of 1 MB.")
    fields = ann.post("/gradio_api/upload", data={"a": "b"}, files={"files": b"x"})
    assert fields.status_code == 400
    assert not list(server.settings.data_dir.glob("uploads/received/partial-*"))


def test_uploads_stay_within_the_disk_limit_and_the_oldest_go_first(server, ann):
    paths = [ann.upload(f"{count}.bin", bytes([count]) * 900_000) for count in range(14)]
    kept = [path for path in server.settings.data_dir.glob("uploads/**/*") if path.is_file()]
    assert sum(path.stat().st_size for path in kept) <= 8_000_000
    statuses = [ann.get(f"gradio_api/file={path}").status_code for path in (paths[0], paths[-1])]
    assert statuses == [404, 200]
