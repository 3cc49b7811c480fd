from dataclasses import replace

import pytest

from tests.support.engine import Engine
from tests.support.hosting import Gate, question, read_until, text_of
from tests.support.miniatures import miniature
from vlm_demo.backends.fairness import FairQueue, owners_share
from vlm_demo.backends.local import reference
from vlm_demo.backends.local.engine.scheduler import MAX_SEQUENCES, SPARE_SEQUENCES
from vlm_demo.backends.stream import Ticket
from vlm_demo.core.errors import BusyError
from vlm_demo.core.events import Status, Token
from vlm_demo.core.limits import Limits
from vlm_demo.tasks.reason.task import MAX_CHAINS


def of(owner, tokens=2):
    return replace(question(tokens=tokens), owner=owner)


@pytest.fixture(scope="module")
def engine():
    return Engine("llava")


@pytest.fixture
def held(monkeypatch):
    """Holds the first answer up, and lists the owners in the order that they are served."""
    generate, served = reference.generate, []
    gate = Gate(lambda *args: served.append(args[2].owner) or generate(*args))
    gate.served = served
    monkeypatch.setattr(reference, "generate", gate)
    yield gate
    gate.open()


@pytest.fixture
def backend(make_pool, held):
    pool = make_pool(engine="reference", limits=Limits(waiting_requests=20))
    yield pool.backend(str(miniature("llava")))
    held.open()


def test_owners_take_turns_and_see_their_true_place(backend, held):
    streams = [backend.stream(of("a")) for _ in range(4)]
    held.wait()
    streams += [backend.stream(of(owner)) for owner in "bbc"]
    assert next(streams[-1]) == Status("Waiting: 2nd in the queue")
    held.open()
    assert all(map(text_of, streams))
    assert "".join(held.served) == "abcabaa"


def test_one_owner_cannot_fill_the_queue_but_the_operator_can(backend, held):
    streams = [backend.stream(of("a")) for _ in range(1 + 8)]
    with pytest.raises(BusyError, match="your limit of 8"):
        backend.stream(of("a"))
    streams.pop().cancel()
    streams += [backend.stream(of(owner)) for owner in ["a", "b", *[""] * 11]]
    for owner in ("", "c"):
        with pytest.raises(BusyError, match="its limit of 20"):
            backend.stream(of(owner))


def test_a_reader_who_stops_reading_holds_nobody_up(backend, held):
    held.open()
    slow = backend.stream(of("a", tokens=40))
    read_until(slow, Token)
    assert text_of(backend.stream(of("b")))
    assert list(slow)[-1].usage.completion_tokens == 40


@pytest.mark.parametrize(
    ("waiting", "samples", "share"), [(64, 8, 16), (64, 30, 30), (16, 1, 8), (4, 8, 3), (1, 8, 1)]
)
def test_a_share_holds_one_action_and_leaves_room(waiting, samples, share):
    assert owners_share(Limits(waiting_requests=waiting, samples=samples)) == share
    assert share >= min(MAX_CHAINS, waiting - 1)


def test_a_stream_of_newcomers_starves_nobody():
    line, served = FairQueue(Limits()), []
    for owner in "aaa":
        line.join(Ticket(owner=owner), "model")
    for newcomer in "12345678":
        line.join(Ticket(owner=newcomer), "model")
        line.start(first := line.in_turn()[0])
        line.leave(first)
        served.append(first.owner)
    assert "".join(served) == "a12a345a"


def test_one_owners_long_answers_leave_room_in_the_batch_for_others(engine):
    def has_room(owner):
        return engine.scheduler.has_room(engine.job(of(owner)))

    for _ in range(MAX_SEQUENCES):
        engine.add(of("a"))
    for guest in map(str, range(SPARE_SEQUENCES)):
        assert has_room(guest) and not has_room("a")
        engine.add(of(guest))
    assert not has_room("b")
