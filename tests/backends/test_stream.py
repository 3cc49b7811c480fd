import pytest

from vlm_demo.backends.stream import EventStream, Ticket
from vlm_demo.core.errors import ModelError
from vlm_demo.core.events import Status, Text


def fed(*arrivals):
    ticket = Ticket(prompt_tokens=7, status="Waiting")
    for item in arrivals:
        ticket.arrivals.put(item)
    return ticket, EventStream(ticket)


def test_a_silence_is_filled_with_the_latest_status():
    _, stream = fed(Status("Reading"))
    assert [next(stream).text for _ in range(3)] == ["Waiting", "Reading", "Reading"]


def test_an_error_follows_the_text_and_ends_the_stream():
    _, stream = fed(Text("Half"), ModelError("It broke."))
    events = []
    with pytest.raises(ModelError, match="It broke"):
        events.extend(stream)
    assert events[-1] == Text("Half") and list(stream) == []


@pytest.mark.parametrize("last", [(), (ModelError("The GPU time ran out."),)])
def test_a_stop_keeps_the_text_and_is_never_taken_for_a_failure(last):
    _, stream = fed(Text("Half"), *last)
    stream.cancel()
    text, done = stream
    assert (text, done.finish_reason, done.usage.prompt_tokens) == (Text("Half"), "cancelled", 7)


def test_dropping_the_stream_cancels_its_request():
    ticket, stream = fed()
    assert not ticket.cancelled.is_set()
    del stream
    assert ticket.cancelled.is_set()
