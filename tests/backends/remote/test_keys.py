"""A key reaches its own server, and nothing else."""

import base64
import logging
import traceback

import pytest

from tests.support.fake_server import Whole, delta, fake_server
from tests.support.hosting import answer
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import InputError, UnusableModelError, VlmDemoError

KEY = "sk-very/secret"


@pytest.fixture
def other():
    with fake_server() as running:
        yield running


def entry(url, **more):
    return ModelEntry(name="theirs", source="big", server=url, **more)


def everything_shown(caught, caplog):
    return "".join(traceback.format_exception(caught.value)) + caplog.text


def test_openais_variable_is_never_used(server, connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    answer(connect().backend("big"))
    assert set(server.authorizations) == {None}


@pytest.mark.parametrize(("variable", "sent"), [(None, None), ("OTHER_KEY", "Bearer other")])
def test_each_server_gets_only_its_own_key(server, other, connect, monkeypatch, variable, sent):
    monkeypatch.setenv("VLM_DEMO_SERVER_KEY", f"{KEY}\n")
    monkeypatch.setenv("OTHER_KEY", "other")
    pool = connect(entry(other.url, server_key_env=variable), server=server.url)
    for name in ("big", "theirs"):
        answer(pool.backend(name))
    assert set(server.authorizations) == {f"Bearer {KEY}"}
    assert set(other.authorizations) == {sent}


def test_a_redirect_is_not_followed(server, other, connect, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_SERVER_KEY", KEY)
    moved = Whole(307, headers={"Location": f"{other.url}/v1/chat/completions"})
    server.replies = [moved]
    with pytest.raises(UnusableModelError, match="redirect"):
        answer(connect().backend("big"))
    server.listing = moved
    with pytest.raises(UnusableModelError, match="redirect"):
        connect().backend("big")
    assert other.paths == []


@pytest.mark.parametrize(
    "reply",
    [
        Whole(401, {"error": {"message": "Wrong key sk-very***ret"}}),
        Whole(400, {"error": {"message": f"Bad header: Bearer {KEY}"}}),
        Whole(500, "x" * 292 + KEY),
        Whole(404, {"headers": {"authorization": "sk-very%2Fsecret"}}),
        [delta("Half"), {"error": f"no quota for {KEY}"}],
    ],
)
def test_a_key_that_the_server_echoes_is_not_shown(server, connect, monkeypatch, caplog, reply):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("VLM_DEMO_SERVER_KEY", KEY)
    server.replies = [reply]
    with pytest.raises(VlmDemoError, match=server.host) as caught:
        answer(connect().backend("big"))
    assert "sk-very" not in everything_shown(caught, caplog)


def test_a_password_in_the_address_is_used_and_never_shown(server, connect, caplog):
    caplog.set_level(logging.DEBUG)
    basic = base64.b64encode(b"ann:hunter@2").decode()
    server.replies = [Whole(400, f"Basic {basic} is ann:hunter@2")]
    pool = connect(entry(f"http://ann:hunter%402@{server.host}/v1"))
    with pytest.raises(InputError) as caught:
        answer(pool.backend("theirs"))
    shown = everything_shown(caught, caplog) + repr(pool.status("theirs"))
    assert set(server.authorizations) == {f"Basic {basic}"}
    assert "hunter" not in shown and basic not in shown


@pytest.mark.parametrize(
    "url",
    [
        "",
        "hunter2",
        "ftp://a:hunter2@{}",
        "http://a:hunter2/x@{}",
        "http://{}/v1?key=hunter2",
        "http://[hunter2",
    ],
)
def test_a_bad_address_is_refused_without_repeating_it(server, connect, caplog, url):
    url = url.format(server.host)
    with pytest.raises(InputError, match="must look like") as caught:
        connect(server=url)
    assert "hunter2" not in everything_shown(caught, caplog)


def test_a_missing_or_misplaced_key_is_explained(server, connect):
    with pytest.raises(UnusableModelError, match="UNSET_KEY, which is not set"):
        connect(entry(server.url, server_key_env="UNSET_KEY")).backend("theirs")
    with pytest.raises(InputError, match="must name a variable") as caught:
        connect(entry(server.url, server_key_env=KEY))
    assert KEY not in str(caught.value)
    server.listing = Whole(401)
    with pytest.raises(UnusableModelError, match="put it in VLM_DEMO_SERVER_KEY"):
        connect().backend("big")
