import threading
import weakref

import pytest
import torch

from tests.support.hosting import Gate, answer, eventually, question, read_until, text_of
from tests.support.miniatures import miniature
from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.fairness import ordinal
from vlm_demo.backends.local import reference
from vlm_demo.core.errors import ModelError
from vlm_demo.core.events import Done, Status, Text, Token


@pytest.fixture
def backend(make_pool):
    return make_pool(engine="reference").backend(str(miniature("llava")))


@pytest.fixture
def calls(monkeypatch):
    """The thread, the question and the outcome of each generation."""
    seen, generate = [], reference.generate

    def record(model, family, request, *rest):
        done = generate(model, family, request, *rest)
        seen.append((threading.current_thread(), request.turns[0].parts[-1], done))
        return done

    monkeypatch.setattr(reference, "generate", record)
    return seen


def gate(monkeypatch, module, name):
    monkeypatch.setattr(module, name, held := Gate(getattr(module, name)))
    return held


def fail_once(monkeypatch, module, name, failure):
    working = getattr(module, name)

    def broken(*args):
        setattr(module, name, working)
        failure(*args)

    monkeypatch.setattr(module, name, broken)


def test_one_lasting_thread_loads_and_answers_in_order(backend, calls, monkeypatch):
    loaders, load = [], loading.load_model
    monkeypatch.setattr(
        loading, "load_model", lambda *a: loaders.append(threading.current_thread()) or load(*a)
    )
    streams = [backend.stream(question(text)) for text in "abc"]
    assert all(text_of(stream) for stream in reversed(streams))
    answer(backend, question("d"))
    assert [text for _, text, _ in calls] == list("abcd")
    assert [thread for thread, *_ in calls] == loaders * 4
    assert loaders != [threading.current_thread()]


def test_waiting_users_see_their_place_and_can_leave(backend, calls, monkeypatch):
    held = gate(monkeypatch, reference, "generate")
    running, second, third = (backend.stream(question(text)) for text in "abc")
    held.wait()
    assert [next(third), next(third)] == [Status("Waiting: 2nd in the queue")] * 2
    second.cancel()
    assert next(second).finish_reason == "cancelled"
    assert next(third) == Status("Waiting: 1st in the queue")
    held.open()
    assert text_of(running) and text_of(third)
    assert [text for _, text, _ in calls] == ["a", "c"]


def test_a_silent_model_has_its_last_status_repeated(backend, monkeypatch):
    held = Gate(reference.generate)

    def slow(*args):
        args[3].send(Status("Reading page 2 of 3"))
        return held(*args)

    monkeypatch.setattr(reference, "generate", slow)
    stream = backend.stream(question())
    assert read_until(stream, "Reading page") == next(stream) == Status("Reading page 2 of 3")
    held.open()


def test_cancelling_during_a_load_ends_that_stream_only(backend, monkeypatch):
    held = gate(monkeypatch, loading, "load_model")
    first, second = backend.stream(question()), backend.stream(question())
    held.wait()
    assert next(first).text.startswith("Loading")
    first.cancel()
    assert next(first).finish_reason == "cancelled"
    held.open()
    assert text_of(second)


def test_a_dropped_stream_stops_the_model(backend, calls):
    stream = backend.stream(question(tokens=8000))
    read_until(stream, Token)
    del stream
    eventually(lambda: calls)
    assert calls[0][2].finish_reason == "cancelled"


@pytest.mark.parametrize(
    ("kind", "cause", "message"),
    [
        (ValueError, "the penalty is zero\nsecond line", "failed: the penalty is zero; try"),
        (StopIteration, "", "failed: StopIteration"),
        (torch.OutOfMemoryError, "CUDA", "out of memory; use a lower detail"),
        (RuntimeError, "DefaultCPUAllocator: can't allocate memory", "out of memory"),
    ],
)
def test_a_failure_follows_the_partial_text_and_the_next_request_runs(
    backend, monkeypatch, kind, cause, message
):
    scratch = []

    def failure(model, family, request, streamer, *_):
        activations = torch.ones(8)
        scratch.append(weakref.ref(activations))
        streamer.send(Text("So far"))
        raise kind(cause)

    fail_once(monkeypatch, reference, "generate", failure)
    failing, following = backend.stream(question()), backend.stream(question())
    assert read_until(failing, Text) == Text("So far")
    with pytest.raises(ModelError, match=message) as caught:
        list(failing)
    assert list(failing) == []
    assert text_of(following)
    assert "in failure" in str(caught.value.__cause__)
    assert scratch[0]() is None


def test_a_failed_load_reaches_everyone_waiting_and_is_tried_again(backend, monkeypatch):
    def failure(*_):
        raise torch.OutOfMemoryError

    fail_once(monkeypatch, loading, "_read", failure)
    held = gate(monkeypatch, loading, "load_model")
    streams = [backend.stream(question()) for _ in range(2)]
    held.open()
    for stream in streams:
        with pytest.raises(ModelError, match="out of memory while loading"):
            list(stream)
    assert answer(backend)


def test_closing_cancels_everything_and_ends_the_thread(make_pool, calls):
    pool = make_pool(engine="reference")
    backend = pool.backend(str(miniature("llava")))
    streams = [backend.stream(question(tokens=8000)) for _ in range(2)]
    read_until(streams[0], Token)
    pool.close()
    assert not calls[0][0].is_alive()
    assert [read_until(stream, Done).finish_reason for stream in streams] == ["cancelled"] * 2
    with pytest.raises(ModelError, match="shut down"):
        backend.stream(question())


def test_ordinals():
    numbers = (1, 2, 3, 4, 11, 12, 13, 21, 62, 111)
    assert " ".join(map(ordinal, numbers)) == "1st 2nd 3rd 4th 11th 12th 13th 21st 62nd 111th"
