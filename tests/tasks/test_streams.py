import threading
import weakref
from dataclasses import replace

import pytest

from tests.support.hosting import question
from tests.support.scripted import ScriptedBackend
from vlm_demo.core.errors import ModelError
from vlm_demo.tasks.streams import Action, merge


def failing(error):
    yield "partial"
    raise error


def test_a_failing_stream_ends_with_its_error_and_the_others_finish():
    streams = {"a": failing(ModelError("no")), "b": iter("xyz"), "c": failing(KeyError("bug"))}
    arrived = [pair for batch in merge(streams, Action()) for pair in batch]
    of = {key: [str(item) for k, item in arrived if k == key] for key in streams}
    assert of["a"] == ["partial", "no"]
    assert of["b"] == ["x", "y", "z"]
    assert of["c"] == ["partial", "Something went wrong: 'bug'."]


def test_a_silent_stream_gives_heartbeats_and_cancelling_does_not_wait_for_it():
    release, action = threading.Event(), Action()
    merged = merge({"slow": iter(release.wait, True)}, action)
    assert next(merged) == []
    action.cancel()
    assert list(merged) == []
    release.set()


def test_abandoning_the_merge_cancels_its_work():
    release, action = threading.Event(), Action()
    action.on_cancel(release.set)
    merged = merge({"slow": iter(release.wait, True)}, action)
    next(merged)
    merged.close()
    assert release.is_set()


def test_a_callback_added_after_cancelling_runs_at_once():
    action, calls = Action(), []
    action.cancel()
    action.on_cancel(lambda: calls.append(1))
    assert calls == [1]


def test_a_started_request_carries_the_owner_and_ends_with_the_action():
    backend, action = ScriptedBackend(), Action("ann")
    stream = action.start(backend, question())
    assert backend.requests == [replace(question(), owner="ann")]
    assert not stream.cancelled.is_set()
    action.cancel()
    late = action.start(backend, question())
    assert [list(ended)[-1].finish_reason for ended in (stream, late)] == ["cancelled"] * 2


def test_a_part_stops_alone_or_with_its_action():
    backend, action = ScriptedBackend(), Action("ann")
    with action.part() as first, action.part() as second:
        streams = [part.start(backend, question()) for part in (first, second)]
        first.cancel()
        assert [stream.cancelled.is_set() for stream in streams] == [True, False]
        assert not action.cancelled
        action.cancel()
        assert streams[1].cancelled.is_set()
    assert [request.owner for request in backend.requests] == ["ann", "ann"]
    with action.part() as late:
        assert late.cancelled


def test_a_part_that_ends_stops_its_requests_and_is_forgotten():
    action = Action()
    with pytest.raises(KeyError), action.part() as part:
        stream = part.start(ScriptedBackend(), question())
        raise KeyError
    assert stream.cancelled.is_set() and not action.cancelled
    remembered = weakref.ref(part)
    del part
    assert remembered() is None
