"""The API in front of a model on another server."""

import pytest

from tests.support.api import api_server, refusal
from tests.support.fake_server import HANG, Whole, delta, fake_server, says

OBJECT = {"type": "object", "required": ["a", "b"], "properties": {"a": {}, "b": {}}}


@pytest.fixture(scope="module")
def behind():
    with fake_server() as server:
        yield server


@pytest.fixture(scope="module")
def front(tmp_path_factory, behind):
    with api_server(tmp_path_factory.mktemp("front"), server=behind.url, model=("big",)) as api:
        yield api


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "status", "code"),
    [
        (Whole(400, "top_k is unknown"), 400, None),
        (Whole(400, "over the context"), 400, "context_length_exceeded"),
        (Whole(429, "busy", {"Retry-After": "0"}), 429, "rate_limit_exceeded"),
        ([{"error": {"message": "The queue is full.", "code": 503}}], 429, "rate_limit_exceeded"),
        ([{"error": {"message": "Too long.", "code": 400}}], 400, "context_length_exceeded"),
        (Whole(401), 500, None),
    ],
)
def test_the_servers_refusal_is_a_status(front, behind, monkeypatch, stream, reply, status, code):
    monkeypatch.setattr("vlm_demo.backends.remote.address.FIRST_PAUSE_S", 0.001)
    behind.replies = [reply]
    assert refusal(front.post(stream=stream), status)["code"] == code


def test_a_stream_begins_once_the_server_accepts_it(front, behind, monkeypatch):
    monkeypatch.setattr("vlm_demo.api.answers._VERDICT_S", 600)
    behind.replies = [[delta(""), HANG]]
    with front.create(stream=True, timeout=30) as chunks:
        assert next(chunks).choices[0].delta.role == "assistant"


def test_no_text_is_lost_while_the_verdict_is_awaited(front, behind):
    behind.replies = [says("An ", "answer.")]
    pieces = [chunk.choices[0].delta.content or "" for chunk in front.create(stream=True)]
    assert "".join(pieces) == "An answer."


def test_keys_may_come_in_any_order(front, behind):
    behind.replies = [says(text := '{"b": 1, "a": 2}')]
    assert front.say(response_format=shaped({"anyOf": [OBJECT, {"type": "null"}]})) == text


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("response_format", shaped({"type": "nope"})),
        ("response_format", shaped({"uniqueItems": True})),
        ("guided_regex", "("),
    ],
)
def test_a_shape_that_cannot_be_enforced_is_named(front, param, value):
    assert refusal(front.post(**{param: value}))["param"] == param
