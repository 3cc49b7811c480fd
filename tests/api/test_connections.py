"""Full queues, clients that leave, and clients that read slowly."""

import json
import socket
import threading
from contextlib import ExitStack, contextmanager

import openai
import pytest

from tests.support.api import api_server, image_part, refusal, wait_until
from tests.support.miniatures import miniature
from vlm_demo.api import endpoint
from vlm_demo.core.errors import BusyError
from vlm_demo.core.limits import Limits

CHAT = "/v1/chat/completions"


@contextmanager
def sent(api, body, path=CHAT, withhold=0):
    """A request on a connection from which nothing is read."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data) + withhold}"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(20)
        connection.connect(("127.0.0.1", api.port))
        connection.sendall(f"{head}\r\n\r\n".encode() + data)
        yield connection


def threads_at_work():
    return [t for t in threading.enumerate() if t.name in ("vlm-demo-api", "vlm-demo-stream")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_queue_that_fills_between_samples_gives_429_and_frees_the_rest(api, stream):
    def script(request):
        if api.backend.streams:
            raise BusyError("The queue is full.")
        return "An answer."

    api.backend.script = script
    with pytest.raises(openai.RateLimitError) as refused:
        api.create(n=2, stream=stream)
    assert int(refused.value.response.headers["retry-after"]) > 0
    assert api.backend.streams[0].cancelled.is_set()
    refusal(api.post(path="/v1/reason"), 429)


@pytest.mark.slow
def test_a_real_queue_refuses_when_full_and_recovers_when_clients_leave(tmp_path):
    options = {"engine": "reference", "device": "cpu", "limits": Limits(waiting_requests=1)}
    with api_server(tmp_path, model=(str(miniature("llava")),), **options) as api:
        endless = {"max_tokens": 8000, "stream": True, "extra_body": {"guided_regex": "a{9000}"}}
        with ExitStack() as clients, pytest.raises(openai.RateLimitError):
            for _ in range(3):
                clients.enter_context(api.create(**endless))
        wait_until(lambda: api.post(max_tokens=1).status_code == 200)


@pytest.mark.parametrize(
    ("path", "options"), [(CHAT, {"n": 2}), (CHAT, {"n": 2, "stream": True}), ("/v1/reason", {})]
)
def test_a_disconnect_cancels_generation(api, path, options):
    api.backend.delay_s = 60
    with sent(api, api.body(**options), path):
        wait_until(lambda: len(api.backend.streams) == 2)
        assert not any(stream.cancelled.is_set() for stream in api.backend.streams)
    wait_until(lambda: all(stream.cancelled.is_set() for stream in api.backend.streams))
    wait_until(lambda: not threads_at_work())


def test_preparing_blocks_nobody_and_ends_with_its_client(api):
    entered, released, prepare = threading.Event(), threading.Event(), api.backend.prepare
    actions, begin = [], api.runtime.begin

    def slow_prepare(request):
        entered.set()
        released.wait(20)
        return prepare(request)

    api.backend.prepare = slow_prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            api.runtime, "begin", lambda owner: actions.append(begin(owner)) or actions[-1]
        )
        with sent(api, api.body(image_part())):
            assert entered.wait(20)
            assert api.http.get("/v1/models", timeout=10).status_code == 200
    wait_until(lambda: actions[0].cancelled)
    released.set()
    wait_until(lambda: not threads_at_work())
    assert not api.backend.requests


def test_a_reader_that_takes_nothing_holds_nobody_up(api):
    api.backend.script = lambda request: ("x" * 50_000 + " ") * 300  # more than sockets buffer
    with sent(api, api.body(stream=True)):
        wait_until(lambda: api.backend.streams and not threads_at_work())
        assert not api.backend.streams[0].cancelled.is_set()  # the reply is still being sent
        api.backend.script = lambda request: "Served."
        assert api.say() == "Served."


def test_a_silent_stream_is_kept_alive(api, monkeypatch):
    monkeypatch.setattr(endpoint, "_KEEP_ALIVE_S", 0.01)
    api.backend.delay_s = 0.05
    assert "\n\n: waiting\n\n" in api.post(stream=True).text
    assert (
        "".join(c.choices[0].delta.content or "" for c in api.create(stream=True)) == "An answer."
    )


def test_a_body_that_stops_arriving_is_given_up(api, monkeypatch):
    monkeypatch.setattr(endpoint, "_SILENCE_S", 0.05)
    with sent(api, api.body(), withhold=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_large_bodies_wait_for_memory_and_small_ones_do_not(api, monkeypatch):
    monkeypatch.setattr(endpoint, "_LARGEST_BODIES_AT_ONCE", 0)
    refusal(api.post(user="x" * 1_100_000), 429)
    assert api.post().status_code == 200
