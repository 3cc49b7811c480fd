"""Retries, timeouts, cancelling and the queue."""

import gc
import socket
import threading
import time
import weakref
from dataclasses import replace
from email.utils import formatdate

import pytest

from tests.support.fake_server import CUT, HANG, Whole, delta, says
from tests.support.hosting import answer, eventually, question, read_until, text_of
from vlm_demo.core.errors import BusyError, InputError, ModelError, TooLongError, UnusableModelError
from vlm_demo.core.events import Done, Status, Text
from vlm_demo.core.limits import Limits


@pytest.fixture
def narrow(server, connect, monkeypatch):
    """One request at a time and four waiting, on a server that answers once it is released."""
    monkeypatch.setenv("VLM_DEMO_SERVER_CONCURRENCY", "1")
    server.replies = [[HANG, *says("Done.")]]
    return connect(limits=Limits(waiting_requests=4)).backend("big")


def asked_by(owner, text="Hello?"):
    return replace(question(text), owner=owner)


@pytest.mark.parametrize("fault", [Whole(429), Whole(500), Whole(503), [CUT], [delta("")]])
def test_a_passing_fault_before_any_text_is_retried(server, backend, fault):
    server.replies = [fault, fault, *server.replies]
    assert answer(backend) == "An answer."


@pytest.mark.parametrize(
    ("status", "kind", "tries"),
    [(429, BusyError, 3), (502, ModelError, 3), (400, InputError, 1), (404, UnusableModelError, 1)],
)
def test_retries_are_bounded_and_the_cause_is_named(server, backend, status, kind, tries):
    server.replies = [Whole(status, {"error": {"message": "Not\ntoday."}})]
    with pytest.raises(kind, match=f"{server.host}.*status {status}: Not today"):
        answer(backend)
    assert len(server.bodies) == tries


@pytest.mark.parametrize(
    ("code", "message", "kind", "tries"),
    [
        (503, "The request queue is full.", BusyError, 3),
        ("rate_limit_exceeded", "Slow down.", BusyError, 3),
        (500, "The scheduler died.", ModelError, 3),
        (400, "The input is longer than the model's context length.", TooLongError, 2),
        (400, "The image is damaged.", InputError, 1),
    ],
)
def test_an_error_in_a_stream_counts_as_its_code(server, backend, code, message, kind, tries):
    server.replies = [[{"error": {"object": "error", "message": message, "code": code}}, "[DONE]"]]
    with pytest.raises(kind, match=message[:-1]):
        answer(backend)
    assert len(server.bodies) == tries


@pytest.mark.slow
def test_retry_after_is_waited_out_with_heartbeats(server, backend):
    server.replies.insert(0, Whole(429, headers={"Retry-After": "0.7"}))
    started = time.monotonic()
    events = list(backend.stream(question()))
    assert time.monotonic() - started >= 0.7 and text_of(events) == "An answer."
    assert Status(f"Trying {server.host} again") in events


@pytest.mark.parametrize(
    "after", ["3600", formatdate(time.time() + 86_400, usegmt=True)], ids=["seconds", "date"]
)
def test_a_long_retry_after_is_passed_on_and_not_waited_for(server, backend, after):
    server.replies = [Whole(429, headers={"Retry-After": after})]
    with pytest.raises(BusyError, match=r"try again in [\d,]+ s"):
        answer(backend)
    assert len(server.bodies) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("reply", "kept"), [(HANG, ""), ([delta("Half"), HANG], "Half")])
def test_a_silent_server_times_out(server, connect, monkeypatch, reply, kept):
    monkeypatch.setenv("VLM_DEMO_SERVER_TIMEOUT_SECONDS", "0.8")
    server.replies, events = [reply], []
    with pytest.raises(ModelError, match=r"wrote nothing for 0\.8 s"):
        events.extend(connect().backend("big").stream(question()))
    assert text_of(events) == kept and len(server.bodies) == 1
    eventually(lambda: not server.hanging)


def test_a_server_that_is_down_is_named(connect):
    with socket.socket() as reserved:  # bound and not listening, so it refuses
        reserved.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ModelError, match=f"{host} cannot be reached"):
            connect(server=f"http://{host}").backend("big")


def test_a_failed_listing_is_not_remembered(server, connect):
    pool, listing = connect(), server.listing
    server.listing = Whole(200, "<html>Welcome</html>")
    with pytest.raises(ModelError, match="list of models"):
        pool.backend("big")
    server.listing = listing
    assert answer(pool.backend("big"))


@pytest.mark.parametrize(("reply", "wanted"), [(HANG, Status), ([delta("Half"), HANG], Text)])
def test_cancel_from_another_thread_closes_the_connection(server, backend, reply, wanted):
    server.replies = [reply]
    stream = backend.stream(question())
    read_until(stream, wanted)
    eventually(lambda: server.hanging)
    threading.Thread(target=stream.cancel).start()
    assert read_until(stream, Done).finish_reason == "cancelled"
    eventually(lambda: not server.hanging)
    stream.cancel()
    assert list(stream) == []


def test_dropping_a_stream_or_closing_the_pool_closes_the_connection(server, connect):
    server.replies, pool = [HANG], connect()
    dropped, kept = (pool.backend("big").stream(question()) for _ in range(2))
    eventually(lambda: len(server.hanging) == 2)
    del dropped
    gc.collect(0)
    eventually(lambda: len(server.hanging) == 1)
    pool.close()
    assert list(kept)[-1].finish_reason == "cancelled"
    eventually(lambda: not server.hanging)


def test_a_full_queue_refuses_until_somebody_leaves(server, narrow):
    streams = [narrow.stream(question()) for _ in range(5)]
    with pytest.raises(BusyError, match="limit of 4"):
        narrow.stream(question())
    assert next(streams[-1]) == Status("Waiting: 4th in the queue")
    streams[-1].cancel()
    late = narrow.stream(question())
    eventually(lambda: server.hanging)
    assert len(server.bodies) == 1
    server.release()
    assert text_of(late) == "Done." and len(server.bodies) == 5


def test_one_owner_cannot_take_every_place_and_owners_take_turns(server, narrow):
    streams = [narrow.stream(asked_by("ann", f"a{n}")) for n in range(4)]
    with pytest.raises(BusyError, match="your limit of 3"):
        narrow.stream(asked_by("ann"))
    streams.append(narrow.stream(asked_by("bob", "b0")))
    server.release()
    assert {text_of(stream) for stream in streams} == {"Done."}
    assert [b["messages"][0]["content"] for b in server.bodies] == ["a0", "b0", "a1", "a2", "a3"]


def test_certificates_are_read_once_and_not_for_each_call(backend, monkeypatch):
    monkeypatch.setattr("httpcore2.default_ssl_context", None)
    assert answer(backend) == "An answer."


def test_a_bad_setting_names_its_variable(connect, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_SERVER_CONCURRENCY", "0")
    with pytest.raises(InputError, match="VLM_DEMO_SERVER_CONCURRENCY"):
        connect()


def test_a_finished_request_frees_its_pictures_without_a_garbage_collection(backend):
    request = question(colour="red")
    picture = weakref.ref(request.turns[0].parts[0].image)
    gc.disable()
    try:
        assert answer(backend, request) == "An answer."
        del request
        eventually(lambda: picture() is None)
    finally:
        gc.enable()
