"""Every registered route, under each way of locking the server."""

import re

import pytest
from gradio_client import Client

from tests.support.guarded import AUTH, KEY, Caller, guarded_server

pytestmark = pytest.mark.slow
LOCKS = {"both": {"auth": AUTH, "api_key": KEY}, "auth": {"auth": AUTH}, "key": {"api_key": KEY}}
METHODS = ("GET", "POST", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS")


@pytest.fixture(scope="module", params=LOCKS)
def server(request, tmp_path_factory):
    with guarded_server(
        tmp_path_factory.mktemp("data"), tabs="chat", **LOCKS[request.param]
    ) as server:
        yield server


@pytest.fixture
def caller(server):
    with Caller(server.url) as caller:
        yield caller


def password_for(server):
    return "open:sesame" if server.settings.auth else KEY


def registered_paths(routes):
    for route in routes:
        if router := getattr(route, "original_router", None):
            yield from registered_paths(router.routes)
        else:
            yield re.sub(r"\{[^}]*\}", "x", route.path)


def test_nothing_but_health_and_the_login_is_open(server, caller):
    paths = set(registered_paths(server.page.server_app.routes))
    assert {"/v1/chat/completions", "/gradio_api/queue/join", "/assets/x"} <= paths
    opened = set()
    for path in [*paths, "/health/", "/health/%2e%2e/config", "/login/x", "//config", "/unknown"]:
        for method in METHODS if server.settings.auth and server.settings.api_key else METHODS[:2]:
            response = caller.request(method, server.url.rstrip("/") + path)
            if response.status_code != 401:
                opened.add(path)
                assert "gradio_config" not in response.text
    assert opened == {"/health", "/", "/login", "/login/", "/logout"}
    assert 'type="password"' in caller.get("/").text


def test_a_websocket_is_refused(server):
    sent = []

    async def send(message):
        sent.append(message["type"])

    answer = server.page.server_app.middleware_stack({"type": "websocket"}, None, send)
    with pytest.raises(StopIteration):
        answer.send(None)
    assert sent == ["websocket.close"]


def test_the_api_refuses_in_openais_shape_and_opens_to_its_own_credential(server, caller):
    refusal = caller.get("/v1/models", headers={"Authorization": "Bearer sk-wrong"})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (401, "invalid_api_key")
    by_key = caller.get("/v1/models", headers={"Authorization": f"Bearer {KEY}"})
    by_login = caller.get("/v1/models", headers={"Authorization": f"Bearer {AUTH[0]}"})
    by_basic = caller.get("/v1/models", auth=("bo", "pässword"))
    has_key = server.settings.api_key is not None
    expected = [200, 401, 401] if has_key else [401, 200, 200]
    assert [each.status_code for each in (by_key, by_login, by_basic)] == expected


def test_users_of_the_api_at_one_address_are_separate_owners(server, caller):
    body = {"model": "first", "messages": [{"role": "user", "content": "Hello"}]}
    key = KEY if server.settings.api_key else AUTH[0]
    caller.post("/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"})
    assert server.model.requests[-1].owner == ("api:127.0.0.1" if key == KEY else "api:user:ann")


def test_logging_in_opens_the_page_until_logging_out(server, caller):
    assert caller.log_in("ann", "").status_code == 401
    assert caller.log_in("ann", password_for(server)).json() == {"success": True}
    assert caller.get("/config").json()["username"] == ("ann" if server.settings.auth else None)
    assert caller.get("/v1/models").status_code == 401
    copied = dict(caller.cookies)
    assert caller.get("/logout").status_code == 303
    caller.cookies = copied
    assert caller.get("/config").status_code == 401


def test_gradios_client_logs_in(server):
    client = Client(server.url, auth=("ann", password_for(server)), verbose=False)
    client.close()
    assert client.config["components"]


def test_guessing_is_paused_for_that_address_alone(server, caller):
    caller.headers["X-Forwarded-For"] = "192.0.2.7"  # only a label: nothing is sent there
    statuses = [caller.log_in("ann", f"guess {count}").status_code for count in range(11)]
    assert statuses == [401] * 10 + [429]
    assert caller.log_in("ann", password_for(server)).status_code == 429
    caller.headers["X-Forwarded-For"] = "192.0.2.8"
    assert caller.log_in("ann", password_for(server)).status_code == 200


def test_the_login_form_is_bounded_and_keeps_a_name_as_text(caller):
    assert caller.log_in("ann", "x" * 100_000).status_code == 413
    assert caller.post("/login", files={"password": b"x"}).status_code == 400
    caller.headers["Accept"] = "text/html"
    page = caller.log_in('"><b>ann', "hunter2").text
    assert "is not right" in page
    assert "<b>" not in page
    assert "hunter2" not in page


def test_a_space_has_no_api_unless_it_is_turned_on(tmp_path, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "someone/demo")
    monkeypatch.setattr("gradio.utils.get_space", lambda: "someone/demo")
    chat = {"model": "first", "messages": [{"role": "user", "content": "Hello"}]}
    with guarded_server(tmp_path, tabs="chat") as server, Caller(server.url) as caller:
        posted = ("/v1/chat/completions", "/v1/reason", "/v1/extract", "/chat/completions")
        answers = [caller.post(path, json=chat) for path in posted]
        answers += map(caller.get, ("/v1/models", "/openapi.json"))
        assert [answer.status_code for answer in answers] == [404] * 6
        assert "VLM_DEMO_API=1" in answers[0].json()["error"]["message"]
        assert [caller.get(path).status_code for path in ("/", "/health")] == [200, 200]
        assert server.model.requests == []
        assert caller.get("/config").json()["space_id"] is None  # it would load outside files
