import threading

from vlm_demo.core.errors import ModelError
from vlm_demo.tasks.streams import Cancellation, merge


def failing(error):
    yield "partial"
    raise error


def test_a_failing_stream_ends_with_its_error_and_the_others_finish():
    streams = {"a": failing(ModelError("no")), "b": iter("xyz"), "c": failing(KeyError("bug"))}
    arrived = [pair for batch in merge(streams, Cancellation()) for pair in batch]
    of = {key: [str(item) for k, item in arrived if k == key] for key in streams}
    assert of["a"] == ["partial", "no"]
    assert of["b"] == ["x", "y", "z"]
    assert of["c"] == ["partial", "Something went wrong: 'bug'."]


def test_a_silent_stream_gives_heartbeats_and_cancelling_does_not_wait_for_it():
    release, cancellation = threading.Event(), Cancellation()
    merged = merge({"slow": iter(release.wait, True)}, cancellation)
    assert next(merged) == []
    cancellation.cancel()
    assert list(merged) == []
    release.set()


def test_abandoning_the_merge_cancels_its_work():
    release, cancellation = threading.Event(), Cancellation()
    cancellation.on_cancel(release.set)
    merged = merge({"slow": iter(release.wait, True)}, cancellation)
    next(merged)
    merged.close()
    assert release.is_set()


def test_a_callback_added_after_cancelling_runs_at_once():
    cancellation, calls = Cancellation(), []
    cancellation.cancel()
    cancellation.on_cancel(lambda: calls.append(1))
    assert calls == [1]
