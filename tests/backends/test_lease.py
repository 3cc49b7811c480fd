"""A lease whose GPU is a thread with a scripted model. The page's tests use a real fork."""

import itertools
import threading

import pytest
from PIL import Image

from tests.support.hosting import text_of
from tests.support.scripted import ScriptedBackend
from vlm_demo.backends.contract import Clip, Picture, PromptTurn, Request
from vlm_demo.backends.zerogpu import Lease, duration, serve
from vlm_demo.core.errors import ModelError, TooLongError
from vlm_demo.core.events import Done, Text
from vlm_demo.core.options import Sampling

IMAGE = Image.new("RGB", (2000, 2000))  # far more than a socket's buffer holds


def script(request):
    match request.turns[0].parts[-1]:
        case "refuse":
            raise TooLongError("The prompt is too long.")
        case "crash":
            return ["Half", ZeroDivisionError("division by zero")]
        case "go on":
            return itertools.islice(itertools.repeat(" word"), 5000)
        case question:
            return f"You said {question}"


class Gpu:
    def __init__(self):
        self.leases = []
        self.released = threading.Event()

    def __call__(self, address, seconds):
        self.leases.append(seconds)
        serve(lambda _: ScriptedBackend(script, delay_s=0.005), address, seconds)
        self.released.set()


@pytest.fixture
def gpu():
    return Gpu()


@pytest.fixture
def lease(gpu):
    lease = Lease(gpu, 60)
    yield lease
    lease.end()
    assert gpu.released.wait(10)


def asking(*parts, max_tokens=5000):
    return Request((PromptTurn("user", parts),), "low", Sampling(max_tokens))


def test_later_stages_and_parallel_answers_share_the_lease(lease, gpu):
    first = text_of(lease.stream("model", asking("one"), 1))
    both = [lease.stream("model", asking(Picture(IMAGE), word), 1) for word in (first, "two")]
    assert list(map(text_of, both)) == ["You said You said one", "You said two"]
    assert len(gpu.leases) == 1


@pytest.mark.parametrize(
    ("question", "kind", "message"),
    [("refuse", TooLongError, "The prompt is too long."), ("crash", ModelError, "by zero")],
)
def test_an_error_keeps_its_kind_and_message_and_the_lease_goes_on(lease, question, kind, message):
    with pytest.raises(kind, match=message):
        list(lease.stream("model", asking(question), 1))
    assert text_of(lease.stream("model", asking("hello"), 1)) == "You said hello"


def test_cancelling_one_answer_leaves_the_other(lease):
    endless, other = (lease.stream("model", asking(each), 7) for each in ("go on", "hello"))
    next(event for event in endless if isinstance(event, Text))
    endless.cancel()
    *_, done = endless
    assert (done.finish_reason, done.usage.prompt_tokens) == ("cancelled", 7)
    assert text_of(other) == "You said hello"


def test_a_lease_that_runs_out_keeps_the_text_and_says_so(gpu):
    lease, events = Lease(gpu, 2), []
    with pytest.raises(ModelError, match="2 seconds of GPU time"):
        events.extend(lease.stream("model", asking("go on"), 1))
    assert text_of(events).startswith(" word word")
    assert not any(isinstance(event, Done) for event in events)
    with pytest.raises(ModelError, match="ran out"):
        lease.stream("model", asking("more"), 1)
    assert gpu.leases == [2]


def test_an_action_that_was_stopped_books_no_gpu(gpu):
    lease = Lease(gpu, 60)
    lease.end()
    [done] = lease.stream("model", asking("hello"), 1)
    assert (done.finish_reason, gpu.leases) == ("cancelled", [])


def test_the_duration_grows_with_pictures_tokens_and_answers():
    clip = Clip((IMAGE,) * 4, (0, 1, 2, 3), 4)
    assert duration(asking("Hello", max_tokens=35), 1, 0, 80) == 16
    assert duration(asking(Picture(IMAGE), clip, max_tokens=350), 1, 0, 80) == 30
    assert duration(asking(Picture(IMAGE), max_tokens=20), 3, 350, 80) == 48
    assert duration(asking("Hello", max_tokens=16_000), 1, 0, 80) == 80


def test_a_process_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr("vlm_demo.backends.zerogpu._PATIENCE_S", -0.9)
    stuck = threading.Event()
    with pytest.raises(ModelError, match="did not answer"):
        list(Lease(lambda *_: stuck.wait(), 1).stream("model", asking("hello"), 1))
    stuck.set()
